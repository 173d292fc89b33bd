import pytest
import torch
from torch.testing import assert_close

from omnirt.kernels import reference
from omnirt.kernels.cpu.ops import rms_norm


@pytest.mark.parametrize("shape", [(1,), (0, 8), (3, 7), (2, 5, 64), (700, 201)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_rms_norm_matches_the_reference(library, shape, dtype):
    x = (torch.randn(*shape, 2) * 0.01).to(dtype)[..., 0]
    weight = torch.randn(shape[-1]).bfloat16()
    assert_close(rms_norm(library, x, weight, 1e-4), reference.rms_norm(x, weight, 1e-4))


def test_a_weight_of_another_width_is_refused(library):
    with pytest.raises(ValueError, match="weight must be"):
        rms_norm(library, torch.ones(2, 8), torch.ones(7).bfloat16(), 1e-5)
