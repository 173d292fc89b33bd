"""Megatron-style tensor parallelism for diffusers and transformers modules, on plain tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from omnirt.device.platform import Linear, Platform
from omnirt.errors import ConfigError
from omnirt.models.common.diffusion.modules import find_modules, parse_tp_style
from omnirt.parallel.group import Group

TensorParallelPlan = Mapping[str, Any]
"""Maps path patterns to diffusers' styles: "colwise", "rowwise", "rowwise_split_input", or a packed style.

Our own "across_heads" marks an RMS norm over all the outputs of a column-parallel layer.
"""

_SHARD_DIMS = {"colwise": 0, "rowwise": 1, "rowwise_split_input": 1, "across_heads": 0}
# With these styles of transformers a module takes and returns full tensors, so it can stay replicated.
_REPLICATED = ("replicated_with_grad_allreduce", "colwise_gather_output", "colwise_rep", "embedding_rowwise")


def make_tp_plan(parent: str, **names_by_style: str) -> dict[str, str]:
    """Build a plan for modules under `parent`, as in `make_tp_plan("blocks.*", colwise="up gate", rowwise="down")`."""
    return {f"{parent}.{name}": style for style, names in names_by_style.items() for name in names.split()}


@dataclass(frozen=True, slots=True)
class ShardSpec:
    """How one module's weights are sharded."""

    style: str
    widths: Sequence[int]  # of the projections fused in the weight, which are sharded separately

    @property
    def dim(self) -> int:
        return _SHARD_DIMS[self.style]

    def applies_to(self, weight: Tensor) -> bool:
        """False for a row-parallel layer's bias, which is replicated."""
        return self.dim < weight.ndim

    def slices(self, weight: Tensor, group: Group) -> list[Tensor]:
        """Return this rank's slice of each projection, as views, so that no more of a mapped file is read."""
        return [group.shard(projection, self.dim) for projection in weight.split(list(self.widths), self.dim)]


class PlatformLinear(nn.Module):
    """Replaces an `nn.Linear`: it uses the platform's matmul, and all-reduces if it is row parallel."""

    def __init__(self, linear: nn.Linear, shard: ShardSpec | None, group: Group) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        self._reduce_group = group if shard and shard.dim == 1 else Group()
        self._splits_input = shard is not None and shard.style == "rowwise_split_input"
        self._packed: Linear | None = None

    def pack(self, platform: Platform) -> None:
        """Give the weight to the platform, leaving an empty one from which the library can read the dtype."""
        # Packing float32 only saves memory traffic, which is not the limit with thousands of tokens.
        if self.weight.dtype is not torch.float32:
            self._packed = platform.linear(self.weight.detach(), self._local_bias())
            self.weight = nn.Parameter(self.weight.new_empty(0), requires_grad=False)

    def release(self) -> None:
        self._packed = None

    def forward(self, x: Tensor) -> Tensor:
        if self._splits_input:
            x = self._reduce_group.shard(x, -1)
        output = self._packed(x) if self._packed else F.linear(x, self.weight, self._local_bias())
        return self._reduce_group.all_reduce(output)

    def _local_bias(self) -> Tensor | None:
        """Only rank 0 of a row-parallel layer adds the bias."""
        return None if self.bias is None or self._reduce_group.rank else self.bias.detach()


def plan_shards(root: nn.Module, plan: TensorParallelPlan, group: Group, name: str) -> dict[str, ShardSpec]:
    """Return the spec of each sharded module by path, checking that it divides. Errors call the model `name`."""
    if group.size == 1:
        return {}
    shards = {}
    for pattern, plan_style in plan.items():
        for path, module in find_modules(root, pattern).items():
            style, ratios = parse_tp_style(plan_style, module)
            if style in _REPLICATED:
                continue
            supported = nn.RMSNorm if style == "across_heads" else nn.Linear
            if style not in _SHARD_DIMS or not isinstance(module, supported):
                raise ConfigError(f"the {name} cannot be split over ranks: omnirt cannot shard {path} as {style}")
            width = module.weight.shape[_SHARD_DIMS[style]]
            shards[path] = ShardSpec(style, [width * ratio // sum(ratios) for ratio in ratios])
    if not shards:
        raise ConfigError(
            f"the {name} cannot be split over {group.size} ranks: {type(root).__name__} has no tensor-parallel plan"
        )
    for attention, counts in _count_heads(root, shards).items():
        for count in sorted(counts, reverse=True):
            group.divide(count, f"{'attention' if count == max(counts) else 'KV'} heads of the {name} ({attention})")
    for path, shard in shards.items():
        for width in shard.widths:
            group.divide(width, f"channels of the {name} ({path})")
    return shards


def adapt_to_shards(root: nn.Module, shards: Mapping[str, ShardSpec], group: Group) -> None:
    """Make the attention modules and norms around the sharded linear layers work on this rank's heads."""
    for path in _count_heads(root, shards):
        attention = root.get_submodule(path)
        for size in vars(attention).keys() & {"heads", "inner_dim"}:
            setattr(attention, size, getattr(attention, size) // group.size)
    for path, shard in shards.items():
        if shard.style == "across_heads":
            norm = root.get_submodule(path)
            norm.forward = partial(_parallel_rms_norm, norm, group)


def _count_heads(root: nn.Module, shards: Mapping[str, ShardSpec]) -> dict[str, set[int]]:
    """Return the head counts of each sharded attention module's projections."""
    counts: dict[str, set[int]] = {}
    for path, shard in shards.items():
        parent = path.rpartition(".")[0]
        sizes = vars(root.get_submodule(parent))
        implied = sizes["inner_dim"] // sizes["heads"] if {"inner_dim", "heads"} <= sizes.keys() else None
        head_dim = sizes.get("head_dim", implied)
        if shard.style == "colwise" and head_dim:
            counts.setdefault(parent, set()).update(width // head_dim for width in shard.widths)
    return counts


def _parallel_rms_norm(norm: Any, group: Group, x: Tensor) -> Tensor:
    x32 = x.float()
    variance = group.all_reduce(x32.pow(2).sum(-1, keepdim=True)) / (x.shape[-1] * group.size)
    output: Tensor = x32 * torch.rsqrt(variance + (norm.eps or torch.finfo(torch.float32).eps)) * norm.weight
    return output.to(x.dtype)
