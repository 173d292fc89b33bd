"""What the classes of diffusers and transformers say of themselves. Their private names are read here alone."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from omnirt.models.common.diffusion.modules import ancestors


def is_diffusers(module: nn.Module) -> bool:
    return not hasattr(module, "base_model_prefix")


def layers(root: Any) -> dict[str, nn.Module]:
    """The repeated blocks, by path."""
    found: dict[str, nn.Module] = {}
    for path, module in root.named_modules():
        repeated = type(module).__name__ in (root._no_split_modules or ()) and path.rpartition(".")[2].isdigit()
        if repeated and found.keys().isdisjoint(ancestors(path)):
            found[path] = module
    return found


def kept_in_float32(root: Any, dtype: torch.dtype) -> frozenset[str]:
    """A weight with one of these names in its path is, as when the library itself loads it."""
    if is_diffusers(root):
        return frozenset(root._keep_in_fp32_modules or ())
    overflowing = root._keep_in_fp32_modules if dtype is torch.float16 else None
    return frozenset((*(overflowing or ()), *(root._keep_in_fp32_modules_strict or ())))


def tensor_plan(root: Any) -> Mapping[str, Any]:
    return root._tp_plan or {}


def packing(style: Any, linear: nn.Module) -> tuple[str, list[int]]:
    """A style of a plan as its plain name, and the proportions of the parts that lie side by side in the weight."""
    if isinstance(style, str):
        return style, [1]
    from diffusers.hooks.tensor_parallel import PackedColwiseParallel, PackedRowwiseParallel

    module: Any = linear
    if isinstance(style, PackedColwiseParallel):
        return "colwise", style.blocks or module._tp_packed_col_blocks
    if isinstance(style, PackedRowwiseParallel):
        return "rowwise", style.blocks or module._tp_packed_row_blocks
    return type(style).__name__, [1]


def sequence_plan(root: Any) -> Mapping[str, Any]:
    return root._cp_plan or {}


def stored_names(root: Any, in_files: Iterable[str]) -> dict[str, str]:
    """What the files call each of the module's weights. Since it wrote them, transformers may have moved a part."""
    names = {name: name for name in in_files}
    if is_diffusers(root):
        return names
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    rules = [rule for rule in get_model_conversion_mapping(root) if isinstance(rule, WeightRenaming)]
    own = root.state_dict()
    return {rename_source_key(name, rules, [], root.base_model_prefix, own)[0]: name for name in names} | names
