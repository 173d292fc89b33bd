"""The ranks that share one tensor-parallel layer."""

from dataclasses import dataclass

import torch.distributed
from torch import Tensor

from omnirt.errors import ConfigError


@dataclass(frozen=True, slots=True)
class Group:
    rank: int = 0
    size: int = 1
    processes: "torch.distributed.ProcessGroup | None" = None

    def share(self, count: int, what: str) -> int:
        if count % self.size:
            raise ConfigError(f"{count} {what} cannot be split over {self.size} ranks")
        return count // self.size

    def shard(self, weight: Tensor, dim: int) -> Tensor:
        width = self.share(weight.shape[dim], "channels")
        return weight.narrow(dim, self.rank * width, width)

    def all_reduce(self, partial: Tensor) -> Tensor:
        if self.size > 1:
            torch.distributed.all_reduce(partial, group=self.processes)
        return partial
