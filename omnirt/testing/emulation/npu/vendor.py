"""Registers the emulated ops under the vendor's schemas, which also supply their defaults."""

import inspect
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from omnirt.testing.emulation.npu import attention, ops, tensor
from omnirt.testing.emulation.npu.hardware import LimitError
from omnirt.testing.emulation.tape import active_tape, op_traits, tensors_in

calls: Counter[str] = Counter()
"""Calls of each vendor op, by name. A replay counts and a capture does not."""

_library = torch.library.Library("npu", "FRAGMENT")
_OPS: tuple[Callable[..., Any], ...] = (
    attention.npu_fused_infer_attention_score,
    attention.npu_scatter_pa_kv_cache,
    ops.npu_moe_gating_top_k_softmax,
    ops.npu_moe_init_routing_v2,
    ops.npu_grouped_matmul,
    ops.npu_moe_token_unpermute,
    ops.npu_rms_norm,
    ops.npu_add_rms_norm,
    ops.npu_rotary_mul,
    ops.npu_swiglu,
)


def register(schemas: dict[str, str]) -> dict[str, Callable[..., Any]]:
    """Return the functions of `torch_npu`. Those not emulated can be imported, as transformers does, but not called."""
    functions: dict[str, Callable[..., Any]] = {name: partial(_missing, name) for name in schemas if "." not in name}
    for compute in _OPS:
        _library.define(schemas[compute.__name__])
        functions[compute.__name__] = _VendorOp(compute)
    return functions


class _VendorOp:
    def __init__(self, compute: Callable[..., Any]) -> None:
        self._compute, self._name = compute, compute.__name__
        self._op = getattr(torch.ops.npu, self._name).default
        arguments = op_traits(self._op, "npu").schema.arguments
        self._names = ["x" if one.name == "self" else one.name for one in arguments]
        self._lists = {one.name for one in arguments if "List[int]" in str(one.type)}
        self._emulated = set(inspect.signature(compute).parameters)
        self._defaults = {
            one.name: one.default_value for one in arguments if one.has_default_value() and one.name in self._emulated
        }
        tensor.kernels[self._op] = self._kernel

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for name in self._lists.intersection(kwargs):
            if isinstance(value := kwargs[name], Tensor) or any(True for _ in tensors_in(value)):
                raise LimitError(f"{self._name}: {name} is a host list of int")
        return self._op(*args, **kwargs)

    def _kernel(self, *args: Any, **kwargs: Any) -> Any:
        arguments = self._defaults | dict(zip(self._names, args, strict=False)) | kwargs
        if unknown := arguments.keys() - self._emulated:
            _missing(f"{self._name} with {', '.join(sorted(unknown))}")
        if active_tape() is None:
            calls[self._name] += 1
        try:
            return self._compute(**arguments)
        except LimitError as error:
            raise LimitError(f"{self._name}: {error}") from None


def _missing(what: str, *args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(f"the NPU emulator lacks {what}")
