"""The smallest possible platform: the reference ops and the base runner, on the host."""

from collections.abc import Sequence

import torch

from omnirt.device.platform import Platform
from omnirt.runner.model_runner import ModelRunner


class ReferencePlatform(Platform):
    name = "reference"
    block_size = 16

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def device_count(self) -> int:
        return 1

    def memory(self) -> tuple[int, int]:
        return 2**32, 2**32

    def dtypes(self) -> Sequence[torch.dtype]:
        return (torch.float32,)

    def runner_class(self) -> type[ModelRunner]:
        return ModelRunner
