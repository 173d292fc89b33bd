import pytest
import torch

from omnirt.kernels import reference
from omnirt.kernels.triton.norm import add_rms_norm, rms_norm

SHAPES = [(1, 96), (33, 97), (3, 5000), (2, 3, 5, 24), (80,), (0, 96)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_rms_norm_matches_the_reference(shape, dtype, assert_close):
    x, weight = torch.randn(shape, dtype=dtype), torch.randn(shape[-1], dtype=dtype)
    assert_close(rms_norm(x, weight, 0.1), reference.rms_norm(x, weight, 0.1))


def test_heads_of_a_fused_projection_are_normed_each_alone(dtype, assert_close):
    heads, weight = torch.randn(13, 7, 80, dtype=dtype)[:, 2:5], torch.randn(80, dtype=dtype)
    assert_close(rms_norm(heads, weight, 1e-6), reference.rms_norm(heads, weight, 1e-6))


def test_transposed_rows_are_normed(assert_close):
    x, weight = torch.randn(24, 5).T, torch.randn(24)
    assert_close(rms_norm(x, weight, 1e-6), reference.rms_norm(x, weight, 1e-6))


def test_squares_beyond_float16_do_not_overflow(assert_close):
    x, weight = torch.randn(2, 96, dtype=torch.float16) * 1000, torch.ones(96, dtype=torch.float16)
    assert_close(rms_norm(x, weight, 1e-6), reference.rms_norm(x, weight, 1e-6))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_add_rms_norm_rounds_its_sum_as_torch_does_and_keeps_its_inputs(shape, dtype, assert_close):
    both, weight = torch.randn(*shape[:-1], 2 * shape[-1], dtype=dtype), torch.randn(shape[-1], dtype=dtype)
    before = both.clone()
    normed, total = add_rms_norm(*both.chunk(2, -1), weight, 1e-6)
    expected_normed, expected_total = reference.add_rms_norm(*before.chunk(2, -1), weight, 1e-6)
    assert_close(normed, expected_normed)
    assert torch.equal(total, expected_total)
    assert torch.equal(both, before)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_padding_rows_leave_the_others_alone(dtype):
    x, weight = torch.randn(4, 96, dtype=dtype), torch.randn(96, dtype=dtype)
    clean = rms_norm(x, weight, 1e-6)
    x[1], x[3] = torch.nan, torch.inf
    normed = rms_norm(x, weight, 1e-6)
    assert torch.equal(normed[::2], clean[::2])
    assert normed[1].isnan().all()
