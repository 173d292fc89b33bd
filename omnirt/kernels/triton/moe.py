"""A mixture of experts in a fixed number of launches, whichever experts the rows choose.

A pair is a row with one of its experts, numbered `row * top_k + rank`. Each expert's pairs are listed, and both
projections take tiles from those lists. Every pair has an output row of its own, so no sum depends on timing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnirt.kernels.operands import Experts
from omnirt.kernels.reference import linear
from omnirt.kernels.triton import tiles
from omnirt.kernels.triton.primitives import device_function, dot, gated, narrow

_ROUTED = 1024  # logits of a tile
_LISTED_ROWS, _LISTED_EXPERTS = 256, 8
_FEW_PAIRS = 16  # the least that tensor cores multiply
_BAND = tl.constexpr(8)  # tiles of pairs that pass over the weights together, and so find them in the L2 cache


def moe(x: Tensor, experts: Experts) -> Tensor:
    rows, hidden = x.shape
    count, _, inner = experts.down.shape
    pairs = rows * experts.top_k
    ranks, shares = _choose(linear(x, experts.router), experts)
    lists, loads = ranks.new_empty(count, rows), ranks.new_empty(count)
    _list_pairs[(tiles.count(count, _LISTED_EXPERTS),)](
        ranks, lists, loads, rows, EXPERTS=count, TOP_K=experts.top_k, ROWS=_LISTED_ROWS, COLUMNS=_LISTED_EXPERTS
    )

    source = tiles.dense_rows(x.to(experts.gate_up.dtype))
    activated, outputs = source.new_empty(pairs, inner), x.new_empty(pairs, hidden)
    few = pairs <= _FEW_PAIRS * count
    tile_pairs = _FEW_PAIRS if few else 128 // source.element_size()
    # The most tiles come about when as many experts as possible begin one.
    busy = min(count, pairs)
    pair_tiles = busy + (pairs - busy) // tile_pairs
    for inputs, weights, scales, target in (
        (source, experts.gate_up, None, activated),
        (activated, experts.down, shares, outputs),
    ):
        columns = 64 if scales is None else 128  # Gate and up make two products.
        _project[(pair_tiles * tiles.count(target.shape[1], columns),)](
            inputs,
            weights,
            scales,
            target,
            lists,
            loads,
            inputs.stride(0),
            weights.stride(),
            rows,
            pair_tiles,
            EXPERTS=count,
            PADDED_EXPERTS=tiles.padded(count),
            TOP_K=experts.top_k,
            INPUTS=inputs.shape[1],
            OUTPUTS=target.shape[1],
            PAIRS=tile_pairs,
            COLUMNS=columns,
            DEPTH=128 // source.element_size(),
            num_warps=4,
            num_stages=4 if few else 3,
        )
    return outputs.view(rows, experts.top_k, hidden).sum(1)


def _choose(logits: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """Each expert's rank in each row, or -1 where it is not chosen, and its share. Both are [rows, experts]."""
    rows, count = logits.shape
    ranks, shares = (logits.new_empty(rows, count, dtype=dtype) for dtype in (torch.int32, torch.float32))
    tile_rows = max(1, _ROUTED // tiles.padded(count))
    _route[(tiles.count(rows, tile_rows),)](
        logits.contiguous(),
        ranks,
        shares,
        rows,
        EXPERTS=count,
        TOP_K=experts.top_k,
        NORMALIZE=experts.normalize,
        ROWS=tile_rows,
        COLUMNS=tiles.padded(count),
    )
    return ranks, shares


@triton.jit(do_not_specialize=["rows"])
def _route(
    logits: tl.tensor,
    ranks: tl.tensor,
    shares: tl.tensor,
    rows: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, COLUMNS)[None, :]
    exists = expert < EXPERTS
    at, inside = row * EXPERTS + expert, (row < rows) & exists
    logit = tl.where(exists, tl.load(logits + at, inside, 0.0).to(tl.float32), float("-inf"))
    weight = tl.exp(logit - tl.max(logit, 1, keep_dims=True))
    # A padding row's weights may be NaN. It must still choose `TOP_K` different experts that exist.
    merit = tl.where(exists, tl.where(weight > 0.0, weight, 0.0), -1.0)
    rank = tl.full((ROWS, COLUMNS), -1, tl.int32)
    for place in range(TOP_K):
        best = expert == tl.argmax(merit, 1, keep_dims=True)
        rank, merit = tl.where(best, place, rank), tl.where(best, -1.0, merit)
    if NORMALIZE:
        weight = tl.where(rank >= 0, weight, 0.0)
    tl.store(ranks + at, rank, inside)
    tl.store(shares + at, weight / tl.sum(weight, 1, keep_dims=True), inside)


@triton.jit(do_not_specialize=["rows"])
def _list_pairs(
    ranks: tl.tensor,
    lists: tl.tensor,  # [experts, rows]: each expert's pairs, in the order of their rows
    loads: tl.tensor,  # [experts]: the length of each list
    rows: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    expert = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    exists = expert < EXPERTS
    listed = tl.full((1, COLUMNS), 0, tl.int32)
    for first in range(0, rows, ROWS):
        row = tl.arange(0, ROWS).to(tl.int64)[:, None] + first
        rank = tl.load(ranks + row * EXPERTS + expert, (row < rows) & exists, -1)
        chosen = rank >= 0
        ones = chosen.to(tl.int32)
        tl.store(lists + expert * rows + listed + tl.cumsum(ones, 0) - 1, (row * TOP_K + rank).to(tl.int32), chosen)
        listed += tl.sum(ones, 0, keep_dims=True)
    tl.store(loads + expert, listed, exists)


@device_function
def _place(pair_tiles: tl.tensor, COLUMN_TILES: tl.constexpr) -> tl.tuple:
    """This program's tile of pairs and its tile of columns."""
    band_start = tl.program_id(0) // (_BAND * COLUMN_TILES) * _BAND
    within = tl.program_id(0) % (_BAND * COLUMN_TILES)
    height = tl.minimum(pair_tiles - band_start, _BAND)
    return band_start + within % height, within // height


@triton.jit(do_not_specialize=["rows", "pair_tiles"])
def _project(
    inputs: tl.tensor,  # [rows, hidden] for gate and up, [pairs, inner] for down
    weights: tl.tensor,
    shares: tl.tensor,  # None for gate and up
    outputs: tl.tensor,  # [pairs, OUTPUTS]
    lists: tl.tensor,
    loads: tl.tensor,
    input_stride: tl.tensor,
    weight_strides: tl.tuple,
    rows: tl.tensor,
    pair_tiles: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    pair_tile, column_tile = _place(pair_tiles, (OUTPUTS + COLUMNS - 1) // COLUMNS)
    every = tl.arange(0, PADDED_EXPERTS)
    tile_counts = (tl.load(loads + every, every < EXPERTS, 0) + (PAIRS - 1)) // PAIRS
    earlier = tl.cumsum(tile_counts, 0) <= pair_tile
    expert = tl.sum(earlier.to(tl.int32), 0).to(tl.int64)
    if expert >= EXPERTS:
        return
    entry = (pair_tile - tl.sum(tl.where(earlier, tile_counts, 0), 0)).to(tl.int64) * PAIRS + tl.arange(0, PAIRS)
    listed = entry < tl.load(loads + expert)
    pair, in_list = tl.load(lists + expert * rows + entry, listed, 0).to(tl.int64)[:, None], listed[:, None]
    row = pair // TOP_K
    column = column_tile.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    in_outputs = column < OUTPUTS
    inputs += (row if shares is None else pair) * input_stride
    weights += expert * weight_strides[0]
    first_half = weights + column * weight_strides[1]
    second_half = weights + (column + OUTPUTS) * weight_strides[1]

    total = tl.full((PAIRS, COLUMNS), 0.0, tl.float32)
    up = total
    for first in range(0, INPUTS, DEPTH):
        depth = tl.arange(0, DEPTH).to(tl.int64) + first
        in_depth = depth < INPUTS
        left = tl.load(inputs + depth[None, :], in_list & in_depth[None, :], 0.0)
        at, loaded = depth[:, None] * weight_strides[2], in_depth[:, None] & in_outputs
        total = dot(left, tl.load(first_half + at, loaded, 0.0), total)
        if shares is None:
            up = dot(left, tl.load(second_half + at, loaded, 0.0), up)

    result = gated(total, up) if shares is None else total * tl.load(shares + row * EXPERTS + expert, in_list, 0.0)
    tl.store(outputs + pair * OUTPUTS + column, narrow(result, outputs.dtype.element_ty), in_list & in_outputs)
