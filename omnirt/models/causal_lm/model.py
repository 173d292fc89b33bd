"""The decode policy of a text model: a token a step, until an end token, a stop string or the limit."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from msgspec.structs import replace
from tokenizers import Tokenizer
from torch import Tensor

from omnirt.device.platform import Linear, Platform
from omnirt.layers.decoder import Decoder
from omnirt.protocol.stage import Logprob, MultiModalItem, OutputItem, Payload, SamplingParams, TokenInputs
from omnirt.runner.interfaces import (
    AsyncStepOutput,
    AutoregressiveModel,
    EncoderSteps,
    ForwardBatch,
    NoPayload,
    StageInput,
    StepOutput,
    run_to_end,
)
from omnirt.runner.sampler import SamplerState, gather_logprobs, sample_tokens
from omnirt.text.detokenizer import decode_vocabulary
from omnirt.text.grammar.matcher import GrammarCompiler, GrammarMatcher
from omnirt.text.output_processor import OutputProcessor


@dataclass(slots=True)
class GenerationState:
    sampler: SamplerState
    end_tokens: frozenset[int]
    output_processor: OutputProcessor
    matcher: GrammarMatcher | None = None
    unfed: int | None = None  # the last token of a reply that was cut short: said, but not yet in the history


class CausalLM(AutoregressiveModel[NoPayload, GenerationState]):
    payload_type = NoPayload

    def __init__(
        self,
        platform: Platform,
        decoder: Decoder,
        head: Linear,
        tokenizer: Tokenizer,
        end_tokens: Collection[int],
        guides: GrammarCompiler,
        embed_media: Callable[[MultiModalItem], EncoderSteps] | None = None,
    ) -> None:
        self.kv_shape = decoder.kv_shape
        self._platform = platform
        self.backbone, self._decoder = decoder.whole(), decoder
        self._head = head
        self._decode, self._spellings = tokenizer.decode, decode_vocabulary(tokenizer)
        self._end_tokens = end_tokens
        self._guides = guides
        self._embed_media, self.has_encode_stepwise = embed_media, embed_media is not None

    def prepare(self, payload: Payload) -> GrammarMatcher:
        return self._guides.compile(payload["grammar"])

    def prepared(self, payload: Payload) -> GrammarMatcher | None:
        return self._guides.compiled(payload["grammar"])

    def open(self, sampling: SamplingParams) -> GenerationState:
        end_tokens = frozenset([*sampling.stop_token_ids, *(() if sampling.ignore_eos else self._end_tokens)])
        return GenerationState(
            SamplerState(sampling), end_tokens, OutputProcessor(self._decode, sampling, end_tokens, self._spellings)
        )

    def add_input(self, state: GenerationState, update: StageInput[NoPayload] | None) -> StepOutput:
        if update is None or not (rows := update.inputs).token_ids:
            return StepOutput()
        if state.unfed is not None:
            rows = TokenInputs([state.unfed, *rows.token_ids], [replace(m, offset=m.offset + 1) for m in rows.media])
        state.sampler.note_prompt(rows.token_ids)
        params = state.sampler.params
        state.output_processor, state.unfed = (
            OutputProcessor(self._decode, params, state.end_tokens, self._spellings),
            None,
        )
        state.matcher = self._guides.compile(params.constraint.grammar).copy() if params.constraint else None
        return StepOutput(feed=rows)

    def encode(self, media: Sequence[MultiModalItem]) -> list[Tensor]:
        return [run_to_end(self.encode_stepwise(item)) for item in media]

    def encode_stepwise(self, media: MultiModalItem) -> EncoderSteps:
        if self._embed_media is None:
            raise NotImplementedError(f"{type(self).__name__} takes no media")
        return self._embed_media(media)

    def embed(self, batch: ForwardBatch) -> Tensor:
        return self._decoder.embed(batch)

    def flush(self, state: GenerationState) -> list[OutputItem]:
        return state.output_processor.flush()

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self._decoder.normalize(hidden).float())

    def sample(self, hidden: Tensor, states: Sequence[GenerationState]) -> AsyncStepOutput:
        platform, logits, logprobs = self._platform, self.logits(hidden), {}
        samplers = [state.sampler for state in states]
        for row in [row for row, sampler in enumerate(samplers) if not sampler.plain]:
            state, params = states[row], samplers[row].params
            if params.logprobs is not None:
                logprobs[row] = logits[row].log_softmax(0), params.logprobs
            if state.matcher:
                logits[row].masked_fill_(platform.upload(state.matcher.forbidden()), -float("inf"))
            if state.output_processor.length < params.min_tokens and state.end_tokens:
                logits[row].index_fill_(0, platform.upload(torch.tensor(list(state.end_tokens))), -float("inf"))
        drawn = sample_tokens(logits, samplers, platform)
        reports = {
            row: gather_logprobs(values, drawn.tokens[row : row + 1], alternatives, platform)
            for row, (values, alternatives) in logprobs.items()
        }

        def conclude(tokens: list[int]) -> list[StepOutput]:
            entries: list[Logprob | None] = [None] * len(states)
            for row, wait in reports.items():
                entries[row] = wait()
            return list(map(self.advance, states, tokens, entries))

        return AsyncStepOutput(drawn, conclude)

    def advance(self, state: GenerationState, token: int, logprob: Logprob | None) -> StepOutput:
        state.sampler.accept(token)
        items, end = state.output_processor.push(token, logprob)
        if end:
            state.unfed = None if state.output_processor.stopped else token
            return StepOutput(items, generated=1, end=end)
        if state.matcher:
            state.matcher.accept(token)
        return StepOutput(items, generated=1, token=token)
