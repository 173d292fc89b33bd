"""Makes `npu` a device of torch's."""

from functools import partial
from types import ModuleType
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from omnirt.testing.emulation.npu import aten, hccl, tensor
from omnirt.testing.emulation.tape import Op

_library = torch.library.Library("aten", "IMPL")  # Its kernels last as long as it does.
_pinned: WeakSet[torch.UntypedStorage] = WeakSet()


def register(module: ModuleType, vendor_kernels: frozenset[str]) -> None:
    _setup_privateuseone_for_python_backend("npu", module)
    tensor.kernels.update(aten.KERNELS)
    tensor.vendor_kernels.update(vendor_kernels)
    # A factory has no tensor to bring it to `NpuTensor`; and with a kernel, a composite op reaches it in one piece.
    arange = torch.ops.aten.arange
    for op in (*aten.KERNELS, arange.default, arange.start, arange.start_step):
        _library.impl(op, partial(_run, op), "PrivateUse1")
    _library.impl("_copy_from", _copy_from, "PrivateUse1")  # `torch.tensor` copies with subclasses switched off.
    hccl.register()
    _library.impl("_pin_memory", _pin, "CPU")
    _library.impl("is_pinned", lambda host, device=None: host.untyped_storage() in _pinned, "CPU")


def _run(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    return tensor.run(op, args, kwargs)


def _copy_from(source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    return tensor.copy(target, source, non_blocking)


def _pin(host: Tensor, device: object = None) -> Tensor:
    pinned = host.clone()
    _pinned.add(pinned.untyped_storage())
    return pinned
