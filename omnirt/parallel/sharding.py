"""Splitting work unevenly over a group and gathering the result: a sequence's tokens, or independent tiles."""

import math
from collections.abc import Callable

import msgspec
import torch
from torch import Tensor

from omnirt.parallel.group import Group


def shard_lengths(length: int, group: Group) -> list[int]:
    """Return each rank's number of tokens. If they do not divide evenly, the first ranks get one more."""
    return [(length + group.size - 1 - rank) // group.size for rank in range(group.size)]


def shard_sequence(tensor: Tensor, dim: int, group: Group) -> Tensor:
    """Return this rank's tokens as a view, which may be empty."""
    counts = shard_lengths(tensor.shape[dim], group)
    return tensor.narrow(dim, sum(counts[: group.rank]), counts[group.rank])


def gather_sequence(tensor: Tensor, dim: int, length: int, group: Group) -> Tensor:
    """All-gather the ranks' shards into the full sequence of `length` tokens."""
    if group.size == 1:
        return tensor
    counts = shard_lengths(length, group)
    gathered = group.all_gather(pad_to(tensor, dim, counts[0]))
    return torch.cat([shard.narrow(dim, 0, count) for shard, count in zip(gathered, counts, strict=True)], dim)


def pad_to(tensor: Tensor, dim: int, length: int) -> Tensor:
    """Append zeros along `dim` up to `length`."""
    shape = list(tensor.shape)
    shape[dim] = length - shape[dim]
    return torch.cat([tensor, tensor.new_zeros(shape)], dim) if shape[dim] else tensor


_MAX_DIMS = 8


def map_tiles(compute: Callable[[int], Tensor], count: int, group: Group, everywhere: bool = True) -> list[Tensor]:
    """Return `compute(i)` for each i below `count`, computing each on one rank, round-robin.

    The tiles are device tensors of one dtype and any shapes. Without `everywhere`, only rank 0 receives them and the
    other ranks get an empty list.
    """
    local = [compute(index) for index in range(group.rank, count, group.size)]
    if group.size == 1 or not count:
        return local
    shapes = _gather_shapes(local, count, group)
    sizes = [[math.prod(shape) for shape in shapes[rank :: group.size]] for rank in range(group.size)]
    totals = [sum(rank_sizes) for rank_sizes in sizes]
    flat = _flatten_tiles(local, count, group)
    if everywhere:
        buffers = list(group.all_gather(pad_to(flat, 0, max(totals))))
    else:
        zeros = [0] * group.size
        received = group.all_to_all(flat, [len(flat), *zeros[1:]], zeros if group.rank else totals)
        if group.rank:
            return []
        buffers = list(received.split(totals))
    tiles = [buffers[rank][: totals[rank]].split(sizes[rank]) for rank in range(group.size)]
    return [tiles[index % group.size][index // group.size].view(shape) for index, shape in enumerate(shapes)]


def _gather_shapes(local: list[Tensor], count: int, group: Group) -> list[list[int]]:
    table = torch.zeros(count, 1 + _MAX_DIMS, dtype=torch.int64)
    for row, tile in zip(table[group.rank :: group.size], local, strict=True):
        row[: 1 + tile.ndim] = torch.tensor([tile.ndim, *tile.shape])
    return [shape[:dims] for dims, *shape in group.host_all_reduce(table).tolist()]


def _flatten_tiles(local: list[Tensor], count: int, group: Group) -> Tensor:
    if count < group.size:  # A rank without a tile learns the dtype and device from rank 0.
        header = msgspec.msgpack.encode((str(local[0].dtype), local[0].device.type)) if local else b""
        dtype, device = msgspec.msgpack.decode(group.broadcast_bytes(header))
        if not local:
            return torch.empty(0, dtype=getattr(torch, dtype.removeprefix("torch.")), device=device)
    return torch.cat([tile.flatten() for tile in local])
