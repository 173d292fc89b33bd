"""Rotary position embeddings: a step's table of angles, and the rotation of heads by it."""

import triton
import triton.language as tl
from torch import Tensor

from omnirt.kernels.operands import Rotary
from omnirt.kernels.triton.primitives import (
    NUM_WARPS,
    cdiv,
    downcast,
    last_dim_contiguous,
    next_power_of_2,
    rows_per_tile,
)

_ANGLES = 512  # in a tile. An exact sine is a long routine, and each thread has a copy for each of its angles.


def rope_table(positions: Tensor, rotary: Rotary) -> tuple[Tensor, Tensor]:
    tokens, half = positions.shape[-1], len(rotary.frequencies)
    axes = None
    if positions.ndim > 1:
        assert rotary.axes is not None
        axes = rotary.axes.contiguous()
    cos, sin = rotary.frequencies.new_empty(tokens, half), rotary.frequencies.new_empty(tokens, half)
    _rope_table[(cdiv(tokens * half, _ANGLES),)](
        positions,
        rotary.frequencies.contiguous(),
        axes,
        cos,
        sin,
        positions.stride(0),
        positions.stride(-1),
        tokens,
        float(rotary.scale),
        HALF=half,
        ANGLES=_ANGLES,
        num_warps=NUM_WARPS,
    )
    return cos, sin


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    tokens, heads, head_dim = x.shape
    x, output = last_dim_contiguous(x), x.new_empty(x.shape)
    tile_heads = rows_per_tile(head_dim)
    _rope[(cdiv(tokens * heads, tile_heads),)](
        x,
        cos.contiguous(),
        sin.contiguous(),
        output,
        x.stride()[:2],
        tokens,
        HEADS=heads,
        HALF=head_dim // 2,
        TILE_HEADS=tile_heads,
        COLUMNS=next_power_of_2(head_dim // 2),
        num_warps=NUM_WARPS,
    )
    return output


@triton.jit(do_not_specialize=["positions", "axis_stride", "token_stride", "tokens"])
def _rope_table(
    positions: tl.tensor,
    frequencies: tl.tensor,
    axes: tl.tensor,  # None unless M-RoPE
    cos: tl.tensor,
    sin: tl.tensor,
    axis_stride: tl.tensor,
    token_stride: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    HALF: tl.constexpr,
    ANGLES: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * ANGLES + tl.arange(0, ANGLES)
    token, column = at // HALF, at % HALF
    inside = token < tokens
    source = positions + token * token_stride
    if axes is not None:
        source += tl.load(axes + column) * axis_stride
    angle = tl.load(source, inside, 0).to(tl.float32) * tl.load(frequencies + column)
    tl.store(cos + at, tl.cos(angle) * scale, inside)
    tl.store(sin + at, tl.sin(angle) * scale, inside)


@triton.jit(do_not_specialize=["tokens"])
def _rope(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    output: tl.tensor,
    strides: tl.tuple,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    head = tl.program_id(0).to(tl.int64) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    token = head // HEADS
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (token < tokens) & (column < HALF)
    source = x + token * strides[0] + head % HEADS * strides[1] + column
    first, second = tl.load(source, inside).to(tl.float32), tl.load(source + HALF, inside).to(tl.float32)
    angle = token * HALF + column
    cosine, sine = tl.load(cos + angle, inside), tl.load(sin + angle, inside)
    target = output + head * (2 * HALF) + column
    tl.store(target, downcast(first * cosine - second * sine, output.dtype.element_ty), inside)
    tl.store(target + HALF, downcast(second * cosine + first * sine, output.dtype.element_ty), inside)
