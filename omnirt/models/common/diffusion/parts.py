"""The weights of a library's module, in parts that go to the device and leave it together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from omnirt.device.platform import Linear, Platform
from omnirt.models.common.diffusion.splitting import Cut
from omnirt.parallel.group import Group


class Projection(nn.Module):
    """In the place of an `nn.Linear`. Once the platform has its weight, an empty one still tells the dtype."""

    def __init__(self, linear: nn.Linear, cut: Cut | None, group: Group) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        self._summed_over = group if cut and cut.dim == 1 else Group()
        self._takes_whole = cut is not None and cut.style == "rowwise_split_input"
        self._product: Linear | None = None

    def hand_over(self, platform: Platform) -> None:
        # What a platform does for float32 is to save memory traffic, which does not limit thousands of rows.
        if self.weight.dtype is not torch.float32:
            self._product = platform.linear(self.weight.detach(), self._own_bias())
            self.weight = nn.Parameter(self.weight.new_empty(0), requires_grad=False)

    def take_back(self) -> None:
        self._product = None

    def forward(self, x: Tensor) -> Tensor:
        if self._takes_whole:
            x = self._summed_over.shard(x, -1)
        product = self._product(x) if self._product else F.linear(x, self.weight, self._own_bias())
        return self._summed_over.all_reduce(product)

    def _own_bias(self) -> Tensor | None:
        return None if self.bias is None or self._summed_over.rank else self.bias.detach()


@dataclass(slots=True)
class Weight:
    places: Sequence[tuple[nn.Module, str]]  # several, if it is tied
    pieces: Sequence[Tensor]  # on the host; joined along `dim`, they are this rank's shard
    dim: int
    dtype: torch.dtype

    def put(self, pieces: Sequence[Tensor]) -> None:
        tensor = torch.cat(list(pieces), self.dim) if len(pieces) > 1 else pieces[0]
        if isinstance(getattr(*self.places[0]), nn.Parameter):
            tensor = nn.Parameter(tensor, requires_grad=False)
        for module, name in self.places:
            setattr(module, name, tensor)


class Part:
    def __init__(self, weights: Sequence[Weight], platform: Platform) -> None:
        self.weights, self._platform = weights, platform
        owners = {module for weight in weights for module, _ in weight.places}
        self._projections = [module for module in owners if isinstance(module, Projection)]

    def move_in(self) -> None:
        """For good. They are copied, since a view would keep the whole file mapped."""
        for weight in self.weights:
            to = self._platform.device, weight.dtype
            weight.put([piece.to(*to, copy=True, memory_format=torch.contiguous_format) for piece in weight.pieces])
        self._hand_over()

    def stay_on_host(self) -> None:
        """What is stored in the right dtype stays a view of its file, whose pages all ranks share."""
        for weight in self.weights:
            weight.pieces = [piece.to(weight.dtype) for piece in weight.pieces]
        self.leave()

    def fetch(self) -> Callable[[], Sequence[Tensor]]:
        return self._platform.prefetch(*(piece for weight in self.weights for piece in weight.pieces))

    def arrive(self, fetched: Sequence[Tensor]) -> None:
        pieces = iter(fetched)
        for weight in self.weights:
            weight.put(list(islice(pieces, len(weight.pieces))))
        self._hand_over()

    def leave(self) -> None:
        """Empty weights stay, from which a library reads the module's dtype and device."""
        for weight in self.weights:
            weight.put([torch.empty(0, dtype=weight.dtype, device=self._platform.device)])
        for projection in self._projections:
            projection.take_back()

    def _hand_over(self) -> None:
        for projection in self._projections:
            projection.hand_over(self._platform)
