"""Platforms that only report a memory size, for `omnirt plan --device-memory`."""

from collections.abc import Sequence
from typing import NoReturn

import torch

from omnirt.device.platform import Platform


class DryRunPlatform(Platform):
    """A host with the given memory, for `omnirt plan --device-memory`."""

    name = "cpu"

    def __init__(self, memory_bytes: int) -> None:
        self._memory = memory_bytes

    @property
    def device(self) -> torch.device:
        return torch.device("meta")

    def device_count(self) -> int:
        return 0

    def memory(self) -> tuple[int, int]:
        return self._memory, self._memory

    def dtypes(self) -> Sequence[torch.dtype]:
        return (torch.bfloat16, torch.float16, torch.float32)

    def runner_class(self) -> NoReturn:
        raise NotImplementedError("a dry-run platform cannot run models")


class DryRunAccelerator(DryRunPlatform):
    """As many accelerators as a deployment names, each with the given memory."""

    name = "card"
    block_size = 128  # the largest of any platform
    dedicated_memory = True

    def visibility(self, devices: Sequence[int]) -> dict[str, str]:
        return {"devices": ",".join(map(str, devices))}
