"""Attention over a sequence whose rows are shared out: Ulysses within a group of ranks, and a ring between groups."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from omnirt.device.platform import Platform
from omnirt.parallel.group import Group
from omnirt.parallel.mesh import Mesh
from omnirt.parallel.sequence import padded


def usp_attention(
    queries: Tensor,  # [batch, own rows, heads, head_dim]
    keys: Tensor,  # the same
    values: Tensor,
    scale: float,
    lengths: Sequence[int],  # the rows of each rank of `mesh.sequence`
    mesh: Mesh,
    platform: Platform,
) -> Tensor:
    """This rank's rows of the attention of every row over all."""
    ulysses, ring, heads = mesh.ulysses, mesh.ring, queries.shape[2]
    runs = [lengths[at : at + ulysses.size] for at in range(0, len(lengths), ulysses.size)]
    near, blocks = runs[ring.rank], [sum(run) for run in runs]
    queries, keys, values = _to_heads((queries, keys, values), near, ulysses)
    if ring.size > 1 and any(blocks):
        block = _block(keys, values, max(blocks))
        queries = queries.contiguous()
        del keys, values  # Else what Ulysses brought would stay, as a third block.
        attended = _ring_attention(queries, block, scale, blocks, ring, platform)
    else:
        attended = platform.dense_attention(queries, keys, values, scale) if any(near) else queries
    return _to_rows(attended, near, ulysses)[:, :, :heads]


def _to_heads(parts: Sequence[Tensor], lengths: Sequence[int], group: Group) -> Sequence[Tensor]:
    """From this rank's rows of all heads to the group's rows of this rank's heads."""
    if group.size == 1:
        return parts
    each = -(-parts[0].shape[2] // group.size)
    by_rank = (padded(part, 2, each * group.size).unflatten(2, (group.size, each)).transpose(0, 2) for part in parts)
    # [ranks x rows, batch, parts, heads, head_dim]: with the rows outermost, what arrives needs no rearranging.
    packed = torch.stack(list(by_rank), 3).flatten(0, 1)
    packed = group.all_to_all(packed, [lengths[group.rank]] * group.size, lengths)
    return packed.transpose(0, 1).unbind(2)


def _to_rows(attended: Tensor, lengths: Sequence[int], group: Group) -> Tensor:
    if group.size == 1:
        return attended
    rows = lengths[group.rank]
    packed = group.all_to_all(attended.transpose(0, 1), lengths, [rows] * group.size)
    return packed.view(group.size, rows, *packed.shape[1:]).transpose(0, 2).flatten(2, 3)


def _block(keys: Tensor, values: Tensor, rows: int) -> Tensor:
    """[2, batch, rows, heads, head_dim]. Every block has room for the longest, so two buffers serve the whole ring."""
    block = keys.new_empty(2, len(keys), rows, *keys.shape[2:])
    block[0, :, : keys.shape[1]] = keys
    block[1, :, : keys.shape[1]] = values
    return block


def _ring_attention(
    queries: Tensor, block: Tensor, scale: float, lengths: Sequence[int], ring: Group, platform: Platform
) -> Tensor:
    coming, merged = torch.empty_like(block), None
    for turn in range(ring.size):
        rows = lengths[(ring.rank - turn) % ring.size]
        with ring.shifting(block, coming) if turn < ring.size - 1 else nullcontext():
            if rows and queries.shape[1]:  # Kernels disagree on the log-sum-exp of nothing.
                keys, values = block[:, :, :rows]
                merged = _merge(merged, *platform.dense_attention_with_lse(queries, keys, values, scale))
        block, coming = coming, block
    return merged[0].to(queries.dtype) if merged else queries


def _merge(so_far: tuple[Tensor, Tensor] | None, part: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    """Attention over one more block, and its log-sum-exp, in float32."""
    if so_far is None:
        return part.float(), lse
    total, total_lse = so_far
    return total.lerp_(part.float(), (lse - total_lse).sigmoid()[..., None]), torch.logaddexp(total_lse, lse)
