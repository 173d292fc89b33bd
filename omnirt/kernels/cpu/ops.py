"""Small CPU ops that run outside the fused decoder layers."""

import torch
from torch import Tensor

from omnirt.kernels.cpu.library import Library
from omnirt.kernels.cpu.tensors import checked


def rms_norm(library: Library, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """`x` is bfloat16 or float32, and so is the result; the weight is bfloat16."""
    wide, width = x.dtype is torch.float32, x.shape[-1]
    x = checked("x", x, torch.float32 if wide else torch.bfloat16, *x.shape)
    weight = checked("weight", weight, torch.bfloat16, width)
    out = torch.empty_like(x)
    if count := x.numel():
        library.call("rms_norm", x.data_ptr(), weight.data_ptr(), out.data_ptr(), count // width, width, wide, eps)
    return out


_SHORTLIST = 128  # Nearly every nucleus lies within this many tokens.


def least_kept(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Apply top-k and top-p without sorting the vocabulary. It branches on the data, which is free on the host."""
    rows = zip(weights, top_k.flatten().tolist(), top_p.flatten().tolist(), strict=True)
    return torch.stack([_least_kept_in_row(*row) for row in rows])[:, None]


def _least_kept_in_row(weights: Tensor, top_k: int, top_p: float) -> Tensor:
    limited = top_k < len(weights)
    if not limited and top_p >= 1:
        return weights.min()
    top = weights.topk(top_k if limited else min(_SHORTLIST, top_k)).values
    if top_p >= 1:
        return top[-1]
    mass = top_p * (top if limited else weights).sum()
    if top.sum() < mass:
        top = weights.sort(descending=True).values
    return top[min(int((top.cumsum(0) < mass).sum()), len(top) - 1)]
