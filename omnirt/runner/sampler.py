"""The batched sampler: per-request sampling state, logits processors, and `sample_tokens`.

Random and penalty state belongs to one request, so the rest of the batch cannot change its tokens. Nothing here makes
the host wait for the device until `SamplerOutput.wait`. A model with a sampling rule of its own passes its list of
logits processors to `sample_tokens`.
"""

import math
import secrets
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.device.platform import Platform
from omnirt.protocol.outputs import Logprob
from omnirt.protocol.sampling import SamplingParams

_GREEDY_BELOW = 1e-5
_GROUP_SIZE = 256
_MAX_PENALTY = 1e30  # A larger one would overflow float32.


class SamplerState:
    """One request's sampling state. `sample_tokens` does not change it, so a failed step can be repeated."""

    __slots__ = (
        "_counts",
        "_penalizes_prompt",
        "_seed",
        "_seen",
        "greedy",
        "has_penalties",
        "num_sampled",
        "params",
        "plain",
        "recent",
    )

    def __init__(self, params: SamplingParams, penalizes_prompt: bool = True, window: int = 0) -> None:
        """Without `penalizes_prompt`, the repetition penalty covers only generated tokens.

        `window` is how many of the latest tokens `recent` keeps, for the processors that read it.
        """
        self.params, self._penalizes_prompt = params, penalizes_prompt
        self.greedy = params.temperature < _GREEDY_BELOW
        self.has_penalties = bool(
            params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty or params.logit_bias
        )
        # A plain request's logits go to the sampler as they are: no logprobs, grammar or minimum length.
        self.plain = params.logprobs is None and params.constraint is None and not params.min_tokens
        self.num_sampled = 0
        self.recent: deque[int] = deque(maxlen=window)
        self._seed = resolve_seed(params)
        self._counts: Counter[int] = Counter()
        self._seen: set[int] = set()

    def add_prompt(self, token_ids: Iterable[int]) -> None:
        """Include prompt tokens in the repetition penalty."""
        if self._penalizes_prompt and self.params.repetition_penalty != 1:
            self._seen.update(token_ids)

    def accept(self, token_id: int) -> None:
        """Record a sampled token, and move on to the next random numbers."""
        self.num_sampled += 1
        self.recent.append(token_id)
        if self.has_penalties:
            self._counts[token_id] += 1
            self._seen.add(token_id)

    def skip(self) -> None:
        """Move on to the next random numbers, and keep the sampled token out of every penalty."""
        self.num_sampled += 1

    def penalize(self, logits: Tensor, platform: Platform) -> None:
        """Apply the repetition penalty and then `shift` to this request's row, in place."""
        penalty = self.params.repetition_penalty
        if penalty != 1 and self._seen:
            seen = platform.upload(torch.tensor(list(self._seen)))
            logits.index_copy_(0, seen, _scale_down(logits.index_select(0, seen), penalty))
        self.shift(logits, platform)

    def shift(self, logits: Tensor, platform: Platform) -> None:
        """Add the logit bias and the presence and frequency penalties to this request's row, in place."""
        params = self.params
        shifts = dict(params.logit_bias)
        if params.presence_penalty or params.frequency_penalty:
            for token, count in self._counts.items():
                shifts[token] = shifts.get(token, 0) - params.presence_penalty - params.frequency_penalty * count
        if shifts:
            amounts = torch.tensor(list(shifts.values()), dtype=logits.dtype)
            logits.index_add_(0, platform.upload(torch.tensor(list(shifts))), platform.upload(amounts))

    def gumbel_noise(self, size: int, stream: int) -> np.ndarray:
        """Gumbel noise that depends only on the seed, the number of accepted tokens and `stream`."""
        return np.random.default_rng([self._seed, self.num_sampled, stream]).gumbel(size=size).astype(np.float32)


def resolve_seed(params: SamplingParams) -> int:
    """The request's seed as an unsigned 64-bit number, or a random one if it has none."""
    return secrets.randbits(64) if params.seed is None else params.seed % 2**64


class SamplerOutput:
    """Sampled tokens on their way to the host. The device can use them before they arrive."""

    def __init__(self, tokens: Tensor, best_logits: Tensor, platform: Platform) -> None:
        self.tokens = tokens  # [batch] int64
        self.best_logits = best_logits
        self._download = platform.download(tokens, best_logits)

    def wait(self) -> list[int]:
        tokens, best_logits = self._download()
        if not all(map(math.isfinite, best_logits.flatten().tolist())):
            raise FloatingPointError("the model's logits are not finite; try --dtype float32")
        token_ids: list[int] = tokens.tolist()
        return token_ids


LogitsProcessor = Callable[[Tensor, Sequence[SamplerState], Platform], None]
"""Changes float32 logits, [batch, vocab], in place. It gets one state for each row."""


def apply_penalties(logits: Tensor, samplers: Sequence[SamplerState], platform: Platform) -> None:
    """The standard processor: repetition, presence and frequency penalties, and the logit bias."""
    for row, sampler in enumerate(samplers):
        if sampler.has_penalties:
            sampler.penalize(logits[row], platform)


def apply_shifts(logits: Tensor, samplers: Sequence[SamplerState], platform: Platform) -> None:
    """`apply_penalties` without the repetition penalty, for a rule that has its own."""
    for row, sampler in enumerate(samplers):
        if sampler.has_penalties:
            sampler.shift(logits[row], platform)


def penalize_recent_by_count(logits: Tensor, samplers: Sequence[SamplerState], platform: Platform) -> None:
    """Apply the repetition penalty once for each time that a token occurs in `recent`."""
    windows = _padded_windows(samplers, padding=logits.shape[1] - 1)  # Any token will do: its count is its own.
    factors = [
        [sampler.params.repetition_penalty ** sampler.recent.count(token) for token in window]
        for sampler, window in zip(samplers, windows, strict=True)
    ]
    index = platform.upload(torch.tensor(windows))
    factor = platform.upload(torch.tensor(factors, dtype=torch.float32).clamp_(1 / _MAX_PENALTY, _MAX_PENALTY))
    logits.scatter_(1, index, _scale_down(logits.gather(1, index), factor))


def divide_recent(logits: Tensor, samplers: Sequence[SamplerState], platform: Platform) -> None:
    """Divide the logit of each token in `recent` by the repetition penalty, whatever the logit's sign."""
    divisors = {
        row * logits.shape[1] + token: sampler.params.repetition_penalty
        for row, sampler in enumerate(samplers)
        for token in sampler.recent
    }
    if divisors:
        flat, index = logits.view(-1), platform.upload(torch.tensor(list(divisors)))
        amounts = platform.upload(torch.tensor(list(divisors.values()), dtype=torch.float32))
        flat.index_copy_(0, index, flat.index_select(0, index) / amounts)


@dataclass(frozen=True, slots=True)
class PenalizeToken:
    """Makes one token less likely by a fixed factor, as a repetition penalty would."""

    token_id: int
    penalty: float

    def __call__(self, logits: Tensor, samplers: Sequence[SamplerState], platform: Platform) -> None:
        column = logits[:, self.token_id]
        column.copy_(torch.minimum(column / self.penalty, column * self.penalty))


class SuppressTokens:
    """Forbids a fixed set of tokens. Ids outside the vocabulary are ignored."""

    def __init__(self, token_ids: Iterable[int], vocab_size: int, platform: Platform) -> None:
        bias = torch.zeros(vocab_size)
        bias[[token for token in token_ids if 0 <= token < vocab_size]] = -math.inf
        self._bias = platform.upload(bias)

    def __call__(self, logits: Tensor, samplers: Sequence[SamplerState], platform: Platform) -> None:
        logits += self._bias


@dataclass(frozen=True, slots=True)
class SuppressEos:
    """Forbids every token from `first_eos` on, in the rows that are still short of their minimum length."""

    first_eos: int
    active: Sequence[bool]

    def __call__(self, logits: Tensor, samplers: Sequence[SamplerState], platform: Platform) -> None:
        if any(self.active):
            logits[:, self.first_eos :].masked_fill_(platform.upload(torch.tensor(self.active))[:, None], -math.inf)


@dataclass(frozen=True, slots=True)
class TopPThenTopK:
    """The request's cuts as speech models make them: top-p counts the probability mass before top-k, not after it."""

    active: Sequence[bool] | None = None  # the rows to cut; None is all of them
    min_tokens_to_keep: int = 1

    def __call__(self, logits: Tensor, samplers: Sequence[SamplerState], platform: Platform) -> None:
        vocab_size, max_top_k, settings = logits.shape[1], 0, []
        for row, sampler in enumerate(samplers):
            if sampler.greedy or (self.active is not None and not self.active[row]):
                settings.append([1, 1, 1, 0, math.inf])  # The infinite slack keeps every token.
                continue
            params, k = sampler.params, _top_k(sampler.params, vocab_size)
            max_top_k = max(max_top_k, k)
            settings.append([params.temperature, k, params.top_p if params.top_p < 1 else math.inf, params.min_p, 0])
        if not max_top_k:
            return
        columns = platform.upload(torch.tensor(settings, dtype=torch.float32)).split(1, dim=1)
        temperature, top_k, top_p, min_p, slack = columns
        top_logits, top_tokens = logits.topk(max(max_top_k, self.min_tokens_to_keep))
        probs = (logits / temperature).softmax(1).gather(1, top_tokens)
        keep = (probs.cumsum(1) - probs < top_p) & (probs >= min_p * probs[:, :1])
        count = torch.minimum(keep.sum(1, keepdim=True), top_k.long()).clamp_(min=self.min_tokens_to_keep)
        logits.masked_fill_(logits < top_logits.gather(1, count - 1) - slack, -math.inf)


def sample_tokens(
    logits: Tensor,
    samplers: Sequence[SamplerState],
    platform: Platform,
    stream: int = 0,
    *,
    processors: Sequence[LogitsProcessor] = (apply_penalties,),
    truncate: bool = True,
    temperature: float | None = None,
) -> SamplerOutput:
    """Sample a token for each row of float32 `logits`, which `processors` first change in place.

    `stream` selects independent random numbers, for a model that samples several times for one accepted token.
    `truncate` applies each request's top-k, then top-p, then min-p. `temperature` replaces that of every request
    that is not greedy.
    """
    for process in processors:
        process(logits, samplers, platform)
    tokens = platform.argmax(logits)
    best = logits.gather(1, tokens.view(-1, 1))
    random_rows = [row for row, sampler in enumerate(samplers) if not sampler.greedy]
    if len(random_rows) == len(samplers):
        tokens = _sample_random(logits - best, samplers, platform, stream, truncate, temperature)
    elif random_rows:
        index = platform.upload(torch.tensor(random_rows))
        shifted = logits.index_select(0, index) - best.index_select(0, index)
        subset = [samplers[row] for row in random_rows]
        tokens.index_copy_(0, index, _sample_random(shifted, subset, platform, stream, truncate, temperature))
    return SamplerOutput(tokens, best, platform)


def count_recent(tokens: Tensor, samplers: Sequence[SamplerState], platform: Platform) -> Tensor:
    """How often each row's token occurs in its `recent`, [batch] on the device."""
    windows = platform.upload(torch.tensor(_padded_windows(samplers, padding=-1)))
    return (windows == tokens[:, None]).sum(1)


def gather_logprobs(logprobs: Tensor, token: Tensor, alternatives: int, platform: Platform) -> Callable[[], Logprob]:
    """Start to download the logprob of `token`, [1], and the likeliest alternatives. Call the result to wait for it."""
    download = platform.download(token, logprobs.gather(0, token), *logprobs.topk(min(alternatives, len(logprobs))))

    def wait() -> Logprob:
        (token_id,), (logprob,), values, ids = (part.tolist() for part in download())
        return Logprob(token_id, logprob, list(zip(ids, values, strict=True)))

    return wait


def _scale_down(logits: Tensor, penalty: Tensor | float) -> Tensor:
    return torch.where(logits < 0, logits * penalty, logits / penalty)


def _padded_windows(samplers: Sequence[SamplerState], padding: int) -> list[list[int]]:
    width = max(sampler.recent.maxlen or 0 for sampler in samplers)
    return [[*sampler.recent, *[padding] * (width - len(sampler.recent))] for sampler in samplers]


def _top_k(params: SamplingParams, vocab_size: int) -> int:
    return params.top_k if 0 < params.top_k < vocab_size else vocab_size


def _sample_random(
    shifted: Tensor,  # logits whose largest in each row is 0
    samplers: Sequence[SamplerState],
    platform: Platform,
    stream: int,
    truncate: bool,
    temperature: float | None,
) -> Tensor:
    vocab_size, params = shifted.shape[1], [sampler.params for sampler in samplers]
    settings = [[[temperature or each.temperature], [each.top_p], [each.min_p]] for each in params]
    temperatures, top_p, floor = platform.upload(torch.tensor(settings, dtype=torch.float32)).unbind(1)
    weights = shifted.div_(temperatures).exp_()
    if truncate:
        has_top_k_or_p = any(0 < each.top_k < vocab_size or each.top_p < 1 for each in params)
        if has_top_k_or_p:
            top_k = platform.upload(torch.tensor([[_top_k(each, vocab_size)] for each in params]))
            floor = torch.maximum(floor, platform.least_kept(weights, top_k, top_p))
        if has_top_k_or_p or any(each.min_p for each in params):
            weights.masked_fill_(weights < floor, 0)
    # NaN logits fail their request in `wait`. Until then, the token must not index past an embedding table.
    return _gumbel_max(weights, samplers, platform, stream).clamp_(max=vocab_size - 1)


def _gumbel_max(weights: Tensor, samplers: Sequence[SamplerState], platform: Platform, stream: int) -> Tensor:
    """Sample by Gumbel-max in two levels: first a group of tokens, then a token within that group.

    This is exact, and needs a few hundred random numbers rather than one per token. Unlike a search of the cumulative
    sum, it hardly ever depends on the last bits of the logits, which a batch's shape can change.
    """
    if padding := -weights.shape[1] % _GROUP_SIZE:
        weights = F.pad(weights, (0, padding))
    grouped = weights.unflatten(1, (-1, _GROUP_SIZE))
    groups = grouped.shape[1]
    noise = torch.from_numpy(np.stack([sampler.gumbel_noise(groups + _GROUP_SIZE, stream) for sampler in samplers]))
    noise = platform.upload(noise)
    group = (grouped.sum(2).log() + noise[:, :groups]).argmax(1)
    members = grouped.gather(1, group[:, None, None].expand(-1, 1, _GROUP_SIZE))[:, 0]
    tokens: Tensor = group * _GROUP_SIZE + (members.log() + noise[:, groups:]).argmax(1)
    return tokens
