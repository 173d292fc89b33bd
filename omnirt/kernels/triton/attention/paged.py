"""Causal attention over the paged cache, for any mix of prefills and decodes.

A step of only a few decodes has too few tiles to fill a GPU, so long contexts are split and the results merged
(flash-decoding). The device tensors alone decide where the splits fall. `batch.host` only avoids launching splits that
no context reaches, which does not change a bit of the result.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnirt.kernels.operands import KvLayer, PagedBatch
from omnirt.kernels.triton.attention.softmax import LOG2_E, MIN_BLOCK_M, softmax_init, softmax_step, tiling
from omnirt.kernels.triton.cache import slot_strides
from omnirt.kernels.triton.primitives import (
    NUM_WARPS,
    TILE_ELEMENTS,
    cdiv,
    device_function,
    downcast,
    last_dim_contiguous,
)

_SPLIT_UNIT = 256  # keys. A split is a multiple of this, which is a multiple of every BLOCK_N.
_MAX_SPLITS = 32
_ENOUGH_PROGRAMS = 512  # about four for each multiprocessor of an H100


def paged_attention(queries: Tensor, cache: KvLayer, batch: PagedBatch, scale: float) -> Tensor:
    tokens, heads, head_dim = queries.shape
    _, block_size, kv_heads, _ = cache.keys.shape
    sequences, group = len(batch.context_lengths), heads // kv_heads
    decode = tokens == sequences and group <= MIN_BLOCK_M and batch.host.longest_query == 1
    sizes = tiling(queries, few_rows=decode)
    query_tiles = sequences if decode else sequences + tokens * group // sizes["BLOCK_M"]
    max_splits = min(_MAX_SPLITS, cdiv(_ENOUGH_PROGRAMS, sequences * kv_heads)) if decode else 1
    splits = min(max_splits, cdiv(batch.host.longest_context, _SPLIT_UNIT)) if max_splits > 1 else 1

    queries, output = last_dim_contiguous(queries), queries.new_empty(queries.shape)
    partial = lse = None
    if splits > 1:
        partial = queries.new_empty(tokens, heads, splits, head_dim, dtype=torch.float32)
        lse = queries.new_empty(tokens, heads, splits, dtype=torch.float32)
    _paged_attention[(query_tiles, kv_heads, splits)](
        queries,
        cache.keys,
        cache.values,
        output if partial is None else partial,
        lse,
        batch.query_starts,
        batch.context_lengths,
        batch.block_tables,
        queries.stride()[:2],
        slot_strides(cache),
        batch.block_tables.stride(0),
        sequences,
        max_splits,
        scale * LOG2_E,
        HEADS=heads,
        GROUP=group,
        BLOCK_SIZE=block_size,
        DECODE=decode,
        SPLIT_UNIT=_SPLIT_UNIT,
        **sizes,
    )
    if splits > 1:
        tile_heads = max(1, 2 * TILE_ELEMENTS // (_MAX_SPLITS * sizes["BLOCK_D"]))
        _merge_splits[(sequences, cdiv(heads, tile_heads))](
            partial,
            lse,
            output,
            batch.query_starts,
            batch.context_lengths,
            splits,
            max_splits,
            HEADS=heads,
            HEAD_DIM=head_dim,
            SPLIT_UNIT=_SPLIT_UNIT,
            TILE_HEADS=tile_heads,
            SPLITS=_MAX_SPLITS,
            BLOCK_D=sizes["BLOCK_D"],
            num_warps=NUM_WARPS,
        )
    return output


@device_function
def _split_length(length: tl.tensor, max_splits: tl.tensor, SPLIT_UNIT: tl.constexpr) -> tl.tensor:
    return ((length - 1) // (max_splits * SPLIT_UNIT) + 1) * SPLIT_UNIT


@device_function
def _find_tile(query_starts: tl.tensor, sequences: tl.tensor, GROUP: tl.constexpr, BLOCK_M: tl.constexpr) -> tl.tuple:
    """Return this program's sequence, and the first of that sequence's rows that it takes.

    Sequence `s` owns the tiles from `s + query_starts[s] * GROUP // BLOCK_M` on, of which at most one is spare. Tiles
    are assigned in reverse, because a prompt's last tokens read the most keys and should start first.
    """
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    low, high = tl.full((), 0, tl.int32), sequences
    while high - low > 1:
        middle = (low + high) // 2
        reached = middle + tl.load(query_starts + middle) * GROUP // BLOCK_M <= tile
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low, (tile - low - tl.load(query_starts + low) * GROUP // BLOCK_M) * BLOCK_M


@triton.jit(
    do_not_specialize=["query_starts", "context_lengths", "block_tables", "table_stride", "sequences", "max_splits"]
)
def _paged_attention(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    output: tl.tensor,  # [tokens, heads, splits, head_dim]
    lse: tl.tensor,  # [tokens, heads, splits] in base 2, or None when contexts stay whole
    query_starts: tl.tensor,
    context_lengths: tl.tensor,
    block_tables: tl.tensor,
    query_strides: tl.tuple,
    cache_strides: tl.tuple,
    table_stride: tl.tensor,
    sequences: tl.tensor,
    max_splits: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DECODE: tl.constexpr,
    SPLIT_UNIT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    if DECODE:
        sequence, first_row = tl.program_id(0), 0
    else:
        sequence, first_row = _find_tile(query_starts, sequences, GROUP, BLOCK_M)
    length = tl.load(context_lengths + sequence)
    start, end = 0, length
    if lse is not None:
        # Under a graph most splits of a short context are idle, and this test costs less than the next.
        if tl.program_id(2) > length // SPLIT_UNIT:
            return
        split_length = _split_length(length, max_splits, SPLIT_UNIT)
        start = tl.program_id(2) * split_length
        end = tl.minimum(length, start + split_length)
    first_token = tl.load(query_starts + sequence).to(tl.int64)
    query_length = tl.load(query_starts + sequence + 1) - first_token
    if first_row // GROUP >= query_length:
        return

    kv_head = tl.program_id(1).to(tl.int64)
    row = tl.arange(0, BLOCK_M).to(tl.int64)[:, None] + first_row
    query_index = row // GROUP
    token, head = first_token + query_index, kv_head * GROUP + row % GROUP
    column = tl.arange(0, BLOCK_D)[None, :]
    in_rows, in_head = query_index < query_length, column < HEAD_DIM
    inside = in_rows & in_head
    query = tl.load(queries + token * query_strides[0] + head * query_strides[1] + column, inside, 0.0)
    if not DECODE:
        own_position = (length - query_length + query_index).to(tl.int32)
        end = tl.minimum(length, length - query_length + (first_row + BLOCK_M - 1) // GROUP + 1).to(tl.int32)
    table = block_tables + sequence.to(tl.int64) * table_stride
    in_slot = kv_head * cache_strides[1] + column

    running_max, running_sum, acc = softmax_init(BLOCK_M, BLOCK_D)
    for first in range(start, end, BLOCK_N):
        position = first + tl.arange(0, BLOCK_N)
        present = position < end
        slot = tl.load(table + position // BLOCK_SIZE, present, 0).to(tl.int64) * BLOCK_SIZE + position % BLOCK_SIZE
        at, loaded = slot[:, None] * cache_strides[0] + in_slot, present[:, None] & in_head
        key, value = tl.load(keys + at, loaded, 0.0), tl.load(values + at, loaded, 0.0)
        visible = present[None, :] if DECODE else position[None, :] <= own_position
        running_max, running_sum, acc = softmax_step(query, key, value, visible, scale, running_max, running_sum, acc)

    target = token * HEADS + head
    if lse is not None:
        target = target * tl.num_programs(2) + tl.program_id(2)
        tl.store(lse + target, running_max + tl.log2(running_sum), in_rows)
    tl.store(output + target * HEAD_DIM + column, downcast(acc / running_sum, output.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["query_starts", "context_lengths", "splits", "max_splits"])
def _merge_splits(
    partial: tl.tensor,
    lse: tl.tensor,
    output: tl.tensor,
    query_starts: tl.tensor,
    context_lengths: tl.tensor,
    splits: tl.tensor,
    max_splits: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SPLIT_UNIT: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    sequence = tl.program_id(0)
    token = tl.load(query_starts + sequence).to(tl.int64)
    if token == tl.load(query_starts + sequence + 1):
        return
    length = tl.load(context_lengths + sequence)
    head = tl.program_id(1).to(tl.int64) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None, None]
    split, column = tl.arange(0, SPLITS)[None, :, None], tl.arange(0, BLOCK_D)[None, None, :]
    in_heads, in_head = head < HEADS, column < HEAD_DIM
    written = in_heads & (split * _split_length(length, max_splits, SPLIT_UNIT) < length)
    target = token * HEADS + head
    source = target * splits + split
    logs = tl.load(lse + source, written, -1e30)  # finite, so that an empty context merges to zeros
    weights = tl.exp2(logs - tl.max(logs, 1, keep_dims=True))
    weighted = weights * tl.load(partial + source * HEAD_DIM + column, written & in_head, 0.0)
    merged = tl.sum(weighted, 1, keep_dims=True) / tl.sum(weights, 1, keep_dims=True)
    tl.store(output + target * HEAD_DIM + column, downcast(merged, output.dtype.element_ty), in_heads & in_head)
