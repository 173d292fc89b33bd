import pytest
import torch

from omnirt.kernels import reference
from omnirt.kernels.operands import KvLayer
from omnirt.kernels.triton.cache import write_kv


@pytest.mark.parametrize(("kv_heads", "head_dim", "block_size"), [(1, 24, 16), (3, 80, 5), (8, 128, 16)])
def test_only_the_tokens_slots_are_written(kv_heads, head_dim, block_size, dtype, make_pages):
    pages = make_pages([17, 40, 16], kv_heads, head_dim, dtype, block_size)
    batch = pages.batch([17, 9, 1])
    keys = torch.randn(27, kv_heads, head_dim, dtype=dtype)
    values = torch.randn(27, 3 * kv_heads, head_dim, dtype=dtype)[:, -kv_heads:]
    expected = KvLayer(pages.cache.keys.clone(), pages.cache.values.clone())
    reference.write_kv(keys, values, expected, batch)
    write_kv(keys, values, pages.cache, batch)
    torch.testing.assert_close(
        (pages.cache.keys, pages.cache.values), (expected.keys, expected.values), atol=0, rtol=0, equal_nan=True
    )


def test_cache_of_another_layout_is_refused(make_pages):
    keys = torch.randn(1, 2, 64)
    heads_first = KvLayer(*torch.zeros(2, 2, 2, 16, 64).transpose(2, 3))
    with pytest.raises(ValueError, match="evenly spaced slots"):
        write_kv(keys, keys, heads_first, make_pages([1], 2, 64, keys.dtype).batch([1]))
