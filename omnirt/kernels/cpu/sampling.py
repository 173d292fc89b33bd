"""Top-k and top-p without sorting the vocabulary. It branches on the weights, which costs nothing on the host."""

import torch
from torch import Tensor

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
