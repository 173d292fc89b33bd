"""Transcribes the user's audio, and sends the `input_audio_transcription` events."""

import asyncio
import contextlib
from collections.abc import Callable

from msgspec.structs import replace

from omnirt.engine.outputs import to_transcript
from omnirt.errors import InvalidRequestError, OverloadedError
from omnirt.media.protocol import Samples
from omnirt.media.vad import VAD_SAMPLE_RATE
from omnirt.protocol.inputs import TranscriptionParams
from omnirt.server.http.websocket import error_fields
from omnirt.server.realtime.config import NO_TRANSCRIPTS
from omnirt.server.realtime.context import SessionContext
from omnirt.server.realtime.conversation import ConversationItem
from omnirt.server.realtime.input_parsing import to_audio_input
from omnirt.server.realtime.turn_detection import SpeechPaused, SpeechResumed

_EVENT_PREFIX = "conversation.item.input_audio_transcription"
# Language detection costs a second pass and is often wrong on a word or two, so shorter turns reuse the last language.
_MIN_LANGUAGE_DETECTION_S = 1.5

_TranscriptTask = asyncio.Task[str | Exception]


class InputTranscriber:
    """Runs speech recognition on user turns. In a cascade the response waits for it, as the chat model needs the text.

    If the model takes audio, transcripts are only for the client: it must request them, and nothing waits for them.
    """

    def __init__(
        self, context: SessionContext, on_transcript: Callable[[ConversationItem], None] = lambda item: None
    ) -> None:
        """`on_transcript` is called when a transcript that the chat model needs has arrived or failed."""
        self._context, self._on_transcript = context, on_transcript
        self._limits = context.engine.session_settings
        self._for_model = not context.engine.info.end_to_end
        self._lock = contextlib.nullcontext() if self._for_model else asyncio.Lock()
        self._speculative: _TranscriptTask | None = None
        self._pending: dict[asyncio.Task[None], int] = {}  # the bytes of audio that each task counts for
        self._language: str | None = None  # of the last turn that was long enough to detect it

    @property
    def enabled(self) -> bool:
        return self._for_model or self._context.config.audio.input.transcription is not None

    @property
    def busy(self) -> bool:
        return bool(self._pending)

    async def wait_for_capacity(self) -> None:
        """Wait while too many turns lack a transcript. The client is not read meanwhile."""
        while self._for_model and len(self._pending) >= self._limits.max_pending_turns_per_session:
            await asyncio.wait(self._pending, return_when=asyncio.FIRST_COMPLETED)

    def speculate(self, event: SpeechPaused | SpeechResumed) -> None:
        """Start transcribing at a pause, since the turn may be over. `end_turn` uses the result if it is."""
        self.cancel_speculative()
        if isinstance(event, SpeechPaused) and self.enabled:
            self._speculative = self._start(event.samples)

    def cancel_speculative(self) -> None:
        if self._speculative is not None:
            self._speculative.cancel()
            self._speculative = None

    def end_turn(self, item: ConversationItem, samples: Samples) -> None:
        """Fill in the transcript of a turn, whose audio is its last part."""
        if self.enabled:
            speculative, self._speculative = self._speculative, None
            self._publish_later(item, len(item.wire["content"]) - 1, speculative or self._start(samples), samples)
        self.cancel_speculative()

    def transcribe(self, item: ConversationItem, index: int, samples: Samples) -> None:
        """Fill in the transcript of an item's audio part."""
        if self.enabled:
            self._publish_later(item, index, self._start(samples), samples)

    def _start(self, samples: Samples) -> _TranscriptTask:
        options = self._context.config.transcription_params()
        backlog_full = sum(self._pending.values()) > self._limits.max_pending_input_bytes_per_session

        async def run() -> str | Exception:
            if not len(samples):
                return ""
            if "transcription" not in self._context.engine.info.tasks:
                return InvalidRequestError(NO_TRANSCRIPTS, code="unsupported")
            if backlog_full and not self._for_model:
                return OverloadedError("too much audio already waits for its transcript, so this turn gets none")
            try:
                async with self._lock:
                    return await self._run_model(samples, options)
            except Exception as error:
                return error

        return self._context.spawn(run())

    async def _run_model(self, samples: Samples, options: TranscriptionParams) -> str:
        engine, audio = self._context.engine, to_audio_input(self._context, samples)
        is_short = len(samples) < _MIN_LANGUAGE_DETECTION_S * VAD_SAMPLE_RATE
        if is_short and self._language and not (options.language or options.languages):
            options = replace(options, language=self._language)
        if self._for_model or self._context.config.type == "transcription":
            events = engine.transcribe(audio, options, {}, live=True)
        else:  # As live work, it would compete with the response's own steps.
            events = engine.transcribe(audio, options, {}, already_admitted=True)
        transcript = to_transcript([event async for event in events])
        if not is_short:
            self._language = transcript.language or self._language
        return transcript.text

    def _publish_later(self, item: ConversationItem, index: int, transcript: _TranscriptTask, samples: Samples) -> None:
        context, seconds = self._context, len(samples) / VAD_SAMPLE_RATE

        async def publish() -> None:
            result, ids = await transcript, {"item_id": item.id, "content_index": index}
            del self._pending[task]
            if isinstance(result, Exception):
                context.events.send(f"{_EVENT_PREFIX}.failed", error=error_fields(result), **ids)
            else:
                item.wire["content"][index]["transcript"] = result
                if context.config.audio.input.transcription is not None:
                    usage = {"type": "duration", "seconds": seconds}
                    context.events.send(f"{_EVENT_PREFIX}.delta", delta=result, **ids)
                    context.events.send(f"{_EVENT_PREFIX}.completed", transcript=result, usage=usage, **ids)
            if self._for_model:
                item.transcription_error = result if isinstance(result, Exception) else item.transcription_error
                item.untranscribed.discard(index)
                self._on_transcript(item)

        task = context.spawn(publish())
        # A turn counts as at least one second, which bounds the number of tasks.
        self._pending[task] = max(len(samples), VAD_SAMPLE_RATE) * samples.itemsize
        if self._for_model:
            item.untranscribed.add(index)
            item.transcription_tasks.append(task)
