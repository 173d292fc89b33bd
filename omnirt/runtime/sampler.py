"""Turns logits into tokens. All random and penalty state belongs to one request, so neighbours cannot change a draw."""

import math
import secrets
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.platforms.base import Platform
from omnirt.runtime.messages import Logprob, SamplingParams

_GREEDY_BELOW = 1e-5
_GROUP = 256
_SHORTLIST = 128  # Nearly every nucleus lies within this many tokens, which saves sorting the vocabulary.


class Sampler:
    """One request's sampling state. Only `note_prompt` and `accept` change it, so a draw can be repeated."""

    def __init__(self, params: SamplingParams) -> None:
        self.params = params
        self.accepted = 0
        self._seed = secrets.randbits(64) if params.seed is None else params.seed % 2**64
        self._counts: Counter[int] = Counter()
        self._seen: set[int] = set()

    @property
    def greedy(self) -> bool:
        return self.params.temperature < _GREEDY_BELOW

    def note_prompt(self, token_ids: Iterable[int]) -> None:
        if self.params.repetition_penalty != 1:
            self._seen.update(token_ids)

    def accept(self, token_id: int) -> None:
        self.accepted += 1
        self._counts[token_id] += 1
        self._seen.add(token_id)

    def penalize(self, logits: Tensor) -> None:
        """Apply the penalties and biases to one row, in place."""
        params = self.params
        if params.repetition_penalty != 1 and self._seen:
            seen = torch.tensor(list(self._seen), device=logits.device)
            scores, penalty = logits[seen], params.repetition_penalty
            logits[seen] = torch.where(scores < 0, scores * penalty, scores / penalty)
        shifts = dict(params.logit_bias)
        if params.presence_penalty or params.frequency_penalty:
            for token, count in self._counts.items():
                shifts[token] = shifts.get(token, 0) - params.presence_penalty - params.frequency_penalty * count
        if shifts:
            logits[list(shifts)] += torch.tensor(list(shifts.values()), dtype=logits.dtype, device=logits.device)

    def noise(self, size: int, stream: int) -> np.ndarray:
        return np.random.default_rng([self._seed, self.accepted, stream]).gumbel(size=size).astype(np.float32)


def draw(logits: Tensor, samplers: Sequence[Sampler], platform: Platform, stream: int = 0) -> list[int]:
    """A token for each row of float32 `logits`, which the penalties change in place.

    `stream` tells apart several draws for one accepted token: a redraw, or each turn of an inner loop.
    """
    for row, sampler in enumerate(samplers):
        params = sampler.params
        if params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty or params.logit_bias:
            sampler.penalize(logits[row])
    tokens = platform.argmax(logits)
    best = logits.gather(1, tokens[:, None])
    if rows := [row for row, sampler in enumerate(samplers) if not sampler.greedy]:
        chosen = [samplers[row] for row in rows]
        temperatures = torch.tensor([[sampler.params.temperature] for sampler in chosen], device=logits.device)
        weights = (logits - best if len(rows) == len(samplers) else logits[rows] - best[rows]).div_(temperatures).exp_()
        for row_weights, sampler in zip(weights, chosen, strict=True):
            _truncate(row_weights, sampler.params)
        tokens[rows] = _race(weights, chosen, stream)
    if not all(map(math.isfinite, best.flatten().tolist())):
        raise FloatingPointError("the model's logits are not finite; try --dtype float32")
    drawn: list[int] = tokens.tolist()
    return drawn


def report(logprobs: Tensor, token_id: int, alternatives: int) -> Logprob:
    """The entry for one drawn token, given its row of log-probabilities."""
    values, ids = logprobs.topk(min(alternatives, len(logprobs)))
    return Logprob(token_id, float(logprobs[token_id]), list(zip(ids.tolist(), values.tolist(), strict=True)))


def _truncate(weights: Tensor, params: SamplingParams) -> None:
    """Zero what top-k, then top-p, then min-p leave out. The largest of `weights` is 1."""
    floor, top_k = params.min_p, params.top_k if 0 < params.top_k < len(weights) else 0
    if top_k or params.top_p < 1:
        top = weights.topk(top_k or min(_SHORTLIST, len(weights))).values
        if params.top_p < 1:
            mass = params.top_p * (top if top_k else weights).sum()
            if top.sum() < mass:
                top = weights.sort(descending=True).values
            top = top[: int((top.cumsum(0) < mass).sum()) + 1]
        floor = max(floor, float(top[-1]))
    if floor:
        weights.masked_fill_(weights < floor, 0)


def _race(weights: Tensor, samplers: Sequence[Sampler], stream: int) -> Tensor:
    """Gumbel-max, first among groups of tokens and then within the winner.

    It is exact, and needs a few hundred random numbers rather than one per token. Unlike a search of the cumulative
    sum, it hardly ever turns on the last bits of the logits, which a batch's shape can change.
    """
    if spare := -weights.shape[1] % _GROUP:
        weights = F.pad(weights, (0, spare))
    grouped = weights.unflatten(1, (-1, _GROUP))
    groups = grouped.shape[1]
    noise = torch.from_numpy(np.stack([sampler.noise(groups + _GROUP, stream) for sampler in samplers]))
    noise = noise.to(weights.device)
    group = (grouped.sum(2).log() + noise[:, :groups]).argmax(1)
    members = grouped[torch.arange(len(group), device=group.device), group]
    tokens: Tensor = group * _GROUP + (members.log() + noise[:, groups:]).argmax(1)
    return tokens
