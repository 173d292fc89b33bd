"""Ops that treat each token on its own, on the vendor's fused kernels."""

import torch_npu
from torch import Tensor

from omnirt.kernels import reference


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if not _can_fuse_norm(x, weight):
        return reference.rms_norm(x, weight, eps)
    normed: Tensor = torch_npu.npu_rms_norm(x, weight, eps)[0]
    return normed


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    if not _can_fuse_norm(x, weight) or residual.dtype != x.dtype:
        return reference.add_rms_norm(x, residual, weight, eps)
    normed, _, total = torch_npu.npu_add_rms_norm(x, residual, weight, eps)
    return normed, total


def _can_fuse_norm(x: Tensor, weight: Tensor) -> bool:
    return x.dtype == weight.dtype and x.ndim > 1 and x.numel() > 0
