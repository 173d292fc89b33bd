from functools import partial

import pytest
import torch

from omnirt.parallel.mesh import ParallelConfig
from omnirt.parallel.sharding import map_tiles
from tests.support.ranks import on_processes

COUNTS = (0, 1, 2, 3, 8)


def tile(index):
    """Every tile has a different shape and is not contiguous. The second is empty."""
    shape = [2] * (index % 3) + [abs(index - 1), 3]
    return (index + torch.arange(torch.Size(shape).numel())).view(shape).bfloat16().mT


def compute_tiles(everywhere, mesh):
    def work(index):
        computed[-1].append(index)
        return tile(index)

    computed = []
    for count in COUNTS:
        computed.append([])
        expected = [tile(index) for index in range(count) if everywhere or not mesh.vae.rank]
        for actual, exact in zip(map_tiles(work, count, mesh.vae, everywhere), expected, strict=True):
            assert actual.dtype is exact.dtype and actual.equal(exact)
    return computed


@pytest.mark.parametrize("everywhere", [True, False])
def test_each_tile_is_computed_once_and_arrives_in_order_even_with_fewer_tiles_than_ranks(everywhere):
    by_rank = on_processes(ParallelConfig(ulysses=3, vae=3), partial(compute_tiles, everywhere))
    for count, shares in zip(COUNTS, zip(*by_rank, strict=True), strict=True):
        assert sorted(index for share in shares for index in share) == list(range(count))
        assert max(map(len, shares)) - min(map(len, shares)) <= 1
