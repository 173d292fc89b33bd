"""Attention of every row over a whole context that lies in plain tensors."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnirt.kernels.triton import tiles
from omnirt.kernels.triton.attention.softmax import FEW_LINES, LOG2_E, absorb, begin, tiling
from omnirt.kernels.triton.primitives import narrow

_LN_2 = tl.constexpr(1 / LOG2_E)


def dense_attention(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    return dense_attention_with_lse(queries, keys, values, scale)[0]


def dense_attention_with_lse(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    batch, rows, heads, _ = queries.shape
    _, context, kv_heads, _ = keys.shape
    group = heads // kv_heads
    queries, keys, values = map(tiles.dense_rows, (queries, keys, values))
    output, lse = queries.new_empty(queries.shape), queries.new_empty(batch, rows, heads, dtype=torch.float32)
    sizes = tiling(queries, few_lines=rows * group <= FEW_LINES)
    row_tiles = tiles.count(rows * group, sizes["LINES"])
    _dense_attention[(batch * row_tiles, kv_heads)](
        queries,
        keys,
        values,
        output,
        lse,
        queries.stride()[:3],
        keys.stride()[:3],
        values.stride()[:3],
        rows,
        row_tiles,
        context,
        scale * LOG2_E,
        HEADS=heads,
        GROUP=group,
        **sizes,
    )
    return output, lse


@triton.jit(do_not_specialize=["rows", "row_tiles", "context"])
def _dense_attention(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    output: tl.tensor,
    lse: tl.tensor,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    rows: tl.tensor,
    row_tiles: tl.tensor,
    context: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    LINES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    item, kv_head = (tl.program_id(0) // row_tiles).to(tl.int64), tl.program_id(1).to(tl.int64)
    line = (tl.program_id(0) % row_tiles).to(tl.int64) * LINES + tl.arange(0, LINES)[:, None]
    row, head = line // GROUP, kv_head * GROUP + line % GROUP
    column = tl.arange(0, COLUMNS)[None, :]
    in_rows, in_head = row < rows, column < HEAD_DIM
    inside = in_rows & in_head
    queries += item * query_strides[0] + row * query_strides[1] + head * query_strides[2]
    query = tl.load(queries + column, inside, 0.0)
    keys += item * key_strides[0] + kv_head * key_strides[2]
    values += item * value_strides[0] + kv_head * value_strides[2]

    peak, mass, total = begin(LINES, COLUMNS)
    for first in range(0, context, KEYS):
        position = first + tl.arange(0, KEYS)
        present = position < context
        at, loaded = position.to(tl.int64)[:, None], present[:, None] & in_head
        key = tl.load(keys + at * key_strides[1] + column, loaded, 0.0)
        value = tl.load(values + at * value_strides[1] + column, loaded, 0.0)
        peak, mass, total = absorb(query, key, value, present[None, :], scale, peak, mass, total)

    target = (item * rows + row) * HEADS + head
    tl.store(output + target * HEAD_DIM + column, narrow(total / mass, output.dtype.element_ty), inside)
    tl.store(lse + target, (peak + tl.log2(mass)) * _LN_2, in_rows)
