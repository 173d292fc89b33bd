"""Unified sequence parallel (USP) attention: Ulysses within a group of ranks, ring attention between the groups."""

import math
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from einops import rearrange
from torch import Tensor

from omnirt.device.platform import Platform
from omnirt.parallel.group import Group
from omnirt.parallel.mesh import Mesh
from omnirt.parallel.sharding import pad_to


def usp_attention(
    queries: Tensor,  # [batch, local tokens, heads, head_dim], as are keys and values
    keys: Tensor,
    values: Tensor,
    scale: float,
    lengths: Sequence[int],  # the number of tokens on each rank of `mesh.sequence`
    mesh: Mesh,
    platform: Platform,
) -> Tensor:
    """Attend from this rank's tokens to the whole sequence."""
    ulysses, ring, heads = mesh.ulysses, mesh.ring, queries.shape[2]
    by_ring_rank = [lengths[start : start + ulysses.size] for start in range(0, len(lengths), ulysses.size)]
    ulysses_lengths = by_ring_rank[ring.rank]
    ring_lengths = [sum(group_lengths) for group_lengths in by_ring_rank]
    queries, keys, values = _scatter_heads((queries, keys, values), ulysses_lengths, ulysses)
    if ring.size > 1 and any(ring_lengths):
        kv = _pack_kv(keys, values, max(ring_lengths))
        queries = queries.contiguous()
        del keys, values  # Frees the all-to-all's buffer, which would be a third copy beside the ring's two.
        output = _ring_attention(queries, kv, scale, ring_lengths, ring, platform)
    else:
        output = platform.dense_attention(queries, keys, values, scale) if any(ulysses_lengths) else queries
    return _gather_heads(output, ulysses_lengths, ulysses)[:, :, :heads]


def _scatter_heads(qkv: Sequence[Tensor], lengths: Sequence[int], group: Group) -> Sequence[Tensor]:
    """Exchange all heads of this rank's tokens for this rank's heads of the group's tokens. Heads are padded."""
    if group.size == 1:
        return qkv
    heads = math.ceil(qkv[0].shape[2] / group.size) * group.size
    # With the tokens outermost, the received chunks are already in sequence order and need no copy.
    pattern = "batch tokens (ranks heads) dim -> ranks tokens batch heads dim"
    packed = torch.stack([rearrange(pad_to(x, 2, heads), pattern, ranks=group.size) for x in qkv], 3).flatten(0, 1)
    packed = group.all_to_all(packed, [lengths[group.rank]] * group.size, lengths)
    return rearrange(packed, "tokens batch qkv heads dim -> qkv batch tokens heads dim").unbind()


def _gather_heads(output: Tensor, lengths: Sequence[int], group: Group) -> Tensor:
    """The inverse of `_scatter_heads`, for the attention output."""
    if group.size == 1:
        return output
    packed = group.all_to_all(output.transpose(0, 1), lengths, [lengths[group.rank]] * group.size)
    return rearrange(packed, "(ranks tokens) batch heads dim -> batch tokens (ranks heads) dim", ranks=group.size)


def _pack_kv(keys: Tensor, values: Tensor, tokens: int) -> Tensor:
    """Return [2, batch, tokens, heads, head_dim]. Sized for the longest shard, two buffers serve the whole ring."""
    kv = keys.new_empty(2, len(keys), tokens, *keys.shape[2:])
    kv[0, :, : keys.shape[1]] = keys
    kv[1, :, : keys.shape[1]] = values
    return kv


def _ring_attention(
    queries: Tensor, kv: Tensor, scale: float, lengths: Sequence[int], ring: Group, platform: Platform
) -> Tensor:
    next_kv, merged = torch.empty_like(kv), None
    for step in range(ring.size):
        tokens = lengths[(ring.rank - step) % ring.size]
        with ring.ring_shift(kv, next_kv) if step < ring.size - 1 else nullcontext():
            if tokens and queries.shape[1]:  # Kernels disagree on the log-sum-exp of an empty sequence.
                keys, values = kv[:, :, :tokens]
                merged = _merge(merged, *platform.dense_attention_with_lse(queries, keys, values, scale))
        kv, next_kv = next_kv, kv
    return merged[0].to(queries.dtype) if merged else queries


def _merge(merged: tuple[Tensor, Tensor] | None, output: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    """Fold one more shard's attention into the running output and log-sum-exp, in float32."""
    if merged is None:
        return output.float(), lse
    total, total_lse = merged
    return total.lerp_(output.float(), (lse - total_lse).sigmoid()[..., None]), torch.logaddexp(total_lse, lse)
