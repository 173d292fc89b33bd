"""The decode policy of a text model: a token a step, until an end token, a stop string or the limit."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from msgspec.structs import replace
from torch import Tensor

from omnirt.models.decoder.network import Decoder
from omnirt.platforms.base import Linear, Platform
from omnirt.runtime.detokenizer import Detokenizer
from omnirt.runtime.messages import Item, Logprob, Media, Rows, SamplingParams, Text
from omnirt.runtime.model import Autoregressive, Decision, Input, NoPayload, Proposal, RowBatch
from omnirt.runtime.sampler import Sampler, draw, report


@dataclass(slots=True)
class _Reply:
    sampler: Sampler
    end_tokens: frozenset[int]
    detokenizer: Detokenizer
    length: int = 0
    unfed: int | None = None  # the last token of a reply that was cut short: said, but not yet in the history


class TextModel(Autoregressive[NoPayload, _Reply]):
    payload_type = NoPayload

    def __init__(
        self,
        platform: Platform,
        decoder: Decoder,
        head: Linear,
        decode: Callable[[list[int]], str],
        end_tokens: Collection[int],
        embed_media: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.kv_shape = decoder.kv_shape
        self._platform = platform
        self.trunk = self._decoder = decoder
        self._head = head
        self._decode = decode
        self._end_tokens = end_tokens
        self._embed_media = embed_media

    def open(self, sampling: SamplingParams) -> _Reply:
        end_tokens = frozenset([*sampling.stop_token_ids, *(() if sampling.ignore_eos else self._end_tokens)])
        return _Reply(Sampler(sampling), end_tokens, Detokenizer(self._decode, sampling.stop))

    def receive(self, state: _Reply, update: Input[NoPayload] | None) -> Decision:
        if update is None or not (rows := update.rows).token_ids:
            return Decision()
        if state.unfed is not None:
            rows = Rows([state.unfed, *rows.token_ids], [replace(m, offset=m.offset + 1) for m in rows.media])
        state.sampler.note_prompt(rows.token_ids)
        state.detokenizer, state.length, state.unfed = Detokenizer(self._decode, state.sampler.params.stop), 0, None
        return Decision(feed=rows)

    def encode(self, media: Sequence[Media]) -> list[Tensor]:
        if self._embed_media is None:
            return super().encode(media)
        return [self._embed_media(item.data) for item in media]

    def embed(self, batch: RowBatch) -> Tensor:
        return self._decoder.embed(batch)

    def flush(self, state: _Reply) -> list[Item]:
        return [Text(held, None)] if (held := state.detokenizer.flush()) else []

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self._decoder.normalize(hidden).float())

    def decide(self, hidden: Tensor, states: Sequence[_Reply]) -> Proposal:
        platform, logits, logprobs = self._platform, self.logits(hidden), {}
        for row, state in enumerate(states):
            params = state.sampler.params
            if params.logprobs is not None:
                logprobs[row] = logits[row].log_softmax(0), params.logprobs
            if state.length < params.min_tokens and state.end_tokens:
                logits[row].index_fill_(0, platform.upload(torch.tensor(list(state.end_tokens))), -float("inf"))
        drawn = draw(logits, [state.sampler for state in states], platform)
        reports = {
            row: report(values, drawn.tokens[row : row + 1], alternatives, platform)
            for row, (values, alternatives) in logprobs.items()
        }

        def conclude(tokens: list[int]) -> list[Decision]:
            entries = {row: wait() for row, wait in reports.items()}
            return [_advance(state, tokens[row], entries.get(row)) for row, state in enumerate(states)]

        return Proposal(drawn, conclude)


def _advance(state: _Reply, token: int, logprob: Logprob | None) -> Decision:
    params, detokenizer = state.sampler.params, state.detokenizer
    state.sampler.accept(token)
    state.length += 1
    if token in state.end_tokens:
        return Decision([Text(detokenizer.flush(), token)], generated=1, end="stop")
    text = detokenizer.push(token, may_stop=state.length > params.min_tokens)
    if detokenizer.stopped:
        return Decision([Text(text, token, logprob)], generated=1, end="stop")
    if state.length == params.max_tokens:
        state.unfed = token
        return Decision([Text(text + detokenizer.flush(), token, logprob)], generated=1, end="length")
    return Decision([Text(text, token, logprob)], generated=1, feed=Rows([token]))
