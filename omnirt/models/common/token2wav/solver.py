"""From noise to mel frames: Euler steps with classifier-free guidance."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

TIMES: list[float] = (1 - torch.cos(torch.linspace(0, 1, 11) * (math.pi / 2))).tolist()


def solve(velocities: Callable[[Tensor, int], Sequence[Tensor]], mel: Tensor, guidance: float) -> Tensor:
    """`velocities` are those with and without the conditions, at an index of `TIMES`."""
    for time, (now, then) in enumerate(pairwise(TIMES)):
        guided, free = velocities(mel, time)
        mel = mel + (then - now) * ((1 + guidance) * guided - guidance * free)
    return mel
