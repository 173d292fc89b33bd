"""The vendor's ops that take each row alone, from their documentation."""

import torch
from torch import Tensor

from omnirt.testing.emulation.npu.limits import FLOATS, require, require_dtype


def npu_rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    require_dtype(FLOATS, x, gamma)
    require(2 <= x.ndim <= 8, "x has 2 to 8 dimensions")
    require(gamma.shape == x.shape[-gamma.ndim :], "gamma has the shape of x's last dimensions")
    wide = x.double()
    rstd = wide.square().mean(tuple(range(-gamma.ndim, 0)), keepdim=True).add_(epsilon).rsqrt_()
    return (wide * rstd).mul_(gamma).to(x.dtype).contiguous(), rstd.float()


def npu_add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    require_dtype(FLOATS, x1, x2)
    require(x1.shape == x2.shape, "x1 and x2 have one shape")
    total = (x1 + x2).contiguous()
    return *npu_rms_norm(total, gamma, epsilon), total


def npu_swiglu(x: Tensor, dim: int) -> Tensor:
    require_dtype(FLOATS, x)
    require(x.shape[dim] % 2 == 0, "the split dimension is even")
    a, b = x.double().tensor_split(2, dim)
    return (a * a.sigmoid() * b).to(x.dtype).contiguous()


def npu_rotary_mul(x: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str) -> Tensor:
    require_dtype(FLOATS, x, r1, r2)
    require(rotary_mode == "half", "only the mode `half` is emulated")
    require(x.ndim == r1.ndim == 4 and r1.shape == r2.shape, "x, r1 and r2 have 4 dimensions")
    width = x.shape[3]
    require(width % 2 == 0 and width < 896 and r1.shape[3] == width, "D is even, below 896, and whole in r1 and r2")
    require(all(size in (1, whole) for size, whole in zip(r1.shape, x.shape, strict=True)), "r1 broadcasts to x")
    require(all(whole < 1000 for size, whole in zip(r1.shape, x.shape, strict=True) if size == 1), "B and N < 1000")
    require(not (torch.stack([r1, r2]).abs() > 1).any(), "r1 and r2 lie within [-1, 1]")
    wide = x.double()
    turned = torch.cat([-wide[..., width // 2 :], wide[..., : width // 2]], dim=3)
    return (wide * r1 + turned * r2).to(x.dtype).contiguous()
