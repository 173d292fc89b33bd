"""Inspecting and wrapping diffusers and transformers modules, without patching their classes.

The private class attributes through which those libraries describe a model are read only here.
"""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

Forward = Callable[..., Any]


def find_modules(root: nn.Module, pattern: str) -> dict[str, nn.Module]:
    """Return the submodules whose path matches `pattern`, in which `*` stands for one name or index."""
    path = re.compile(re.escape(pattern).replace(r"\*", r"[^.]+"))
    return {name: module for name, module in root.named_modules() if path.fullmatch(name)}


def parent_paths(path: str) -> list[str]:
    """Return the paths of the enclosing modules, from the nearest to the root."""
    names = path.split(".")
    return [".".join(names[:count]) for count in reversed(range(len(names)))]


def wrap_forward(module: nn.Module, wrapper: Forward) -> None:
    """Replace `forward` with `wrapper(forward, *args, **kwargs)`, keeping the original signature visible."""
    module.forward = functools.update_wrapper(functools.partial(wrapper, module.forward), module.forward)


def is_diffusers(module: nn.Module) -> bool:
    return not hasattr(module, "base_model_prefix")


def find_layers(root: Any) -> dict[str, nn.Module]:
    """Return the model's repeated blocks, by path."""
    layers: dict[str, nn.Module] = {}
    for path, module in root.named_modules():
        repeated = type(module).__name__ in (root._no_split_modules or ()) and path.rpartition(".")[2].isdigit()
        if repeated and layers.keys().isdisjoint(parent_paths(path)):
            layers[path] = module
    return layers


def get_fp32_modules(root: Any, dtype: torch.dtype) -> frozenset[str]:
    """Return the names of the modules that the library keeps in float32 when it loads the model as `dtype`."""
    if is_diffusers(root):
        return frozenset(root._keep_in_fp32_modules or ())
    overflowing = root._keep_in_fp32_modules if dtype is torch.float16 else None
    return frozenset((*(overflowing or ()), *(root._keep_in_fp32_modules_strict or ())))


def get_tp_plan(root: Any) -> Mapping[str, Any]:
    return root._tp_plan or {}


def get_sp_plan(root: Any) -> Mapping[str, Any]:
    """Return the sequence parallel plan, which diffusers calls context parallel."""
    return root._cp_plan or {}


def parse_tp_style(style: Any, linear: Any) -> tuple[str, list[int]]:
    """Return a tensor parallel style's name, and the relative widths of the projections fused in `linear`."""
    if isinstance(style, str):
        return style, [1]
    from diffusers.hooks.tensor_parallel import PackedColwiseParallel, PackedRowwiseParallel

    if isinstance(style, PackedColwiseParallel):
        return "colwise", style.blocks or linear._tp_packed_col_blocks
    if isinstance(style, PackedRowwiseParallel):
        return "rowwise", style.blocks or linear._tp_packed_row_blocks
    return type(style).__name__, [1]


def map_checkpoint_keys(root: Any, keys: Iterable[str]) -> dict[str, str]:
    """Map the module's weight names to the checkpoint's, which differ where transformers has renamed a submodule."""
    names = {key: key for key in keys}
    if is_diffusers(root):
        return names
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    rules = [rule for rule in get_model_conversion_mapping(root) if isinstance(rule, WeightRenaming)]
    state = root.state_dict()
    return {rename_source_key(key, rules, [], root.base_model_prefix, state)[0]: key for key in names} | names
