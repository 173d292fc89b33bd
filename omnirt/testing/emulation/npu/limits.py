"""How the emulator refuses."""

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)


class LimitError(RuntimeError):
    """What a real NPU refuses, gets wrong or hangs on, by the vendor's documents and its users' reports."""


def require(holds: object, rule: str) -> None:
    if not holds:
        raise LimitError(rule)


def require_dtype(allowed: tuple[torch.dtype, ...], *tensors: Tensor) -> None:
    found = {tensor.dtype for tensor in tensors}
    if len(found) > 1 or tensors[0].dtype not in allowed:
        raise LimitError(f"the operands must share one dtype of {allowed}, and have {found}")


def require_contiguous(*tensors: Tensor | None) -> None:
    require(all(tensor is None or tensor.is_contiguous() for tensor in tensors), "the operands must be contiguous")
