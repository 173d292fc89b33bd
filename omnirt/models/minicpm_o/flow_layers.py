"""What the flow's encoder and its transformer are both made of. Time is the second axis throughout."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.loader.weights import Weights

_KEY_MULTIPLE = 16  # Attention kernels copy a mask whose rows are not aligned.


class Norm:
    def __init__(self, weights: Weights, name: str, eps: float = 1e-5) -> None:
        self._weight, self._bias, self._eps = weights[f"{name}.weight"], weights[f"{name}.bias"], eps

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self._weight.shape, self._weight, self._bias, self._eps)


class Convolution:
    """Without padding. It is a linear layer over windows, which no library has to plan for each length."""

    def __init__(self, weights: Weights, name: str) -> None:
        weight = weights[f"{name}.weight"]
        self._kernel = weight.shape[2]
        self._linear = weights.platform.linear(weight.transpose(1, 2).flatten(1), weights[f"{name}.bias"])

    def __call__(self, x: Tensor) -> Tensor:
        steps = x.shape[1] - self._kernel + 1
        return self._linear(torch.cat([x.narrow(1, start, steps) for start in range(self._kernel)], -1))


def aligned(keys: int) -> int:
    return keys + -keys % _KEY_MULTIPLE


def key_mask(spans: Sequence[tuple[int, int]], keys: int) -> Tensor:
    """To add to scores, [rows, 1, 1, keys] on the host: each row sees its span."""
    mask = torch.full((len(spans), 1, 1, keys), -torch.inf)
    for row, (start, end) in zip(mask, spans, strict=True):
        row[..., start:end] = 0
    return mask
