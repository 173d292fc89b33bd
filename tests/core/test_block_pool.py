import pytest

from omnirt.core.block_pool import BlockPool


@pytest.mark.parametrize(("share", "kept", "touched"), [(1.0, 8, 8), (0.5, 4, 5)])
def test_cache_keeps_the_latest_prefixes_within_its_share(share, kept, touched):
    pool, keys, written = BlockPool(8, 2, share), [bytes([n]) for n in range(20)], set()
    for key in keys:
        (block,) = pool.allocate(1)
        written.add(block)
        pool.cache_block(block, key)
        pool.free([block])
    assert [key for key in keys if pool.find_cached_prefix([key])] == keys[-kept:]
    assert (len(written), pool.num_used) == (touched, 0)


def test_block_freed_twice_is_an_error():
    pool = BlockPool(2, 2, 1.0)
    pool.free(blocks := pool.allocate(1))
    with pytest.raises(RuntimeError, match="freed twice"):
        pool.free(blocks)
