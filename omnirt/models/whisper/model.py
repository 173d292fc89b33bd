"""Whisper's decoding loop. A recording is transcribed window by window, and each attempt restarts the request's tokens.

An attempt goes through `_start_attempt`, `_detect_language`, `_accept_token` for each token, and `_finish_attempt`.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from omnirt.core.request import StepOutput
from omnirt.device.platform import KvShape, Platform
from omnirt.media.vad import VAD_FRAME_SAMPLES
from omnirt.models.common.mel import SAMPLE_RATE
from omnirt.models.whisper import language, vad
from omnirt.models.whisper.network import FRAME_SAMPLES, WhisperNetwork
from omnirt.models.whisper.pauses import WINDOW_SAMPLES, audible_spans, is_inaudible, is_steady, next_window
from omnirt.models.whisper.vad import Span, SpeechEvidence
from omnirt.models.whisper.vocabulary import Vocabulary
from omnirt.models.whisper.window import DecodingWindow
from omnirt.protocol.inputs import TranscriptionParams
from omnirt.protocol.outputs import OutputItem
from omnirt.protocol.sampling import SamplingParams
from omnirt.protocol.stage import MultiModalItem, TokenInputs
from omnirt.runner.execute import error_to_finish
from omnirt.runner.interfaces import (
    AutoregressiveModel,
    EncoderSteps,
    ForwardBatch,
    RequestSlice,
    StageInput,
    run_to_end,
)
from omnirt.runner.sampler import SamplerState, sample_tokens

_TEMPERATURE_STEP = 0.2
_FRAMES_PER_STEP = 512  # of the encoder's 1,500
# Language detection is less reliable in a short context. Below these, it is repeated in the full one.
_MIN_LANGUAGE_PROB, _MIN_SAME_LANGUAGE_PROB = 0.8, 0.5
_MIN_UNDETECTED_SAMPLES = 3 * SAMPLE_RATE  # Beside detected speech, shorter audio is not worth an encoder pass.
_MAX_PROMPT_CHARACTERS = 4096  # far more than fits in the half of the context that a prompt may use


class WhisperInput(Struct):
    """One recording to transcribe."""

    samples: Tensor  # [samples] float32
    speech_probs: Tensor  # [frames] float32: from the voice activity detector
    ends: list[int]  # of its passages, in samples. No window crosses one.
    params: TranscriptionParams = TranscriptionParams()


@dataclass(slots=True)
class _TranscriptionState:
    sampling: SamplingParams
    sampler: SamplerState
    recording: WhisperInput | None = None
    window: DecodingWindow | None = None
    ends: list[int] = field(default_factory=list)  # passage ends, and the language switches found so far
    candidates: list[int] = field(default_factory=list)  # language tokens
    language: int | None = None  # of the last window that had speech

    def current(self) -> tuple[WhisperInput, DecodingWindow]:
        assert self.recording is not None and self.window is not None
        return self.recording, self.window


class WhisperModel(AutoregressiveModel[WhisperInput, _TranscriptionState]):
    """Transcribes recordings, with language detection and temperature fallback."""

    payload_type = WhisperInput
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
        self._max_context = context
        self._alignment_heads: dict[int, list[int]] = defaultdict(list)
        for layer, head in vocabulary.alignment_heads:
            self._alignment_heads[layer].append(head)

    def open(self, sampling: SamplingParams) -> _TranscriptionState:
        return _TranscriptionState(sampling, SamplerState(sampling))

    def add_input(self, state: _TranscriptionState, update: StageInput[WhisperInput] | None) -> StepOutput:
        if update is None:
            return StepOutput()
        state.recording = update.payload
        state.ends, state.language = list(update.payload.ends), None
        state.candidates = self._vocabulary.language_candidates(update.payload.params)
        return self._next_window(state, 0, [])

    def encode(self, media: Sequence[MultiModalItem]) -> list[Tensor]:
        # Only contexts of one length share a pass: padding would let one request change another's transcript.
        encoded: dict[MultiModalItem, Tensor] = {}
        for length in {len(item.data) for item in media}:
            same_length = [item for item in media if len(item.data) == length]
            outputs = run_to_end(self._network.encode(torch.stack([item.data for item in same_length]), length))
            # A view would keep the whole batch's output alive until its slowest request ends.
            for item, output in zip(same_length, outputs, strict=True):
                encoded[item] = output.clone() if len(same_length) > 1 else output
        return [encoded[item] for item in media]

    def encode_stepwise(self, media: MultiModalItem) -> EncoderSteps:
        return (yield from self._network.encode(media.data[None], _FRAMES_PER_STEP))[0]

    def forward(self, batch: ForwardBatch) -> Tensor:
        return self._network.decode(batch, self._record_attention)

    def sample(self, hidden: Tensor, states: Sequence[_TranscriptionState]) -> list[StepOutput]:
        logits = self._network.logits(hidden)
        windows = [state.current()[1] for state in states]
        for row, window in zip(logits, windows, strict=True):
            if window.prefix_done:
                self._vocabulary.suppress_tokens(row, window.tokens, window.with_timestamps)
        sampled = sample_tokens(logits, [state.sampler for state in states], self._platform)
        (logprobs,) = self._platform.download(logits.log_softmax(1))()
        return [self._advance(*each) for each in zip(states, sampled.wait(), logprobs, strict=True)]

    def _advance(self, state: _TranscriptionState, token: int, logprobs: Tensor) -> StepOutput:
        try:
            if state.current()[1].prefix_done:
                return self._accept_token(state, token, float(logprobs[token]))
            return self._detect_language(state, logprobs)
        except Exception as error:  # Other requests in the batch have advanced, so the step cannot be retried.
            return StepOutput(failure=error_to_finish(error))

    def _record_attention(self, layer: int, request: RequestSlice, queries: Tensor, keys: Tensor) -> None:
        recording, window = request.state.current()
        if not window.prefix_done:
            window.encoded = request.context
        if recording.params.timestamps in ("word", "cue") and (heads := self._alignment_heads.get(layer)):
            scores = torch.stack([keys[0, :, head].float() @ queries[0, -1, head].float() for head in heads])
            window.attention_scores.setdefault(len(window.tokens), {})[layer] = scores * keys.shape[-1] ** -0.5

    def _next_window(self, state: _TranscriptionState, offset: int, items: list[OutputItem]) -> StepOutput:
        """Output `items`, and start on the first window from `offset` that may have speech."""
        assert state.recording is not None
        max_samples = WINDOW_SAMPLES - (language.PADDING_SAMPLES if len(state.candidates) > 1 else 0)
        while offset < len(state.recording.samples):
            end = state.ends[bisect_right(state.ends, offset)]
            samples = next_window(state.recording.samples[offset:end], max_samples)
            if window := self._make_window(state, samples, offset):
                return StepOutput(items, restart=self._start_attempt(state, window))
            offset += len(samples)
        return StepOutput(items, end="stop")

    def _make_window(self, state: _TranscriptionState, samples: Tensor, offset: int) -> DecodingWindow | None:
        """Set up the first attempt at these samples. None if they have no speech."""
        assert state.recording is not None
        recording, end = state.recording, offset + len(samples)
        probabilities = recording.speech_probs[round(offset / VAD_FRAME_SAMPLES) : -(-end // VAD_FRAME_SAMPLES)].numpy()
        audible = audible_spans(samples)
        evidence = vad.rate_evidence(probabilities, sum(last - first for first, last in audible))
        if evidence is not SpeechEvidence.STRONG and is_inaudible(samples):
            return None
        if evidence is SpeechEvidence.NONE:
            negligible = len(samples) < _MIN_UNDETECTED_SAMPLES and recording.speech_probs.max() >= vad.ONSET
            if negligible or is_steady(samples):
                return None
        with_timestamps = recording.params.timestamps != "none" or len(recording.samples) > WINDOW_SAMPLES
        if evidence is SpeechEvidence.STRONG:
            spans = vad.speech_spans(probabilities)
            return DecodingWindow(samples, offset, with_timestamps, state.sampling.temperature, True, evidence, spans)
        return DecodingWindow(samples, offset, with_timestamps, 0.0, True, evidence, audible)

    def _start_attempt(self, state: _TranscriptionState, window: DecodingWindow) -> TokenInputs:
        """Make `window` the current one, and return the prompt that restarts the request."""
        assert state.recording is not None
        vocabulary, prompt = self._vocabulary, []
        # With a prompt, Whisper is confident of the words that it hallucinates from noise.
        if (text := (state.recording.params.prompt or "").strip()) and window.evidence is SpeechEvidence.STRONG:
            token_ids = vocabulary.encode(f" {text[-_MAX_PROMPT_CHARACTERS:]}")
            prompt = [vocabulary.previous, *token_ids[1 - self._max_context // 2 :]]
        window.max_tokens = self._max_context - len(prompt) - 4  # start, language, task and no-timestamps
        state.window = window
        # The default seed is fixed, so that the same recording always gives the same transcript.
        seed = (state.sampling.seed or 0) + round(100 * window.temperature)
        state.sampler = SamplerState(replace(state.sampling, temperature=window.temperature, seed=seed))
        return TokenInputs([*prompt, vocabulary.start], context=MultiModalItem(window.encoder_input()))

    def _retry(self, state: _TranscriptionState, with_timestamps: bool, temperature: float) -> StepOutput:
        window = state.current()[1].retry(with_timestamps, temperature)
        return StepOutput(restart=self._start_attempt(state, window))

    def _skip_window(self, state: _TranscriptionState) -> StepOutput:
        window = state.current()[1]
        return self._next_window(state, window.offset + len(window.samples), [])

    def _detect_language(self, state: _TranscriptionState, logprobs: Tensor) -> StepOutput:
        """Read the language and the no-speech probability from the first step's logits, and feed the task tokens."""
        vocabulary, candidates = self._vocabulary, state.candidates
        recording, window = state.current()
        may_change = len(candidates) > 1 and window.evidence is SpeechEvidence.STRONG
        parts = language.split_spans(window.samples, window.spans) if may_change else []
        window_logprobs, part_logprobs = self._language_logprobs(state, logprobs, parts if len(parts) > 1 else [])
        window.prefix_done, window.encoded = True, None
        window.no_speech_prob = float(window_logprobs[vocabulary.no_speech].exp())
        if len(parts) > 1:
            switches = language.find_switches(parts, part_logprobs[:, candidates].log_softmax(1).numpy())
            if switches:  # Start again, with one window for each language.
                state.ends = sorted({*state.ends, *(window.offset + switch for switch in switches)})
                return self._next_window(state, window.offset, [])
        if not window.may_be_speech(float(window_logprobs[list(vocabulary.languages)].softmax(0).max())):
            return self._skip_window(state)
        language_logprobs = window_logprobs[candidates].log_softmax(0)
        previous = candidates.index(state.language) if state.language else None
        speech_samples = sum(end - start for start, end in window.spans)
        chosen = language.choose_language(language_logprobs.numpy(), previous, speech_samples)
        min_prob = _MIN_SAME_LANGUAGE_PROB if chosen == previous else _MIN_LANGUAGE_PROB
        if window.short_context and language_logprobs[chosen].exp() < min_prob:
            return self._retry(state, window.with_timestamps, window.temperature)
        window.language = candidates[chosen]
        task = vocabulary.translate if recording.params.translate else vocabulary.transcribe
        prefix = [window.language, task] if vocabulary.multilingual else []
        if not window.with_timestamps:
            prefix.append(vocabulary.no_timestamps)
        if prefix:
            return StepOutput(feed=TokenInputs(prefix))
        # An English-only model has no prefix to feed, so these logits already give the first timestamp.
        vocabulary.suppress_tokens(logprobs, [], with_timestamps=True)
        return self._accept_token(state, int(logprobs.argmax()), float(logprobs.log_softmax(0).max()))

    def _language_logprobs(
        self, state: _TranscriptionState, logprobs: Tensor, parts: list[Span]
    ) -> tuple[Tensor, Tensor]:
        """The first step's logprobs for the whole window and for each part, without the prompt, which biases them."""
        recording, window = state.current()
        filled, prompted = len(window.samples) // FRAME_SAMPLES, bool(recording.params.prompt)
        frames = [slice(start // FRAME_SAMPLES, end // FRAME_SAMPLES) for start, end in parts]
        frames += [slice(filled)] * prompted
        if not frames:
            return logprobs, logprobs[None][:0]
        assert window.encoded is not None
        logits = self._network.span_logits(self._vocabulary.start, window.encoded, frames, slice(filled, None))
        (rows,) = self._platform.download(logits.log_softmax(1))()
        return rows[-1] if prompted else logprobs, rows[: len(parts)]

    def _accept_token(self, state: _TranscriptionState, token: int, logprob: float) -> StepOutput:
        window = state.current()[1]
        window.sum_logprob += logprob
        window.complete = token == self._vocabulary.end
        if not window.complete:
            state.sampler.accept(token)
            window.tokens.append(token)
            window.logprobs.append(logprob)
        finished = window.complete or window.out_of_tokens
        output = self._finish_attempt(state) if finished else StepOutput(feed=TokenInputs([token]))
        output.generated = 1
        return output

    def _finish_attempt(self, state: _TranscriptionState) -> StepOutput:
        """Skip the window, retry it, or output its segments."""
        recording, window = state.current()
        text = self._vocabulary.decode(window.tokens)
        needs_retry = window.needs_retry(text)
        if window.short_context and needs_retry:
            return self._retry(state, window.with_timestamps, window.temperature)
        if window.evidence is not SpeechEvidence.STRONG:
            if not window.confirms_speech(text):
                return self._skip_window(state)
            window.evidence = SpeechEvidence.STRONG
            if recording.params.prompt or state.sampling.temperature:
                return self._retry(state, window.with_timestamps, state.sampling.temperature)
        if window.is_silent() and not window.short_context:
            return self._skip_window(state)
        if not (window.complete or window.short_context or window.with_timestamps):
            # With timestamps, a text too long for one context can continue in the next window.
            return self._retry(state, True, window.temperature)
        if needs_retry and window.temperature < 1:
            return self._retry(state, window.with_timestamps, min(1, round(window.temperature + _TEMPERATURE_STEP, 2)))
        state.language = window.language
        segments, covered = window.segments(self._vocabulary)
        return self._next_window(state, window.offset + covered, [*segments])
