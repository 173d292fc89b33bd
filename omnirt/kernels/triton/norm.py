"""RMS norm, alone and fused with the residual sum before it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnirt.kernels.triton.primitives import (
    NUM_WARPS,
    cdiv,
    downcast,
    last_dim_contiguous,
    next_power_of_2,
    rows_per_tile,
)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _normalize(x, None, None, weight, eps)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, residual.dtype))
    return _normalize(x, residual.contiguous(), total, weight, eps), total


def _normalize(x: Tensor, residual: Tensor | None, total: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    width = x.shape[-1]
    output = x.new_empty(x.shape, dtype=torch.promote_types((x if total is None else total).dtype, weight.dtype))
    # Two strides, because the heads that are cut from a fused projection are not evenly spaced.
    heads = last_dim_contiguous(x.flatten(0, -3) if x.ndim > 2 else x.reshape(-1, 1, width))
    rows, tile_rows = x.numel() // width, rows_per_tile(width)
    _rms_norm[(cdiv(rows, tile_rows),)](
        heads,
        residual,
        weight.contiguous(),
        output,
        total,
        heads.stride()[:2],
        rows,
        heads.shape[1],
        eps,
        WIDTH=width,
        ROWS=tile_rows,
        COLUMNS=next_power_of_2(width),
        num_warps=NUM_WARPS,
    )
    return output


@triton.jit(do_not_specialize=["rows", "heads"])
def _rms_norm(
    x: tl.tensor,
    residual: tl.tensor,  # None for the norm alone, as `total` is
    weight: tl.tensor,
    output: tl.tensor,
    total: tl.tensor,
    strides: tl.tuple,
    rows: tl.tensor,
    heads: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    in_width = column < WIDTH
    inside = (row < rows) & in_width
    at = row * WIDTH + column
    value = tl.load(x + row // heads * strides[0] + row % heads * strides[1] + column, inside, 0.0)
    if residual is not None:
        value = downcast(
            value.to(tl.float32) + tl.load(residual + at, inside, 0.0).to(tl.float32), total.dtype.element_ty
        )
        tl.store(total + at, value, inside)
    wide = value.to(tl.float32)
    unit = downcast(wide * tl.rsqrt(tl.sum(wide * wide, 1, keep_dims=True) / WIDTH + eps), value.dtype)
    scaled = unit.to(tl.float32) * tl.load(weight + column, in_width).to(tl.float32)
    tl.store(output + at, downcast(scaled, output.dtype.element_ty), inside)
