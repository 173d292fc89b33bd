"""Runs an ONNX graph as a series of sessions, so that other work can run between them."""

import math
from collections.abc import Generator, Mapping, Sequence
from copy import deepcopy
from itertools import accumulate, pairwise
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple

import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import helper

_CONVOLUTIONS = ("Conv", "ConvTranspose")


class _Partition(NamedTuple):
    session: onnxruntime.InferenceSession
    inputs: list[str]
    outputs: list[str]
    needed_later: set[str]


class PartitionedSession:
    """A graph with one output, cut into at most `parts` of similar cost. Cuts come before nodes that have a cost."""

    def __init__(
        self, model: onnx.ModelProto, options: onnxruntime.SessionOptions, costs: Mapping[str, int], parts: int
    ) -> None:
        graph = model.graph
        self.inputs, self._output = [value.name for value in graph.input], graph.output[0].name
        weights = {tensor.name: tensor for tensor in graph.initializer}
        constants = {node.output[0]: node for node in graph.node if node.op_type == "Constant"}
        nodes = [node for node in graph.node if node.op_type != "Constant"]
        types = _value_types(model)
        cuts = _balanced_cuts([costs.get(node.output[0], 0) for node in nodes], parts)
        # A value whose type is unknown cannot be a session's input.
        cuts = [cut for cut in cuts if (_inputs_of(nodes[cut:]) & {*_outputs_of(nodes[:cut])}) <= types.keys()]
        self._parts: list[_Partition] = []
        for start, end in pairwise(cuts):
            consumed, needed_later = _inputs_of(nodes[start:end]), _inputs_of(nodes[end:]) | {self._output}
            produced = _outputs_of(nodes[start:end])
            inputs = sorted(consumed.difference(produced, weights, constants))
            outputs = [name for name in produced if name in needed_later]
            part = helper.make_graph(
                [*(constants[name] for name in sorted(consumed & constants.keys())), *nodes[start:end]],
                f"{graph.name}/{start}",
                [types[name] for name in inputs],
                [types[name] for name in outputs],
                [weights[name] for name in sorted(consumed & weights.keys())],
            )
            # From a file, because a session that is given bytes keeps them.
            with NamedTemporaryFile(prefix="omnirt-", suffix=".onnx") as file:
                onnx.save(
                    helper.make_model(part, opset_imports=model.opset_import, ir_version=model.ir_version), file.name
                )
                session = onnxruntime.InferenceSession(file.name, options, ["CPUExecutionProvider"])
            self._parts.append(_Partition(session, inputs, outputs, needed_later))

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> Generator[None, None, NDArray[Any]]:
        """Yield between the parts, and return the graph's output."""
        values = dict(inputs)
        for index, part in enumerate(self._parts):
            if index:
                yield
            results = part.session.run(part.outputs, {name: values[name] for name in part.inputs})
            values.update(zip(part.outputs, results, strict=True))
            values = {name: value for name, value in values.items() if name in part.needed_later}
        return values[self._output]


def _balanced_cuts(costs: list[int], parts: int) -> list[int]:
    """The index of each part's first node, followed by the number of nodes."""
    before, total = [0, *accumulate(costs)], sum(costs)
    candidates = [index for index, cost in enumerate(costs) if cost and before[index]]
    starts = {min(candidates, key=lambda i: abs(before[i] - total * n / parts), default=0) for n in range(1, parts)}
    return sorted({0, *starts, len(costs)})


def convolution_sizes(graph: onnx.GraphProto) -> dict[str, int]:
    """The number of weights of each convolution, by the name of its output."""
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer}
    return {node.output[0]: sizes.get(node.input[1], 0) for node in graph.node if node.op_type in _CONVOLUTIONS}


def _outputs_of(nodes: Sequence[onnx.NodeProto]) -> list[str]:
    return [name for node in nodes for name in node.output]


def _inputs_of(nodes: Sequence[onnx.NodeProto]) -> set[str]:
    consumed = {name for node in nodes for name in node.input if name}
    for inner in (attribute.g for node in nodes for attribute in node.attribute if attribute.HasField("g")):
        local = (value.name for value in (*inner.input, *inner.initializer))
        consumed |= _inputs_of(inner.node).difference(_outputs_of(inner.node), local)
    return consumed


def _value_types(model: onnx.ModelProto) -> dict[str, onnx.ValueInfoProto]:
    """Infer each value's type and rank. Without ranks, onnxruntime would fuse fewer ops."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    # Copy them, since a reference into the graph would keep all its weights alive.
    return {value.name: deepcopy(value) for value in values if value.type.tensor_type.elem_type}
