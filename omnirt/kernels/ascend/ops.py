"""Ops that treat each token on its own, on the vendor's fused kernels."""

import torch
import torch_npu
from torch import Tensor

from omnirt.kernels import reference
from omnirt.kernels.operands import Rotary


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


_ROPE_HEAD_DIM_LIMIT = 896


def rope_table(positions: Tensor, rotary: Rotary) -> tuple[Tensor, Tensor]:
    """Return [1, tokens, 1, head_dim] in the heads' dtype where the vendor's op applies, else the reference's table.

    The table is computed once a step, so M-RoPE needs no op of its own.
    """
    cos, sin = reference.rope_table(positions, rotary)
    # The op is documented for tables within [-1, 1], which YaRN's scale exceeds.
    if rotary.scale > 1 or 2 * len(rotary.frequencies) >= _ROPE_HEAD_DIM_LIMIT:
        return cos, sin
    cos, sin = (torch.cat([half, half], dim=1).to(rotary.dtype)[None, :, None] for half in (cos, sin))
    return cos, sin


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    if cos.ndim == 2:
        return reference.rope(x, cos, sin)
    rotated: Tensor = torch_npu.npu_rotary_mul(x.contiguous()[None], cos, sin, "half")
    return rotated[0]


def swiglu(gate_up: Tensor) -> Tensor:
    gated: Tensor = torch_npu.npu_swiglu(gate_up, -1)
    return gated
