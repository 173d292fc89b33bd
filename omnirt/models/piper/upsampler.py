"""The end of a voice's graph, which upsamples frames to audio. It does most of the work, so it runs in windows.

A whole clause at once would take hundreds of megabytes, which the OS would have to map and zero each time.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import helper

from omnirt.models.piper.partition import PartitionedSession, convolution_sizes

_WINDOW_FRAMES = 256
_PART_MULTIPLIES = 3_600_000  # per frame and thread, so that one part of a window takes tens of milliseconds
_LOCAL_OPS = {"Conv", "ConvTranspose", "Constant", "Add", "Div", "LeakyRelu", "Tanh", "Unsqueeze"}

# One arena for all voices, or each would keep the memory of a window.
onnxruntime.create_and_register_allocator(
    onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    ),
    onnxruntime.OrtArenaCfg({}),
)


@dataclass(frozen=True, slots=True)
class Upsampler:
    """Runs the upsampler on overlapping windows, with the same result as on all frames at once."""

    session: PartitionedSession
    receptive_field: int  # how many frames on each side affect a sample

    def __call__(self, frames: NDArray[np.float32]) -> Iterator[tuple[NDArray[np.float32], float] | None]:
        """Yield the samples of each window of [1, channels, frames], with the fraction of the frames that remains.

        It yields None between the parts of a window.
        """
        length, (name,) = frames.shape[-1], self.session.inputs
        windows = math.ceil(length / _WINDOW_FRAMES)
        for start, end in pairwise(length * index // windows for index in range(windows + 1)):
            first, last = max(0, start - self.receptive_field), min(length, end + self.receptive_field)
            samples = (yield from self.session.run({name: frames[..., first:last]})).reshape(last - first, -1)
            yield samples[start - first : end - first].flatten(), 1 - end / length


def detach_upsampler(model: onnx.ModelProto, options: onnxruntime.SessionOptions) -> Upsampler | None:
    """Cut the upsampler off `model`, which then outputs frames. None if it does not end in plain convolutions."""
    graph = model.graph
    frames = next((node.input[0] for node in graph.node if node.op_type == "ConvTranspose"), "")
    tail, used = _subgraph(graph, graph.output[0].name, frames)
    if not frames or any(node.op_type not in _LOCAL_OPS for node in tail):
        return None
    frames_info = helper.make_tensor_value_info(frames, onnx.TensorProto.FLOAT, [1, "channels", "frames"])
    tail_graph = helper.make_graph(
        tail, "upsampler", [frames_info], graph.output[:1], [t for t in graph.initializer if t.name in used]
    )
    tail_model = helper.make_model(tail_graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.enable_mem_pattern = False  # It would plan memory again for each length.
    receptive_field, rates = _geometry(tail_graph)
    costs = {name: size * rates[name] for name, size in convolution_sizes(tail_graph).items()}
    parts = math.ceil(sum(costs.values()) / (_PART_MULTIPLIES * max(2, options.intra_op_num_threads)))
    upsampler = Upsampler(PartitionedSession(tail_model, options, costs, parts), receptive_field)

    head, used = _subgraph(graph, frames, "")
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used:
            del graph.initializer[index]
    del graph.node[:], graph.output[:]
    graph.node.extend(head)
    graph.output.append(frames_info)
    return upsampler


def _subgraph(graph: onnx.GraphProto, value: str, source: str) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes that compute `value` from `source`, in order, and the names of all their inputs."""
    nodes, used = [], {value}
    for node in reversed(graph.node):
        if used.intersection(node.output) and source not in node.output:
            nodes.append(node)
            used.update(node.input)
    return nodes[::-1], used


def _geometry(graph: onnx.GraphProto) -> tuple[int, dict[str, int]]:
    """The graph's receptive field in frames, and each node's input samples per frame, by its output's name."""
    rates: dict[str, int] = {}
    known = {graph.input[0].name: (0.0, 1)}  # each value's receptive field and samples per frame
    for node in graph.node:
        if sources := [known[name] for name in node.input if name in known]:
            receptive_field, rate = max(sources)
            rates[node.output[0]] = rate
            sizes = {attribute.name: attribute.ints[0] for attribute in node.attribute if attribute.ints}
            rate *= sizes.get("strides", 1)
            span = (sizes.get("kernel_shape", 1) - 1) * sizes.get("dilations", 1)
            known[node.output[0]] = receptive_field + (span - sizes.get("pads", 0)) / rate, rate
    return math.ceil(known[graph.output[0].name][0]), rates
