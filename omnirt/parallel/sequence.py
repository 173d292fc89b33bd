"""Splitting work unevenly over a group and gathering the result: a sequence's tokens, or independent tiles."""

import torch
from torch import Tensor

from omnirt.parallel.group import Group


def shares(length: int, group: Group) -> list[int]:
    """Return each rank's number of tokens. If they do not divide evenly, the first ranks get one more."""
    return [(length + group.size - 1 - rank) // group.size for rank in range(group.size)]


def share(tensor: Tensor, dim: int, group: Group) -> Tensor:
    """Return this rank's tokens as a view, which may be empty."""
    counts = shares(tensor.shape[dim], group)
    return tensor.narrow(dim, sum(counts[: group.rank]), counts[group.rank])


def whole(tensor: Tensor, dim: int, length: int, group: Group) -> Tensor:
    """All-gather the ranks' shards into the full sequence of `length` tokens."""
    if group.size == 1:
        return tensor
    counts = shares(length, group)
    gathered = group.all_gather(pad_to(tensor, dim, counts[0]))
    return torch.cat([shard.narrow(dim, 0, count) for shard, count in zip(gathered, counts, strict=True)], dim)


def pad_to(tensor: Tensor, dim: int, length: int) -> Tensor:
    """Append zeros along `dim` up to `length`."""
    shape = list(tensor.shape)
    shape[dim] = length - shape[dim]
    return torch.cat([tensor, tensor.new_zeros(shape)], dim) if shape[dim] else tensor
