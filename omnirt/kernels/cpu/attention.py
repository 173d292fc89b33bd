"""The KV write and attention. A cache has the reference's shape, but the order inside a block is that of cache.h."""

from ctypes import addressof

import torch
from torch import Tensor

from omnirt.kernels import reference
from omnirt.kernels.cpu import abi
from omnirt.kernels.cpu.library import Library
from omnirt.kernels.cpu.tensors import require
from omnirt.kernels.operands import KvLayer, PagedBatch

_FEW_QUERIES = 3  # For each KV head.


def fits_panels(dtype: torch.dtype, head_dim: int) -> bool:
    """Whether the native kernels can hold such a cache."""
    return dtype is torch.bfloat16 and head_dim % abi.PANEL == 0


def cache_struct(cache: KvLayer, blocks: int, kv_heads: int, head_dim: int) -> abi.Cache:
    for part in (cache.keys, cache.values):
        require("the cache", part, torch.bfloat16, blocks, abi.BLOCK, kv_heads, head_dim)
        if head_dim % abi.PANEL or not part.is_contiguous():
            raise ValueError(f"the cache must be contiguous, with a head_dim that is a multiple of {abi.PANEL}")
    return abi.Cache(cache.keys.data_ptr(), cache.values.data_ptr(), blocks, kv_heads, head_dim)


class CheckedBatch:
    """A batch of the right dtypes and shapes, which owns what `struct` points to. C checks the values."""

    def __init__(self, batch: PagedBatch, tokens: int) -> None:
        sequences, table_width = batch.block_tables.shape
        require("query_starts", batch.query_starts, torch.int32, sequences + 1)
        require("context_lengths", batch.context_lengths, torch.int32, sequences)
        require("block_tables", batch.block_tables, torch.int32, sequences, table_width)
        require("slots", batch.slots, torch.int32, tokens)
        parts = (batch.query_starts, batch.context_lengths, batch.block_tables, batch.slots)
        self._parts = [part.contiguous() for part in parts]
        self.struct = abi.Batch(*[part.data_ptr() for part in self._parts], tokens, sequences, table_width)


def write_kv(library: Library, keys: Tensor, values: Tensor, cache: KvLayer, batch: PagedBatch) -> None:
    tokens, kv_heads, head_dim = keys.shape
    target = cache_struct(cache, cache.keys.shape[0], kv_heads, head_dim)
    keys = _with_contiguous_tokens("keys", keys, tokens, kv_heads, head_dim)
    values = _with_contiguous_tokens("values", values, tokens, kv_heads, head_dim)
    checked_batch = CheckedBatch(batch, tokens)
    sources = (keys.data_ptr(), keys.stride(0), values.data_ptr(), values.stride(0))
    library.call("write_kv", addressof(target), addressof(checked_batch.struct), *sources)


def paged_attention(library: Library, queries: Tensor, cache: KvLayer, batch: PagedBatch, scale: float) -> Tensor:
    tokens, heads, head_dim = queries.shape
    blocks, _, kv_heads, _ = cache.keys.shape
    _check_heads(heads, kv_heads, head_dim)
    source = cache_struct(cache, blocks, kv_heads, head_dim)
    queries = _with_contiguous_tokens("queries", queries, tokens, heads, head_dim)
    checked_batch = CheckedBatch(batch, tokens)
    out = queries.new_empty(tokens, heads, head_dim)
    if out.numel():
        operands = (
            addressof(source),
            addressof(checked_batch.struct),
            queries.data_ptr(),
            queries.stride(0),
            out.data_ptr(),
        )
        library.call("paged_attention", *operands, heads, scale)
    return out


def has_few_queries(queries: Tensor, keys: Tensor) -> bool:
    """Whether `dense_attention` here beats torch's, as it does for a decoder's cross-attention."""
    _, tokens, heads, head_dim = queries.shape
    return fits_panels(queries.dtype, head_dim) and tokens * heads <= _FEW_QUERIES * keys.shape[2]


def dense_attention(library: Library, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """Attend each query on its own, reading keys and values in place without packing them."""
    sequences, tokens, heads, head_dim = queries.shape
    _, context, kv_heads, _ = keys.shape
    require("queries", queries, torch.bfloat16, sequences, tokens, heads, head_dim)
    require("keys", keys, torch.bfloat16, sequences, context, kv_heads, head_dim)
    require("values", values, torch.bfloat16, sequences, context, kv_heads, head_dim)
    _check_heads(heads, kv_heads, head_dim)
    if not queries.numel() or not context:
        return torch.zeros_like(queries)
    parts = [part if part.stride(3) == 1 else part.contiguous() for part in (queries, keys, values)]
    structs = [abi.Heads(part.data_ptr(), tuple(part.shape), part.stride()[:3]) for part in parts]
    out = queries.new_empty(*queries.shape)
    library.call("dense_attention", *map(addressof, structs), out.data_ptr(), scale)
    return out


def _check_heads(heads: int, kv_heads: int, head_dim: int) -> None:
    if not kv_heads or heads % kv_heads:
        raise ValueError(f"{heads} query heads cannot share {kv_heads} KV heads evenly")
    if head_dim % abi.PANEL:
        raise ValueError(f"head_dim must be a multiple of {abi.PANEL}, not {head_dim}")


def _with_contiguous_tokens(name: str, x: Tensor, tokens: int, heads: int, head_dim: int) -> Tensor:
    """Make each token's heads contiguous. A slice of a qkv output already is, and is not copied."""
    require(name, x, torch.bfloat16, tokens, heads, head_dim)
    return x if x.stride()[1:] == (head_dim, 1) else x.contiguous()


def dense_attention_with_lse(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Call the flash kernel behind torch's SDPA, which returns the log-sum-exp and holds only a tile of scores."""
    if not queries.numel() or not keys.numel():  # The kernel would divide by zero.
        return reference.dense_attention_with_lse(queries, keys, values, scale)
    if (group := queries.shape[2] // keys.shape[2]) > 1:
        keys, values = (part.repeat_interleave(group, 2) for part in (keys, values))
    parts = ((part if part.stride(3) == 1 else part.contiguous()).transpose(1, 2) for part in (queries, keys, values))
    output, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*parts, scale=scale)
    return output.transpose(1, 2), lse.transpose(1, 2)
