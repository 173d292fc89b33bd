"""Causal attention over the paged cache, for any mix of prefills and decodes.

A step of only a few decodes has too few tiles to fill a GPU, so it cuts long contexts into parts and merges them.
Where the cuts fall follows from the tensors. `batch.host` only spares the launch those parts that no context reaches,
which leaves every bit of the result as it is.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnirt.kernels.operands import KvLayer, PagedBatch
from omnirt.kernels.triton import tiles
from omnirt.kernels.triton.attention.softmax import FEW_LINES, LOG2_E, absorb, begin, tiling
from omnirt.kernels.triton.cache import slot_strides
from omnirt.kernels.triton.primitives import device_function, narrow

_PART_UNIT = 256  # keys. A part is a multiple of this, and this of every tile of keys.
_MOST_PARTS = 32
_ENOUGH_PROGRAMS = 512  # about four for each multiprocessor of an H100


def paged_attention(queries: Tensor, cache: KvLayer, batch: PagedBatch, scale: float) -> Tensor:
    rows, heads, head_dim = queries.shape
    _, block_size, kv_heads, _ = cache.keys.shape
    sequences, group = len(batch.context_lengths), heads // kv_heads
    decode = rows == sequences and group <= FEW_LINES and batch.host.longest_query == 1
    sizes = tiling(queries, few_lines=decode)
    row_tiles = sequences if decode else sequences + rows * group // sizes["LINES"]
    most_parts = min(_MOST_PARTS, tiles.count(_ENOUGH_PROGRAMS, sequences * kv_heads)) if decode else 1
    parts = min(most_parts, tiles.count(batch.host.longest_context, _PART_UNIT)) if most_parts > 1 else 1

    queries, output = tiles.dense_rows(queries), queries.new_empty(queries.shape)
    partial = lse = None
    if parts > 1:
        partial = queries.new_empty(rows, heads, parts, head_dim, dtype=torch.float32)
        lse = queries.new_empty(rows, heads, parts, dtype=torch.float32)
    _paged_attention[(row_tiles, kv_heads, parts)](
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
        most_parts,
        scale * LOG2_E,
        HEADS=heads,
        GROUP=group,
        BLOCK_SIZE=block_size,
        DECODE=decode,
        PART_UNIT=_PART_UNIT,
        **sizes,
    )
    if parts > 1:
        tile_heads = max(1, 2 * tiles.ELEMENTS // (_MOST_PARTS * sizes["COLUMNS"]))
        _merge_parts[(sequences, tiles.count(heads, tile_heads))](
            partial,
            lse,
            output,
            batch.query_starts,
            batch.context_lengths,
            parts,
            most_parts,
            HEADS=heads,
            HEAD_DIM=head_dim,
            PART_UNIT=_PART_UNIT,
            TILE_HEADS=tile_heads,
            PARTS=_MOST_PARTS,
            COLUMNS=sizes["COLUMNS"],
            num_warps=tiles.WARPS,
        )
    return output


@device_function
def _part_length(length: tl.tensor, most_parts: tl.tensor, PART_UNIT: tl.constexpr) -> tl.tensor:
    return ((length - 1) // (most_parts * PART_UNIT) + 1) * PART_UNIT


@device_function
def _find_tile(query_starts: tl.tensor, sequences: tl.tensor, GROUP: tl.constexpr, LINES: tl.constexpr) -> tl.tuple:
    """This program's sequence, and the first of that sequence's lines that it takes.

    Sequence `s` owns the tiles from `s + query_starts[s] * GROUP // LINES` on, of which at most one is spare. They are
    dealt from the end, because a prompt's last rows read the most keys and should not be left for last.
    """
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    low, high = tl.full((), 0, tl.int32), sequences
    while high - low > 1:
        middle = (low + high) // 2
        reached = middle + tl.load(query_starts + middle) * GROUP // LINES <= tile
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low, (tile - low - tl.load(query_starts + low) * GROUP // LINES) * LINES


@triton.jit(
    do_not_specialize=["query_starts", "context_lengths", "block_tables", "table_stride", "sequences", "most_parts"]
)
def _paged_attention(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    output: tl.tensor,  # [rows, heads, parts, head_dim]
    lse: tl.tensor,  # [rows, heads, parts] in base 2, or None when contexts stay whole
    query_starts: tl.tensor,
    context_lengths: tl.tensor,
    block_tables: tl.tensor,
    query_strides: tl.tuple,
    cache_strides: tl.tuple,
    table_stride: tl.tensor,
    sequences: tl.tensor,
    most_parts: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DECODE: tl.constexpr,
    PART_UNIT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    LINES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    if DECODE:
        sequence, first_line = tl.program_id(0), 0
    else:
        sequence, first_line = _find_tile(query_starts, sequences, GROUP, LINES)
    length = tl.load(context_lengths + sequence)
    start, end = 0, length
    if lse is not None:
        # Under a graph most parts of a short context are idle, and this test costs less than the next.
        if tl.program_id(2) > length // PART_UNIT:
            return
        part_length = _part_length(length, most_parts, PART_UNIT)
        start = tl.program_id(2) * part_length
        end = tl.minimum(length, start + part_length)
    first_row = tl.load(query_starts + sequence).to(tl.int64)
    new_rows = tl.load(query_starts + sequence + 1) - first_row
    if first_line // GROUP >= new_rows:
        return

    kv_head = tl.program_id(1).to(tl.int64)
    line = tl.arange(0, LINES).to(tl.int64)[:, None] + first_line
    own_row = line // GROUP
    row, head = first_row + own_row, kv_head * GROUP + line % GROUP
    column = tl.arange(0, COLUMNS)[None, :]
    in_rows, in_head = own_row < new_rows, column < HEAD_DIM
    inside = in_rows & in_head
    query = tl.load(queries + row * query_strides[0] + head * query_strides[1] + column, inside, 0.0)
    if not DECODE:
        own_position = (length - new_rows + own_row).to(tl.int32)
        end = tl.minimum(length, length - new_rows + (first_line + LINES - 1) // GROUP + 1).to(tl.int32)
    table = block_tables + sequence.to(tl.int64) * table_stride
    in_slot = kv_head * cache_strides[1] + column

    peak, mass, total = begin(LINES, COLUMNS)
    for first in range(start, end, KEYS):
        position = first + tl.arange(0, KEYS)
        present = position < end
        slot = tl.load(table + position // BLOCK_SIZE, present, 0).to(tl.int64) * BLOCK_SIZE + position % BLOCK_SIZE
        at, loaded = slot[:, None] * cache_strides[0] + in_slot, present[:, None] & in_head
        key, value = tl.load(keys + at, loaded, 0.0), tl.load(values + at, loaded, 0.0)
        visible = present[None, :] if DECODE else position[None, :] <= own_position
        peak, mass, total = absorb(query, key, value, visible, scale, peak, mass, total)

    target = row * HEADS + head
    if lse is not None:
        target = target * tl.num_programs(2) + tl.program_id(2)
        tl.store(lse + target, peak + tl.log2(mass), in_rows)
    tl.store(output + target * HEAD_DIM + column, narrow(total / mass, output.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["query_starts", "context_lengths", "parts", "most_parts"])
def _merge_parts(
    partial: tl.tensor,
    lse: tl.tensor,
    output: tl.tensor,
    query_starts: tl.tensor,
    context_lengths: tl.tensor,
    parts: tl.tensor,
    most_parts: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PART_UNIT: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    sequence = tl.program_id(0)
    row = tl.load(query_starts + sequence).to(tl.int64)
    if row == tl.load(query_starts + sequence + 1):
        return
    length = tl.load(context_lengths + sequence)
    head = tl.program_id(1).to(tl.int64) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None, None]
    part, column = tl.arange(0, PARTS)[None, :, None], tl.arange(0, COLUMNS)[None, None, :]
    in_heads, in_head = head < HEADS, column < HEAD_DIM
    written = in_heads & (part * _part_length(length, most_parts, PART_UNIT) < length)
    target = row * HEADS + head
    source = target * parts + part
    logs = tl.load(lse + source, written, -1e30)  # finite, so that an empty context merges to zeros
    weights = tl.exp2(logs - tl.max(logs, 1, keep_dims=True))
    weighted = weights * tl.load(partial + source * HEAD_DIM + column, written & in_head, 0.0)
    merged = tl.sum(weighted, 1, keep_dims=True) / tl.sum(weights, 1, keep_dims=True)
    tl.store(output + target * HEAD_DIM + column, narrow(merged, output.dtype.element_ty), in_heads & in_head)
