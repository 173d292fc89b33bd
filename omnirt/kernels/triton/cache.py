"""Writes a step's keys and values into the paged cache."""

import triton
import triton.language as tl
from torch import Tensor

from omnirt.kernels.operands import KvLayer, PagedBatch
from omnirt.kernels.triton.primitives import NUM_WARPS, cdiv, last_dim_contiguous, next_power_of_2, rows_per_tile


def write_kv(keys: Tensor, values: Tensor, cache: KvLayer, batch: PagedBatch) -> None:
    tokens, heads, head_dim = keys.shape
    keys, values = last_dim_contiguous(keys), last_dim_contiguous(values)
    tile_heads = rows_per_tile(head_dim)
    _write_kv[(cdiv(tokens * heads, tile_heads),)](
        keys,
        values,
        cache.keys,
        cache.values,
        batch.slots,
        keys.stride()[:2],
        values.stride()[:2],
        slot_strides(cache),
        tokens,
        HEADS=heads,
        HEAD_DIM=head_dim,
        TILE_HEADS=tile_heads,
        COLUMNS=next_power_of_2(head_dim),
        num_warps=NUM_WARPS,
    )


def slot_strides(cache: KvLayer) -> tuple[int, int]:
    """From one slot to the next, and from one head to the next."""
    block, slot, head, column = strides = cache.keys.stride()
    if cache.values.stride() != strides or block != slot * cache.keys.shape[1] or column != 1:
        raise ValueError(
            f"keys with strides {strides} and values with {cache.values.stride()} are not one layout of evenly spaced "
            "slots; allocate each as a contiguous [blocks, block_size, kv_heads, head_dim]"
        )
    return slot, head


@triton.jit(do_not_specialize=["slots", "tokens"])
def _write_kv(
    keys: tl.tensor,
    values: tl.tensor,
    cached_keys: tl.tensor,
    cached_values: tl.tensor,
    slots: tl.tensor,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    cache_strides: tl.tuple,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    token, head = at // HEADS, at % HEADS
    column = tl.arange(0, COLUMNS)[None, :]
    in_tokens = token < tokens
    inside = in_tokens & (column < HEAD_DIM)
    target = tl.load(slots + token, in_tokens).to(tl.int64) * cache_strides[0] + head * cache_strides[1] + column
    key = tl.load(keys + token * key_strides[0] + head * key_strides[1] + column, inside)
    value = tl.load(values + token * value_strides[0] + head * value_strides[1] + column, inside)
    tl.store(cached_keys + target, key, inside)
    tl.store(cached_values + target, value, inside)
