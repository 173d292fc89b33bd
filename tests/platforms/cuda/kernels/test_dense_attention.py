import pytest
import torch

from omnirt.kernels import reference
from omnirt.kernels.triton.attention import dense_attention, dense_attention_with_lse


@pytest.mark.parametrize(
    ("tokens", "context", "kv_heads", "group", "head_dim"),
    [
        (1, 1, 2, 1, 64),
        (65, 64, 1, 1, 24),
        (22, 65, 2, 3, 80),
        (2, 129, 1, 8, 128),
        (17, 33, 1, 1, 256),
        (5, 0, 2, 3, 24),
    ],
)
def test_output_and_lse_match_the_reference(tokens, context, kv_heads, group, head_dim, dtype, assert_close):
    queries = torch.randn(2, tokens, kv_heads * group, head_dim, dtype=dtype)
    surrounded = torch.full((2, 2, context + 1, kv_heads, head_dim + 8), torch.nan, dtype=dtype)
    keys, values = surrounded[:, :, :context, :, :head_dim].normal_()
    output, lse = dense_attention_with_lse(queries, keys, values, head_dim**-0.5)
    expected_output, expected_lse = reference.dense_attention_with_lse(queries, keys, values, head_dim**-0.5)
    assert_close(output, expected_output)
    assert_close(lse, expected_lse)


def test_views_of_a_fused_projection_attend(dtype, assert_close):
    qkv = torch.randn(2, 35, 3, 2, 64, dtype=dtype).unbind(2)
    assert_close(dense_attention(*qkv, 0.125), reference.dense_attention(*qkv, 0.125))


def test_context_stored_head_by_head_attends(dtype, assert_close):
    queries = torch.randn(1, 9, 3, 64, dtype=dtype)[:, 4:6]
    keys = torch.randn(1, 3, 70, 64, dtype=dtype).transpose(1, 2)
    values = torch.randn(1, 64, 3, 70, dtype=dtype).transpose(1, 3)
    assert_close(dense_attention(queries, keys, values, 0.125), reference.dense_attention(queries, keys, values, 0.125))


def test_scores_beyond_the_range_of_exp_stay_finite(assert_close):
    queries, keys, values = torch.randint(-9, 10, (3, 1, 70, 1, 16)).float()
    assert_close(
        dense_attention_with_lse(queries, keys, values, 1.0)[1],
        reference.dense_attention_with_lse(queries, keys, values, 1.0)[1],
    )
