"""The CPU: native kernels where they were built and the processor has their instructions, torch elsewhere."""

from collections.abc import Sequence

import psutil
import torch

from omnirt.platforms.base import Platform
from omnirt.platforms.cpu.runner import CpuRunner
from omnirt.runtime.runner import ModelRunner


class CpuPlatform(Platform):
    name = "cpu"

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def device_count(self) -> int:
        return 1

    def memory(self) -> tuple[int, int]:
        memory = psutil.virtual_memory()
        return memory.available, memory.total

    def dtypes(self) -> Sequence[torch.dtype]:
        return (torch.float32, torch.bfloat16)

    def runner_class(self) -> type[ModelRunner]:
        return CpuRunner
