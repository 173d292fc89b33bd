from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from omnirt.kernels import reference
from omnirt.kernels.cpu.attention import dense_attention, paged_attention, write_kv
from omnirt.kernels.operands import KvLayer

SCALE = 0.2


def random_qkv(tokens, heads, kv_heads, head_dim):
    """Strided views of one tensor, as a qkv projection leaves them."""
    return torch.randn(tokens, heads + 2 * kv_heads, head_dim).bfloat16().split([heads, kv_heads, kv_heads], dim=1)


def native_step(library, qkv, cache, batch):
    write_kv(library, *qkv[1:], cache, batch)
    return paged_attention(library, qkv[0], cache, batch, SCALE)


def assert_step_matches(library, qkv, cache, wide_cache, batch):
    queries, keys, values = (part.float() for part in qkv)
    reference.write_kv(keys, values, wide_cache, batch)
    expected = reference.paged_attention(queries, wide_cache, batch, SCALE)
    assert_close(native_step(library, qkv, cache, batch).float(), expected, atol=0.01, rtol=0.01)


@pytest.mark.parametrize("shape", [(1, 1, 16), (9, 3, 64), (4, 4, 48), (14, 2, 80), (13, 1, 128)])
def test_chunked_prefills_and_decodes_match_the_reference_in_a_poisoned_cache(library, make_pages, shape):
    pages = make_pages([100, 34, 3, 65])
    caches = pages.poisoned_cache(*shape[1:]), pages.poisoned_cache(*shape[1:], torch.float32)
    for spans in [
        {0: (0, 45), 1: (0, 31), 2: (0, 1)},
        {1: (31, 32), 0: (45, 99), 3: (0, 64), 2: (1, 2)},
        {0: (99, 100), 1: (32, 33), 2: (2, 3), 3: (64, 65)},
    ]:
        batch = pages.batch(spans)
        assert_step_matches(library, random_qkv(len(batch.slots), *shape), *caches, batch)


def test_a_long_context_with_sharp_scores_matches_the_reference(library, make_pages):
    pages = make_pages([4103])
    cache, wide_cache = pages.poisoned_cache(1, 32), pages.poisoned_cache(1, 32, torch.float32)
    _, keys, values = random_qkv(4090, 2, 1, 32)
    write_kv(library, keys, values, cache, pages.batch({0: (0, 4090)}))
    reference.write_kv(keys.float(), values.float(), wide_cache, pages.batch({0: (0, 4090)}))
    queries, keys, values = random_qkv(13, 2, 1, 32)
    queries[::2] *= 64
    assert_step_matches(library, (queries, keys, values), cache, wide_cache, pages.batch({0: (4090, 4103)}))


def test_a_token_is_the_same_alone_in_a_batch_and_in_any_chunking(library, make_pages):
    pages = make_pages([70, 40])
    qkv = random_qkv(110, 6, 2, 32)
    together = native_step(library, qkv, pages.poisoned_cache(2, 32), pages.batch({0: (0, 70), 1: (0, 40)}))
    cache = pages.poisoned_cache(2, 32)
    for start, end in [(0, 1), (1, 30), (30, 69), (69, 70)]:
        alone = native_step(library, [part[start:end] for part in qkv], cache, pages.batch({0: (start, end)}))
        assert torch.equal(alone, together[start:end])


def test_a_shared_prefix_block_is_read_and_left_unchanged(library, make_pages):
    pages = make_pages([40, 37])
    shared = pages.tables[1][0] = pages.tables[0][0]
    cache, wide_cache = pages.poisoned_cache(2, 16), pages.poisoned_cache(2, 16, torch.float32)
    assert_step_matches(library, random_qkv(32, 2, 2, 16), cache, wide_cache, pages.batch({0: (0, 32)}))
    keys, values = cache.keys[shared].clone(), cache.values[shared].clone()
    assert_step_matches(library, random_qkv(13, 2, 2, 16), cache, wide_cache, pages.batch({0: (32, 40), 1: (32, 37)}))
    assert torch.equal(cache.keys[shared], keys) and torch.equal(cache.values[shared], values)


def test_heads_that_are_not_side_by_side_are_gathered(library, make_pages):
    pages = make_pages([5])
    qkv = [torch.randn(2, 5, 16).bfloat16().transpose(0, 1) for _ in range(3)]
    caches = pages.poisoned_cache(2, 16), pages.poisoned_cache(2, 16, torch.float32)
    assert_step_matches(library, qkv, *caches, pages.batch({0: (0, 5)}))


@pytest.mark.parametrize(
    ("sequences", "tokens", "context", "heads", "kv_heads", "head_dim"),
    [
        (1, 1, 1, 1, 1, 16),
        (1, 1, 501, 8, 8, 64),
        (3, 2, 37, 4, 2, 48),
        (1, 5, 64, 3, 3, 16),
        (2, 3, 75, 6, 2, 80),
        (2, 0, 3, 2, 2, 32),
    ],
)
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (0, 1, 3, 2)], ids=str)
def test_dense_attention_matches_the_reference(library, sequences, tokens, context, heads, kv_heads, head_dim, order):
    shapes = [(sequences, tokens, heads, head_dim), *[(sequences, context, kv_heads, head_dim)] * 2]
    parts = [torch.randn(shape).bfloat16().permute(order).contiguous().permute(order) for shape in shapes]
    expected = reference.dense_attention(*(part.float() for part in parts), SCALE)
    assert_close(dense_attention(library, *parts, SCALE).float(), expected, atol=0.01, rtol=0.01)


def test_huge_scores_pick_one_value(library):
    queries, keys, values = ((size * torch.randn(1, 9, 4, 48)).bfloat16() for size in (1e6, 1e6, 1))
    expected = reference.dense_attention(queries.float(), keys.float(), values.float(), SCALE)
    assert_close(dense_attention(library, queries, keys, values, SCALE).float(), expected)


def test_dense_attention_refuses_operands_that_disagree(library):
    queries, keys = torch.ones(1, 1, 2, 16).bfloat16(), torch.ones(1, 9, 2, 16).bfloat16()
    with pytest.raises(ValueError, match="values must be"):
        dense_attention(library, queries, keys, keys[:, :8], SCALE)
    with pytest.raises(ValueError, match="multiple of 16"):
        dense_attention(library, queries[..., :8], keys[..., :8], keys[..., :8], SCALE)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("slots", [32, 33, 96], "slot lies outside"),
        ("slots", [-1, 33, 64], "slot lies outside"),
        ("slots", [32, 33], "slots must be"),
        ("block_tables", [[1], [3]], "block outside"),
        ("block_tables", [[-1], [2]], "block outside"),
        ("context_lengths", [2, 33], "context length"),
        ("context_lengths", [1, 1], "context length"),
        ("query_starts", [0, 2, 4], "must rise"),
        ("query_starts", [0, -1, 3], "must rise"),
        ("query_starts", [1, 2, 3], "must rise"),
    ],
)
def test_a_batch_that_points_outside_is_refused(library, make_pages, field, value, message):
    pages = make_pages([2, 1])
    batch = replace(pages.batch({0: (0, 2), 1: (0, 1)}), **{field: torch.tensor(value, dtype=torch.int32)})
    with pytest.raises((ValueError, IndexError), match=message):
        native_step(library, random_qkv(3, 1, 1, 16), pages.poisoned_cache(1, 16), batch)


def test_operands_that_do_not_fit_the_cache_are_refused(library, make_pages):
    pages = make_pages([2])
    cache, batch = pages.poisoned_cache(2, 16), pages.batch({0: (0, 2)})
    with pytest.raises(ValueError, match="cache must be"):
        native_step(library, random_qkv(2, 2, 2, 32), cache, batch)
    with pytest.raises(ValueError, match="cache must be"):
        native_step(library, random_qkv(2, 2, 2, 16), KvLayer(cache.keys, cache.values[:1]), batch)
    with pytest.raises(ValueError, match="cannot share"):
        native_step(library, random_qkv(2, 3, 2, 16), cache, batch)
    with pytest.raises(ValueError, match="slots must be"):
        native_step(library, random_qkv(2, 2, 2, 16), cache, replace(batch, slots=batch.slots.long()))
