"""Pieces of work that do not depend on each other, such as a VAE's tiles, dealt out over ranks in turn."""

import math
from collections.abc import Callable

import msgspec
import torch
from torch import Tensor

from omnirt.parallel.group import Group
from omnirt.parallel.sequence import padded

_MOST_DIMS = 8


def spread(work: Callable[[int], Tensor], count: int, group: Group, everywhere: bool = True) -> list[Tensor]:
    """`work(i)` for each i below `count`, each computed once. They have one dtype, any shapes, and are on the device.

    Unless they are wanted `everywhere`, only rank 0 gets them, and the others an empty list.
    """
    own = [work(index) for index in range(group.rank, count, group.size)]
    if group.size == 1 or not count:
        return own
    shapes = _shapes(own, count, group)
    sizes = [[math.prod(shape) for shape in shapes[rank :: group.size]] for rank in range(group.size)]
    totals = [sum(each) for each in sizes]
    flat = _flat(own, count, group)
    if everywhere:
        runs = list(group.all_gather(padded(flat, 0, max(totals))))
    else:
        nothing = [0] * group.size
        received = group.all_to_all(flat, [len(flat), *nothing[1:]], nothing if group.rank else totals)
        if group.rank:
            return []
        runs = list(received.split(totals))
    tiles = [run[: sum(each)].split(each) for run, each in zip(runs, sizes, strict=True)]
    return [tiles[index % group.size][index // group.size].view(shape) for index, shape in enumerate(shapes)]


def _shapes(own: list[Tensor], count: int, group: Group) -> list[list[int]]:
    table = torch.zeros(count, 1 + _MOST_DIMS, dtype=torch.int64)
    for row, tile in zip(table[group.rank :: group.size], own, strict=True):
        row[: 1 + tile.ndim] = torch.tensor([tile.ndim, *tile.shape])
    return [shape[:dims] for dims, *shape in group.host_sum(table).tolist()]


def _flat(own: list[Tensor], count: int, group: Group) -> Tensor:
    if count < group.size:  # A rank that has no tile must be told what they are like.
        like = msgspec.msgpack.encode((str(own[0].dtype), own[0].device.type)) if own else b""
        dtype, device = msgspec.msgpack.decode(group.announce(like))
        if not own:
            return torch.empty(0, dtype=getattr(torch, dtype.removeprefix("torch.")), device=device)
    return torch.cat([tile.flatten() for tile in own])
