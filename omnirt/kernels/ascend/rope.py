"""Rotary positions. The table is made once a step, so M-RoPE needs no op of its own."""

import torch
import torch_npu
from torch import Tensor

from omnirt.kernels import reference
from omnirt.kernels.operands import Rotary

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
