"""The rows of a sequence, shared out over ranks in order."""

import torch
from torch import Tensor

from omnirt.parallel.group import Group


def shares(length: int, group: Group) -> list[int]:
    """Each rank's number of rows. Where they do not divide, the first ranks have one more."""
    return [(length + group.size - 1 - rank) // group.size for rank in range(group.size)]


def share(tensor: Tensor, dim: int, group: Group) -> Tensor:
    """This rank's rows, as a view. There may be none."""
    counts = shares(tensor.shape[dim], group)
    return tensor.narrow(dim, sum(counts[: group.rank]), counts[group.rank])


def whole(tensor: Tensor, dim: int, length: int, group: Group) -> Tensor:
    """All `length` rows on every rank, from each one's `share`."""
    if group.size == 1:
        return tensor
    counts = shares(length, group)
    gathered = group.all_gather(padded(tensor, dim, counts[0]))
    return torch.cat([part.narrow(dim, 0, count) for part, count in zip(gathered, counts, strict=True)], dim)


def padded(tensor: Tensor, dim: int, length: int) -> Tensor:
    """With zeros at the end of `dim`, up to `length`."""
    shape = list(tensor.shape)
    shape[dim] = length - shape[dim]
    return torch.cat([tensor, tensor.new_zeros(shape)], dim) if shape[dim] else tensor
