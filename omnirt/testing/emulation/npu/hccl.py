"""HCCL's collectives, held to the checks in its source and torch_npu's. Gloo carries them."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed import Backend, ProcessGroup, ProcessGroupGloo

from omnirt.testing.emulation.npu.hardware import FLOATS, require, require_contiguous, require_dtype
from omnirt.testing.emulation.tape import Op, tensors_in

_SUMMED = (*FLOATS, torch.int8, torch.int16, torch.int32, torch.int64)
_MOVED = (*_SUMMED, torch.uint8, torch.bool)
_DTYPES = {
    "allreduce_": _SUMMED,
    **dict.fromkeys(("broadcast_", "allgather_", "_allgather_base_", "alltoall_base_", "send", "recv_"), _MOVED),
}


def register() -> None:
    """Register the backend for the NPU only, so that a host tensor is refused."""
    Backend.register_backend("hccl", ProcessGroupGloo, devices=["npu"])


def run(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a collective in place on the host data."""
    name, tensors = op.overloadpacket.__name__, list(tensors_in(args))
    require(name in _DTYPES, f"the collective {name} is not emulated")
    require_dtype(_DTYPES[name], *tensors)
    require_contiguous(*tensors)
    require(all(map(Tensor.numel, tensors)), "HCCL refuses the null pointer of an empty tensor (EI0003)")
    if name == "alltoall_base_":
        require(tensors[0].data_ptr() != tensors[1].data_ptr(), "an all-to-all cannot be in place")
    at = [argument.name for argument in op._schema.arguments].index("process_group")
    return op(*args[:at], _on_host(ProcessGroup.unbox(args[at])).boxed(), *args[at + 1 :], **kwargs)


@cache
def _on_host(group: ProcessGroup) -> ProcessGroup:
    twin = ProcessGroup(group.get_group_store(), group.rank(), group.size())
    twin._register_backend(torch.device("cpu"), ProcessGroup.BackendType.GLOO, group._get_backend(torch.device("npu")))
    return twin
