"""Turns logits into tokens. All random and penalty state belongs to one request, so neighbours cannot change a draw.

Nothing here makes the host wait for the device, until the result is asked for.
"""

import math
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.device.platform import Platform
from omnirt.protocol.stage import Logprob, SamplingParams

_GREEDY_BELOW = 1e-5
_GROUP = 256


class SamplerState:
    """One request's sampling state. Only `note_prompt` and `accept` change it, so a draw can be repeated."""

    __slots__ = ("_counts", "_penalizes_prompt", "_seed", "_seen", "accepted", "greedy", "params", "penalized", "plain")

    def __init__(self, params: SamplingParams, penalizes_prompt: bool = True) -> None:
        """Without `penalizes_prompt`, the repetition penalty covers only generated tokens."""
        self.params, self._penalizes_prompt = params, penalizes_prompt
        self.greedy = params.temperature < _GREEDY_BELOW
        self.penalized = bool(
            params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty or params.logit_bias
        )
        # Its policy need not look at its logits.
        self.plain = params.logprobs is None and params.constraint is None and not params.min_tokens
        self.accepted = 0
        self._seed = secrets.randbits(64) if params.seed is None else params.seed % 2**64
        self._counts: Counter[int] = Counter()
        self._seen: set[int] = set()

    def note_prompt(self, token_ids: Iterable[int]) -> None:
        if self._penalizes_prompt and self.params.repetition_penalty != 1:
            self._seen.update(token_ids)

    def accept(self, token_id: int) -> None:
        self.accepted += 1
        if self.penalized:
            self._counts[token_id] += 1
            self._seen.add(token_id)

    def penalize(self, logits: Tensor, platform: Platform) -> None:
        """Apply the penalties and biases to one row, in place."""
        params = self.params
        if params.repetition_penalty != 1 and self._seen:
            seen = platform.upload(torch.tensor(list(self._seen)))
            scores, penalty = logits.index_select(0, seen), params.repetition_penalty
            logits.index_copy_(0, seen, torch.where(scores < 0, scores * penalty, scores / penalty))
        shifts = dict(params.logit_bias)
        if params.presence_penalty or params.frequency_penalty:
            for token, count in self._counts.items():
                shifts[token] = shifts.get(token, 0) - params.presence_penalty - params.frequency_penalty * count
        if shifts:
            amounts = torch.tensor(list(shifts.values()), dtype=logits.dtype)
            logits.index_add_(0, platform.upload(torch.tensor(list(shifts))), platform.upload(amounts))

    def noise(self, size: int, stream: int) -> np.ndarray:
        return np.random.default_rng([self._seed, self.accepted, stream]).gumbel(size=size).astype(np.float32)


class SamplerOutput:
    """Tokens that are being drawn. The device can use them before the host has seen them."""

    def __init__(self, tokens: Tensor, best_logits: Tensor, platform: Platform) -> None:
        self.tokens = tokens  # [rows] int64
        self._arrival = platform.download(tokens, best_logits)

    def wait(self) -> list[int]:
        tokens, best_logits = self._arrival()
        if not all(map(math.isfinite, best_logits.flatten().tolist())):
            raise FloatingPointError("the model's logits are not finite; try --dtype float32")
        drawn: list[int] = tokens.tolist()
        return drawn


def sample_tokens(
    logits: Tensor, samplers: Sequence[SamplerState], platform: Platform, stream: int = 0
) -> SamplerOutput:
    """A token for each row of float32 `logits`, which the penalties change in place.

    `stream` tells apart several draws for one accepted token: a redraw, or each turn of an inner loop.
    """
    for row, sampler in enumerate(samplers):
        if sampler.penalized:
            sampler.penalize(logits[row], platform)
    tokens = platform.argmax(logits)
    best = logits.gather(1, tokens.view(-1, 1))
    rows = [row for row, sampler in enumerate(samplers) if not sampler.greedy]
    if len(rows) == len(samplers):
        tokens = _sample(logits - best, samplers, platform, stream)
    elif rows:
        index = platform.upload(torch.tensor(rows))
        shifted = logits.index_select(0, index) - best.index_select(0, index)
        tokens.index_copy_(0, index, _sample(shifted, [samplers[row] for row in rows], platform, stream))
    return SamplerOutput(tokens, best, platform)


def gather_logprobs(logprobs: Tensor, token: Tensor, alternatives: int, platform: Platform) -> Callable[[], Logprob]:
    """The entry for one drawn token, [1], given its row of log-probabilities. Calling the result waits for it."""
    arrival = platform.download(token, logprobs.gather(0, token), *logprobs.topk(min(alternatives, len(logprobs))))

    def wait() -> Logprob:
        (token_id,), (logprob,), values, ids = (part.tolist() for part in arrival())
        return Logprob(token_id, logprob, list(zip(ids, values, strict=True)))

    return wait


def _sample(shifted: Tensor, samplers: Sequence[SamplerState], platform: Platform, stream: int) -> Tensor:
    """From logits whose largest is 0. Top-k applies first, then top-p, then min-p."""
    every, params = shifted.shape[1], [sampler.params for sampler in samplers]
    settings = torch.tensor([[[each.temperature], [each.top_p], [each.min_p]] for each in params], dtype=torch.float32)
    temperature, top_p, floor = platform.upload(settings).unbind(1)
    weights = shifted.div_(temperature).exp_()
    if narrowed := any(0 < each.top_k < every or each.top_p < 1 for each in params):
        top_k = platform.upload(torch.tensor([[each.top_k if 0 < each.top_k < every else every] for each in params]))
        floor = torch.maximum(floor, platform.least_kept(weights, top_k, top_p))
    if narrowed or any(each.min_p for each in params):
        weights.masked_fill_(weights < floor, 0)
    # Logits that are not numbers fail their request later. Until then, the token must not index past an embedding.
    return _race(weights, samplers, platform, stream).clamp_(max=every - 1)


def _race(weights: Tensor, samplers: Sequence[SamplerState], platform: Platform, stream: int) -> Tensor:
    """Gumbel-max, first among groups of tokens and then within the winner.

    It is exact, and needs a few hundred random numbers rather than one per token. Unlike a search of the cumulative
    sum, it hardly ever turns on the last bits of the logits, which a batch's shape can change.
    """
    if spare := -weights.shape[1] % _GROUP:
        weights = F.pad(weights, (0, spare))
    grouped = weights.unflatten(1, (-1, _GROUP))
    groups = grouped.shape[1]
    noise = torch.from_numpy(np.stack([sampler.noise(groups + _GROUP, stream) for sampler in samplers]))
    noise = platform.upload(noise)
    group = (grouped.sum(2).log() + noise[:, :groups]).argmax(1)
    members = grouped.gather(1, group[:, None, None].expand(-1, 1, _GROUP))[:, 0]
    tokens: Tensor = group * _GROUP + (members.log() + noise[:, groups:]).argmax(1)
    return tokens
