"""How the talker draws a code: temperature, a penalty on recent codes, top-p, top-k, and only then the bar on EOS."""

import math
from collections import deque
from collections.abc import Sequence

import torch
from msgspec.structs import replace
from torch import Tensor

from omnirt.device.platform import Platform
from omnirt.models.common.nucleus import nucleus
from omnirt.protocol.stage import SamplingParams
from omnirt.runner.sampler import SamplerOutput, SamplerState, sample_tokens

_WINDOW = 16
_LEAST_KEPT = 3  # so that something is left when EOS is barred
_STRONGEST = 1e30  # of penalties; more would leave float32


class Chooser:
    """One request's sampling state."""

    def __init__(self, params: SamplingParams) -> None:
        self.params = params
        self.recent: deque[int] = deque(maxlen=_WINDOW)
        self.shifts = SamplerState(replace(params, repetition_penalty=1.0))
        self.dice = SamplerState(SamplingParams(params.temperature, seed=params.seed))

    def accept(self, code: int) -> None:
        self.recent.append(code)
        self.shifts.accept(code)
        self.dice.accept(code)

    def discard(self, code: int) -> None:
        """A draw that is not spoken. The next must not meet the same random numbers, which chose this one."""
        self.dice.accept(code)


def choose(
    logits: Tensor, choosers: Sequence[Chooser], filtered: Sequence[bool], barred: Sequence[bool], platform: Platform
) -> SamplerOutput:
    """A code for each row of float32 `logits`, whose last column is EOS. They are changed in place."""
    _penalize(logits, choosers, platform)
    if any(narrowed := [asked and not each.dice.greedy for each, asked in zip(choosers, filtered, strict=True)]):
        params = [each.params if asked else None for each, asked in zip(choosers, narrowed, strict=True)]
        floor, _ = nucleus(logits, params, platform, _LEAST_KEPT)
        logits.masked_fill_(logits < floor, -math.inf)
    if any(barred):
        logits[:, -1] += platform.upload(torch.tensor([-math.inf if each else 0.0 for each in barred]))
    return sample_tokens(logits, [chooser.dice for chooser in choosers], platform)


def _penalize(logits: Tensor, choosers: Sequence[Chooser], platform: Platform) -> None:
    """Once for each time that a code is in the window. It scales, so it may as well come before the temperature."""
    eos = logits.shape[1] - 1  # It is never in a window, and so can fill one up.
    codes = [[*each.recent, *[eos] * (_WINDOW - len(each.recent))] for each in choosers]
    factors = [
        [each.params.repetition_penalty ** each.recent.count(code) for code in row]
        for each, row in zip(choosers, codes, strict=True)
    ]
    index = platform.upload(torch.tensor(codes))
    factor = platform.upload(torch.tensor(factors, dtype=torch.float32).clamp_(1 / _STRONGEST, _STRONGEST))
    scores = logits.gather(1, index)
    logits.scatter_(1, index, torch.where(scores < 0, scores * factor, scores / factor))
    for row, chooser in enumerate(choosers):
        if chooser.params.logit_bias or chooser.params.presence_penalty or chooser.params.frequency_penalty:
            chooser.shifts.penalize(logits[row], platform)
