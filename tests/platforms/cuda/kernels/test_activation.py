import pytest
import torch

from omnirt.kernels import reference
from omnirt.kernels.triton.activation import swiglu


@pytest.mark.parametrize("shape", [(1, 2), (45, 194), (2, 8192), (2, 3, 48), (0, 64)], ids=str)
def test_swiglu_matches_the_reference(shape, dtype, assert_close):
    gate_up = (3 * torch.randn(*shape[:-1], shape[-1] + 3, dtype=dtype))[..., 3:]
    assert_close(swiglu(gate_up), reference.swiglu(gate_up))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_extreme_gates_stay_finite(dtype, assert_close):
    gate_up = torch.tensor([[-1000.0, 1000.0, 2.0, 2.0]], dtype=dtype)
    assert_close(swiglu(gate_up), reference.swiglu(gate_up))
