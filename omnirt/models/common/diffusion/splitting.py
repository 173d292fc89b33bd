"""Tensor parallelism for a library's module, with plain tensors: which part of each weight a rank holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from omnirt.errors import ConfigError
from omnirt.models.common.diffusion import declared
from omnirt.models.common.diffusion.modules import matching
from omnirt.parallel.group import Group

Plan = Mapping[str, Any]
"""Styles by the pattern of a path, as in diffusers: "colwise", "rowwise", "rowwise_split_input" and its packed two.

"across_heads" is for an RMS norm over all the outputs of a "colwise" layer.
"""

_DIMS = {"colwise": 0, "rowwise": 1, "rowwise_split_input": 1, "across_heads": 0}
# Of transformers. Such a module takes and gives whole tensors, so it may stay whole.
_WHOLE = ("replicated_with_grad_allreduce", "colwise_gather_output", "colwise_rep", "embedding_rowwise")


@dataclass(frozen=True, slots=True)
class Cut:
    style: str
    widths: Sequence[int]  # of the parts that lie side by side, each of which is split

    @property
    def dim(self) -> int:
        return _DIMS[self.style]

    def divides(self, weight: Tensor) -> bool:
        """A row layer's bias is whole."""
        return self.dim < weight.ndim

    def pieces(self, weight: Tensor, group: Group) -> list[Tensor]:
        """Views, so that nothing else of a mapped file is read."""
        return [group.shard(part, self.dim) for part in weight.split(list(self.widths), self.dim)]


def cuts(root: nn.Module, plan: Plan, group: Group, name: str) -> dict[str, Cut]:
    """By the path of each module that is split. `name` is what errors call the root."""
    if group.size == 1:
        return {}
    found = {}
    for pattern, given in plan.items():
        for path, module in matching(root, pattern).items():
            style, shares = declared.packing(given, module)
            if style in _WHOLE:
                continue
            if style not in _DIMS or not isinstance(module, nn.RMSNorm if style == "across_heads" else nn.Linear):
                raise ConfigError(f"the {name} cannot be split over ranks: omnirt cannot make its {path} {style}")
            width = module.weight.shape[_DIMS[style]]
            found[path] = Cut(style, [width * share // sum(shares) for share in shares])
    if not found:
        raise ConfigError(
            f"the {name} cannot be split over {group.size} ranks: {type(root).__name__} has no tensor-parallel plan"
        )
    for attention, counts in _head_counts(root, found).items():
        for count in sorted(counts, reverse=True):
            group.share(count, f"{'attention' if count == max(counts) else 'KV'} heads of the {name} ({attention})")
    for path, cut in found.items():
        for width in cut.widths:
            group.share(width, f"channels of the {name} ({path})")
    return found


def fit(root: nn.Module, made: Mapping[str, Cut], group: Group) -> None:
    """Have the modules around the split linear layers work on a rank's share of the heads."""
    for path in _head_counts(root, made):
        attention = root.get_submodule(path)
        for count in vars(attention).keys() & {"heads", "inner_dim"}:
            setattr(attention, count, getattr(attention, count) // group.size)
    for path, cut in made.items():
        if cut.style == "across_heads":
            norm = root.get_submodule(path)
            norm.forward = partial(_norm_across, norm, group)


def _head_counts(root: nn.Module, made: Mapping[str, Cut]) -> dict[str, set[int]]:
    """For each attention module that is split, how many heads its projections have."""
    counts: dict[str, set[int]] = {}
    for path, cut in made.items():
        sizes = vars(root.get_submodule(parent := path.rpartition(".")[0]))
        head_dim = sizes["inner_dim"] // sizes["heads"] if {"inner_dim", "heads"} <= sizes.keys() else None
        if cut.style == "colwise" and (head_dim := sizes.get("head_dim", head_dim)):
            counts.setdefault(parent, set()).update(width // head_dim for width in cut.widths)
    return counts


def _norm_across(norm: Any, group: Group, x: Tensor) -> Tensor:
    wide = x.float()
    mean = group.all_reduce(wide.pow(2).sum(-1, keepdim=True)) / (x.shape[-1] * group.size)
    normed: Tensor = wide * torch.rsqrt(mean + (norm.eps or torch.finfo(torch.float32).eps)) * norm.weight
    return normed.to(x.dtype)
