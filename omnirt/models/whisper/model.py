"""Whisper's decode policy: window after window, each a restart of the request's history."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from omnirt.device.platform import KvShape, Platform
from omnirt.media.vad import FRAME
from omnirt.models.whisper import language, speech
from omnirt.models.whisper.network import FRAME_SAMPLES, SAMPLE_RATE, WhisperNetwork
from omnirt.models.whisper.pauses import WINDOW_SAMPLES, inaudible, next_window, sounding, steady
from omnirt.models.whisper.speech import Evidence, Stretch
from omnirt.models.whisper.vocabulary import Vocabulary
from omnirt.models.whisper.window import Window
from omnirt.protocol.inputs import TranscriptionParams
from omnirt.protocol.stage import MultiModalItem, OutputItem, SamplingParams, TokenInputs
from omnirt.runner.execute import failure_of
from omnirt.runner.interfaces import (
    AutoregressiveModel,
    EncoderSteps,
    ForwardBatch,
    RequestSlice,
    StageInput,
    StepOutput,
    run_to_end,
)
from omnirt.runner.sampler import SamplerState, sample_tokens

_WARMER = 0.2
_PART_FRAMES = 512  # of the encoder's 1,500
_SURE_OF_LANGUAGE, _SURE_OF_SAME_LANGUAGE = 0.8, 0.5  # A cut context tells languages apart less well than a whole one.
_LEAST_UNDETECTED = 3 * SAMPLE_RATE  # Beside detected speech, any less of other sound is not worth an encoder pass.
_LONGEST_HINT = 4096  # characters: far more than the half context that is kept of it


class Recording(Struct):
    samples: Tensor  # [samples] float32
    speech: Tensor  # [frames] float32: the detector's probabilities
    ends: list[int]  # of its passages, in samples. No window reaches across one.
    options: TranscriptionParams = TranscriptionParams()


@dataclass(slots=True)
class _Listener:
    sampling: SamplingParams
    sampler: SamplerState
    recording: Recording | None = None
    window: Window | None = None
    ends: list[int] = field(default_factory=list)  # the recording's, and the changes of language found so far
    candidates: list[int] = field(default_factory=list)  # language tokens
    language: int | None = None  # of the last window that had speech

    def current(self) -> tuple[Recording, Window]:
        assert self.recording is not None and self.window is not None
        return self.recording, self.window


class WhisperModel(AutoregressiveModel[Recording, _Listener]):
    payload_type = Recording
    takes_snapshots = True
    encode_batch = 4
    has_encode_stepwise = True

    def __init__(
        self, platform: Platform, network: WhisperNetwork, vocabulary: Vocabulary, kv_shape: KvShape, context: int
    ) -> None:
        self.kv_shape = kv_shape
        self._platform = platform
        self._network = network
        self._vocabulary = vocabulary
        self._context = context
        self._alignment_heads: dict[int, list[int]] = defaultdict(list)
        for layer, head in vocabulary.alignment_heads:
            self._alignment_heads[layer].append(head)

    def open(self, sampling: SamplingParams) -> _Listener:
        return _Listener(sampling, SamplerState(sampling))

    def add_input(self, state: _Listener, update: StageInput[Recording] | None) -> StepOutput:
        if update is None:
            return StepOutput()
        state.recording = update.payload
        state.ends, state.language = list(update.payload.ends), None
        state.candidates = self._vocabulary.candidates(update.payload.options)
        return self._move_to(state, 0, [])

    def encode(self, media: Sequence[MultiModalItem]) -> list[Tensor]:
        # Only contexts of one length share a pass: padding would let a neighbour change a transcript.
        encoded: dict[MultiModalItem, Tensor] = {}
        for length in {len(item.data) for item in media}:
            alike = [item for item in media if len(item.data) == length]
            outputs = run_to_end(self._network.encode(torch.stack([item.data for item in alike]), length))
            # A view would keep its neighbours' encodings alive for as long as the slowest of them.
            encoded.update((item, outputs[n].clone() if alike[1:] else outputs[0]) for n, item in enumerate(alike))
        return [encoded[item] for item in media]

    def encode_stepwise(self, media: MultiModalItem) -> EncoderSteps:
        return (yield from self._network.encode(media.data[None], _PART_FRAMES))[0]

    def forward(self, batch: ForwardBatch) -> Tensor:
        return self._network.decode(batch, self._watch)

    def sample(self, hidden: Tensor, states: Sequence[_Listener]) -> list[StepOutput]:
        logits = self._network.logits(hidden)
        windows = [state.current()[1] for state in states]
        for row, window in zip(logits, windows, strict=True):
            if window.opened:
                self._vocabulary.restrict(row, window.tokens, window.timed)
        drawn = sample_tokens(logits, [state.sampler for state in states], self._platform)
        (logprobs,) = self._platform.download(logits.log_softmax(1))()
        return [self._advance(*each) for each in zip(states, drawn.wait(), logprobs, strict=True)]

    def _advance(self, state: _Listener, token: int, logprobs: Tensor) -> StepOutput:
        try:
            opened = state.current()[1].opened
            return self._write(state, token, float(logprobs[token])) if opened else self._begin(state, logprobs)
        except Exception as error:  # Its neighbours have moved on, so the step cannot be tried again.
            return StepOutput(failure=failure_of(error))

    def _watch(self, layer: int, span: RequestSlice, queries: Tensor, keys: Tensor) -> None:
        recording, window = span.state.current()
        if not window.opened:
            window.encoded = span.context
        if recording.options.timestamps in ("word", "cue") and (heads := self._alignment_heads.get(layer)):
            scores = torch.stack([keys[0, :, head].float() @ queries[0, -1, head].float() for head in heads])
            window.looks.setdefault(len(window.tokens), {})[layer] = scores * keys.shape[-1] ** -0.5

    def _move_to(self, state: _Listener, offset: int, items: list[OutputItem]) -> StepOutput:
        """Go on with the next window that may have speech in it."""
        assert state.recording is not None
        longest = WINDOW_SAMPLES - (language.PADDING_SAMPLES if len(state.candidates) > 1 else 0)
        while offset < len(state.recording.samples):
            end = state.ends[bisect_right(state.ends, offset)]
            samples = next_window(state.recording.samples[offset:end], longest)
            if window := self._window(state, samples, offset):
                return StepOutput(items, restart=self._start(state, window))
            offset += len(samples)
        return StepOutput(items, end="stop")

    def _window(self, state: _Listener, samples: Tensor, offset: int) -> Window | None:
        assert state.recording is not None
        recording, end = state.recording, offset + len(samples)
        probabilities = recording.speech[round(offset / FRAME) : -(-end // FRAME)].numpy()
        sounds = sounding(samples)
        evidence = speech.evidence(probabilities, sum(last - first for first, last in sounds))
        if evidence is not Evidence.STRONG and inaudible(samples):
            return None
        if evidence is Evidence.NONE and (
            steady(samples) or (len(samples) < _LEAST_UNDETECTED and recording.speech.max() >= speech.ONSET)
        ):
            return None
        timed = recording.options.timestamps != "none" or len(recording.samples) > WINDOW_SAMPLES
        if evidence is Evidence.STRONG:
            stretches = speech.stretches(probabilities)
            return Window(samples, offset, timed, state.sampling.temperature, True, evidence, stretches)
        return Window(samples, offset, timed, 0.0, True, evidence, sounds)

    def _start(self, state: _Listener, window: Window) -> TokenInputs:
        assert state.recording is not None
        vocabulary, prompt = self._vocabulary, []
        # With a prompt, Whisper is sure of the words that it makes of noise.
        if (hint := (state.recording.options.prompt or "").strip()) and window.evidence is Evidence.STRONG:
            prompt = [vocabulary.previous, *vocabulary.encode(f" {hint[-_LONGEST_HINT:]}")[1 - self._context // 2 :]]
        window.room = self._context - len(prompt) - 4
        state.window = window
        # Without a seed of the caller's, a fixed one: the same recording always gives the same transcript.
        seed = (state.sampling.seed or 0) + round(100 * window.temperature)
        state.sampler = SamplerState(replace(state.sampling, temperature=window.temperature, seed=seed))
        return TokenInputs([*prompt, vocabulary.start], context=MultiModalItem(window.context()))

    def _skip(self, state: _Listener) -> StepOutput:
        window = state.current()[1]
        return self._move_to(state, window.offset + len(window.samples), [])

    def _begin(self, state: _Listener, logprobs: Tensor) -> StepOutput:
        """What follows the start token tells the language, and whether anyone speaks."""
        vocabulary, (recording, window), candidates = self._vocabulary, state.current(), state.candidates
        may_change = len(candidates) > 1 and window.evidence is Evidence.STRONG
        parts = language.parts_of(window.samples, window.stretches) if may_change else []
        whole, of_parts = self._first_logprobs(state, logprobs, parts if len(parts) > 1 else [])
        window.opened, window.encoded, window.no_speech_prob = True, None, float(whole[vocabulary.no_speech].exp())
        if len(of_parts) and (cuts := language.changes(parts, of_parts[:, candidates].log_softmax(1).numpy())):
            state.ends = sorted({*state.ends, *(window.offset + cut for cut in cuts)})
            return self._move_to(state, window.offset, [])
        if not window.may_be_speech(float(whole[list(vocabulary.languages)].softmax(0).max())):
            return self._skip(state)
        shares = whole[candidates].log_softmax(0)
        previous = candidates.index(state.language) if state.language else None
        chosen = language.choose(shares.numpy(), previous, sum(end - start for start, end in window.stretches))
        if window.cut and shares[chosen].exp() < (_SURE_OF_SAME_LANGUAGE if chosen == previous else _SURE_OF_LANGUAGE):
            return StepOutput(restart=self._start(state, window.again(window.timed, window.temperature)))
        window.language = candidates[chosen]
        task = vocabulary.translate if recording.options.translate else vocabulary.transcribe
        rows = [window.language, task] if vocabulary.multilingual else []
        if not window.timed:
            rows.append(vocabulary.no_timestamps)
        if rows:
            return StepOutput(feed=TokenInputs(rows))
        vocabulary.restrict(logprobs, [], timed=True)
        return self._write(state, int(logprobs.argmax()), float(logprobs.log_softmax(0).max()))

    def _first_logprobs(self, state: _Listener, logprobs: Tensor, parts: list[Stretch]) -> tuple[Tensor, Tensor]:
        """For the whole window and for each of `parts`, as they are without the prompt, which would sway them."""
        recording, window = state.current()
        filled, prompted = len(window.samples) // FRAME_SAMPLES, bool(recording.options.prompt)
        frames = [slice(start // FRAME_SAMPLES, end // FRAME_SAMPLES) for start, end in parts]
        frames += [slice(filled)] * prompted
        if not frames:
            return logprobs, logprobs[None][:0]
        assert window.encoded is not None
        logits = self._network.first_logits(self._vocabulary.start, window.encoded, frames, slice(filled, None))
        (rows,) = self._platform.download(logits.log_softmax(1))()
        return rows[-1] if prompted else logprobs, rows[: len(parts)]

    def _write(self, state: _Listener, token: int, logprob: float) -> StepOutput:
        window = state.current()[1]
        window.logprob += logprob
        window.complete = token == self._vocabulary.end
        if not window.complete:
            state.sampler.accept(token)
            window.tokens.append(token)
            window.logprobs.append(logprob)
        decision = self._conclude(state) if window.complete or window.spent else StepOutput(feed=TokenInputs([token]))
        decision.generated = 1
        return decision

    def _conclude(self, state: _Listener) -> StepOutput:
        vocabulary, (recording, window) = self._vocabulary, state.current()
        text = vocabulary.decode(window.tokens)
        if window.evidence is not Evidence.STRONG and not (window.cut and window.doubtful(text)):
            if not window.proves_speech(text):
                return self._skip(state)
            window.evidence = Evidence.STRONG
            if recording.options.prompt or state.sampling.temperature:
                return StepOutput(restart=self._start(state, window.again(window.timed, state.sampling.temperature)))
        if window.silent() and not window.cut:
            return self._skip(state)
        if not (window.complete or window.cut or window.timed):
            # With timestamps, a text too long for one context is taken up where it stopped.
            return StepOutput(restart=self._start(state, window.again(True, window.temperature)))
        if window.doubtful(text) and (window.cut or window.temperature < 1):
            temperature = window.temperature if window.cut else min(1, round(window.temperature + _WARMER, 2))
            return StepOutput(restart=self._start(state, window.again(window.timed, temperature)))
        state.language = window.language
        segments, covered = window.segments(vocabulary)
        return self._move_to(state, window.offset + covered, [*segments])
