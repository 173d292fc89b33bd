"""Graph capture: a fixed-shape step is captured once per bucket of batch sizes, and replayed from static buffers."""

from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from omnirt.device.platform import Platform

_MAX_GRAPHS = 64  # per step function; further shapes run eagerly


@dataclass(frozen=True, eq=False)
class CapturedGraph:
    graph: Any
    output: Tensor  # each replay overwrites it


class GraphPlatform(Platform):
    """A platform that can capture graphs, as `GraphRunner` requires."""

    graph_buckets: ClassVar[tuple[int, ...]]  # the batch sizes to capture, ascending

    @abstractmethod
    def capture(self, step: Callable[[], Tensor], paged: bool = False) -> CapturedGraph:
        """Capture `step`. Graphs share their memory, so copy an output before any graph runs again.

        A `paged` step attends over changing lengths, and only `GraphRunner.replay` may run its graph.
        """

    def graphed(self, step: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return _GraphedStep(step, self)


def bucket_for(batch_size: int, buckets: Sequence[int]) -> int | None:
    """Return the smallest bucket that holds the batch, if any does."""
    index = bisect_left(buckets, batch_size)
    return buckets[index] if index < len(buckets) else None


class _GraphedStep:
    """Captures a step the first time that it sees each input shape."""

    def __init__(self, step: Callable[..., Tensor], platform: GraphPlatform) -> None:
        self._step = step
        self._platform = platform
        self._graphs: dict[object, tuple[list[Tensor], CapturedGraph]] = {}

    @torch.inference_mode()
    def __call__(self, *inputs: Tensor) -> Tensor:
        batch_size = len(inputs[0])
        bucket = bucket_for(batch_size, self._platform.graph_buckets)
        key = (bucket, *((tensor.shape[1:], tensor.dtype) for tensor in inputs))
        if bucket is None or (key not in self._graphs and len(self._graphs) == _MAX_GRAPHS):
            return self._step(*inputs)
        if key not in self._graphs:
            buffers = [tensor.new_zeros(bucket, *tensor.shape[1:]) for tensor in inputs]
            self._graphs[key] = buffers, self._platform.capture(lambda: self._step(*buffers))
        buffers, captured = self._graphs[key]
        for buffer, tensor in zip(buffers, inputs, strict=True):
            buffer[:batch_size].copy_(tensor)
        captured.graph.replay()
        return captured.output[:batch_size].clone()
