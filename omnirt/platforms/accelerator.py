"""What CUDA and Ascend share, since `torch.npu` mirrors `torch.cuda`: a queue of work, an allocator and graphs."""

import gc
import os
import re
import subprocess
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any, ClassVar
from weakref import WeakSet

import torch
from torch import Tensor

from omnirt.device.graphs import Captured, FixedShapeGraphs
from omnirt.device.platform import Platform
from omnirt.errors import ConfigError, first_line


class Accelerator(Platform):
    asynchronous = True
    dedicated_memory = True
    visibility_variable: ClassVar[str]
    graph_buckets: ClassVar[tuple[int, ...]]  # the batch sizes that are captured, ascending

    def __init__(self, api: Any) -> None:
        self._api = api
        self._captured: WeakSet[Captured] = WeakSet()

    @abstractmethod
    def _record(self, pool: object | None, paged: bool) -> tuple[Any, AbstractContextManager[object]]:
        """A new graph, and the context in which ops are recorded into it."""

    def device_count(self) -> int:
        count: int = self._api.device_count()
        return count

    def memory(self) -> tuple[int, int]:
        self._api.empty_cache()
        free, total = self._api.mem_get_info()
        return free, total

    def memory_from_outside(self, device: int = 0) -> tuple[int, int]:
        """Asking takes a context, and hundreds of megabytes, for the life of the process that asks."""
        command = [sys.executable, "-P", "-m", "omnirt.platforms.probe", self.name]
        environment = os.environ | self.visibility([device]) | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        probe = subprocess.run(command, capture_output=True, text=True, env=environment)
        if not (figures := re.search(r"^(\d+) (\d+)$", probe.stdout, re.MULTILINE)):
            cause = probe.stderr.strip().rpartition("\n")[2] or f"status {probe.returncode}"
            raise ConfigError(
                f"{self.name}:{device} cannot be opened ({cause}); see whether another process has filled it"
            )
        return int(figures[1]), int(figures[2])

    def fault(self) -> str | None:
        """After a kernel's fault, every later call fails."""
        try:
            self._api.synchronize()
        except RuntimeError as error:
            return first_line(error)
        return None

    def dtypes(self) -> Sequence[torch.dtype]:
        return (torch.bfloat16, torch.float16, torch.float32)

    def visibility(self, devices: Sequence[int]) -> dict[str, str]:
        return {self.visibility_variable: ",".join(self._identities(devices))}

    def upload(self, tensor: Tensor) -> Tensor:
        if tensor.device.type == self.device.type:
            return tensor
        # From pageable memory the copy would wait for everything that is queued.
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def download(self, *tensors: Tensor) -> Callable[[], Sequence[Tensor]]:
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        arrived = self.mark()

        def wait() -> Sequence[Tensor]:
            arrived()
            return copies

        return wait

    def prefetch(self, *tensors: Tensor) -> Callable[[], Sequence[Tensor]]:
        # Allocated for the stream that will use them, and so written only once its work so far has let go of them.
        copies = [torch.empty(tensor.shape, dtype=tensor.dtype, device=self.device) for tensor in tensors]
        vacated, side, device = self.mark(), self._side_stream, self._api.current_device()

        @torch.inference_mode()
        def copy() -> Sequence[Tensor]:
            self._api.set_device(device)  # Each thread has its own.
            staged = [self._pinned(tensor) for tensor in tensors]
            vacated()
            with self._api.stream(side):
                for target, source in zip(copies, staged, strict=True):
                    target.copy_(source, non_blocking=True)
                self.mark()()
            return copies

        return self._copier.submit(copy).result

    @cached_property
    def _side_stream(self) -> Any:
        return self._api.Stream()

    def _pinned(self, tensor: Tensor) -> Tensor:
        return tensor.contiguous().pin_memory()

    def mark(self) -> Callable[[], None]:
        """Calling the result waits for the work that is queued now."""
        event = self._api.Event()
        event.record()
        wait: Callable[[], None] = event.synchronize
        return wait

    def peak_memory(self, work: Callable[[], None]) -> int:
        self._api.empty_cache()
        self._api.reset_peak_memory_stats()
        before: int = self._api.memory_reserved()
        work()
        self._api.synchronize()
        peak: int = self._api.max_memory_reserved()
        return peak - before

    def graphed(self, step: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return FixedShapeGraphs(step, self.graph_buckets, self.capture)

    def capture(self, step: Callable[[], Tensor], paged: bool = False) -> Captured:
        """Graphs share their working memory, so a result must be copied out before any of them runs again.

        A `paged` step attends over lengths that change, and only `GraphRunner.replay` may run its graph.
        """
        step()  # Kernels are compiled and libraries set up on first use, which a capture does not allow.
        # A pool ends with its last graph, and its handle cannot be used again.
        living = next(iter(self._captured), None)
        graph, recording = self._record(living.graph.pool() if living else None, paged)
        with _collector_paused(), recording:
            output = step()
        self._captured.add(captured := Captured(graph, output))
        return captured

    def _identities(self, devices: Sequence[int]) -> list[str]:
        """The driver's names for devices that are numbered among those visible to this process."""
        count, listed = self.device_count(), os.environ.get(self.visibility_variable)
        if beyond := [device for device in devices if device >= count]:
            raise ConfigError(
                f"{self.name} device {beyond[0]} is asked for and {count} are visible; check {self.visibility_variable}"
            )
        return [listed.split(",")[device].strip() if listed else str(device) for device in devices]


@contextmanager
def _collector_paused() -> Iterator[None]:
    """The collector may free a dead graph at any moment, and the driver ends a capture in which one is destroyed."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
