"""Repetition-aware sampling: a draw from the nucleus, and if that repeats a recent token, one from all the others."""

import math
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from omnirt.device.platform import Platform
from omnirt.models.common.nucleus import nucleus
from omnirt.models.cosyvoice3.config import RepetitionSampling
from omnirt.protocol.stage import SamplingParams
from omnirt.runner.sampler import SamplerOutput, SamplerState, sample_tokens


class Chooser:
    """One request's sampling state."""

    def __init__(self, params: SamplingParams, rule: RepetitionSampling) -> None:
        self.params = params
        self.recent: deque[int] = deque(maxlen=rule.win_size)
        self.penalties = SamplerState(params)
        self.dice = SamplerState(SamplingParams(params.temperature, seed=params.seed))

    def accept(self, token_id: int) -> None:
        self.recent.append(token_id)
        self.penalties.accept(token_id)
        self.dice.accept(token_id)


def choose(logits: Tensor, choosers: Sequence[Chooser], rule: RepetitionSampling, platform: Platform) -> SamplerOutput:
    """A token for each row of float32 `logits`. Both draws are made for all rows, so that the host need not wait."""
    for row, chooser in enumerate(choosers):
        chooser.penalties.penalize(logits[row], platform)
    dice = [chooser.dice for chooser in choosers]
    floor, best = nucleus(logits, [None if each.dice.greedy else each.params for each in choosers], platform)
    first = sample_tokens(logits.masked_fill(logits < floor, -math.inf), dice, platform).tokens[:, None]
    other = sample_tokens(logits.scatter(1, first, -math.inf), dice, platform, stream=1).tokens
    recent = torch.tensor([[*each.recent, *[-1] * (rule.win_size - len(each.recent))] for each in choosers])
    repeats = (platform.upload(recent) == first).sum(1) >= math.ceil(rule.win_size * rule.tau_r)
    return SamplerOutput(torch.where(repeats, other, first[:, 0]), best, platform)
