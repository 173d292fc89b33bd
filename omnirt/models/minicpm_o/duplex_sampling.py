"""How the thinker draws a token in a call. It draws twice, so that no filter changes when a unit's text ends."""

import math
from collections import deque
from collections.abc import Callable, Collection, Sequence

import torch
from msgspec.structs import replace
from torch import Tensor

from omnirt.device.platform import Platform
from omnirt.models.minicpm_o.config import Token
from omnirt.protocol.stage import SamplingParams
from omnirt.runner.sampler import SamplerState, sample_tokens

_RECENT = 512
_RELUCTANCE = 1.1  # to end a turn


class Dice:
    """One call's sampling state."""

    def __init__(self, params: SamplingParams) -> None:
        self.penalty = params.repetition_penalty
        self.recent: deque[int] = deque(maxlen=_RECENT)
        self.shaped = SamplerState(replace(params, repetition_penalty=1.0))
        self.raw = SamplerState(SamplingParams(0.0 if self.shaped.greedy else 1.0, seed=params.seed))

    def accept(self, token: int) -> None:
        self.raw.accepted += 1
        self.shaped.accept(token)
        if token != Token.CHUNK_EOS:
            self.recent.append(token)


class DoubleDraw:
    def __init__(self, platform: Platform, vocabulary: int, barred: Collection[int]) -> None:
        self._platform = platform
        bar = torch.zeros(vocabulary)
        bar[[Token.CHUNK_EOS, Token.TTS_PAD, *(token for token in barred if 0 <= token < vocabulary)]] = -math.inf
        self._bar = platform.upload(bar)

    def __call__(self, logits: Tensor, dice: Sequence[Dice]) -> Callable[[], list[int]]:
        """Queue both draws for each row of float32 `logits`. Calling the result waits for the tokens."""
        raw = sample_tokens(logits, [each.raw for each in dice], self._platform)
        shaped = sample_tokens(self.shaped(logits, dice), [each.shaped for each in dice], self._platform, stream=1)
        return lambda: [a if a == Token.CHUNK_EOS else b for a, b in zip(raw.wait(), shaped.wait(), strict=True)]

    def shaped(self, logits: Tensor, dice: Sequence[Dice]) -> Tensor:
        """What the second draw starts from. A recent token's logit is divided whatever its sign, as the makers do."""
        logits = logits + self._bar
        width, flat = logits.shape[1], logits.view(-1)
        divisors = {row * width + token: each.penalty for row, each in enumerate(dice) for token in each.recent}
        if divisors:
            places = self._platform.upload(torch.tensor(list(divisors)))
            amounts = self._platform.upload(torch.tensor(list(divisors.values()), dtype=torch.float32))
            flat.index_copy_(0, places, flat.index_select(0, places) / amounts)
        ending = logits[:, Token.TURN_EOS]
        ending.copy_(torch.minimum(ending / _RELUCTANCE, ending * _RELUCTANCE))
        return logits
