"""Transcripts of what a session's user says."""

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
from omnirt.server.realtime.context import NO_TRANSCRIPTS, SessionContext
from omnirt.server.realtime.items import Item
from omnirt.server.realtime.reading import to_sound

_TRANSCRIPTION = "conversation.item.input_audio_transcription"
_TELLS_LANGUAGE_S = 1.5  # A word or two would be heard twice to find its language, and often in the wrong one.

Recognition = asyncio.Task[str | Exception]


class Transcriber:
    """A cascade's chat model reads the transcripts, so its answer waits for them. Beside a model that takes audio they
    are for the client alone: they are made only if it asks, and nothing waits for them."""

    def __init__(self, call: SessionContext, on_transcript: Callable[[Item], None] = lambda item: None) -> None:
        """`on_transcript` is told when one that the chat model reads has come, or has failed."""
        self._call, self._on_transcript = call, on_transcript
        self._limits = call.engine.session_settings
        self._for_model = not call.engine.info.end_to_end
        self._one_at_a_time = contextlib.nullcontext() if self._for_model else asyncio.Lock()
        self._early: Recognition | None = None
        self._pending: dict[asyncio.Task[None], int] = {}  # with the bytes of audio that each counts for
        self._language: str | None = None  # of the last turn that was long enough to tell

    @property
    def wanted(self) -> bool:
        return self._for_model or self._call.settings.audio.input.transcription is not None

    @property
    def busy(self) -> bool:
        return bool(self._pending)

    async def room(self) -> None:
        """A client that is too many turns ahead is not read until the model has caught up."""
        while self._for_model and len(self._pending) >= self._limits.max_pending_turns_per_session:
            await asyncio.wait(self._pending, return_when=asyncio.FIRST_COMPLETED)

    def start_early(self, samples: Samples) -> None:
        """On a turn that may be over."""
        self.drop_early()
        if self.wanted:
            self._early = self._recognise(samples)

    def drop_early(self) -> None:
        if self._early is not None:
            self._early.cancel()
            self._early = None

    def end_turn(self, item: Item, samples: Samples) -> None:
        """Fill in the transcript of a turn, whose audio is its last part."""
        if self.wanted:
            early, self._early = self._early, None
            self._follow(item, len(item.shown["content"]) - 1, early or self._recognise(samples), samples)
        self.drop_early()

    def transcribe(self, item: Item, place: int, samples: Samples) -> None:
        """Fill in the transcript of an item's audio part."""
        if self.wanted:
            self._follow(item, place, self._recognise(samples), samples)

    def _recognise(self, samples: Samples) -> Recognition:
        options = self._call.settings.listening()
        behind = not self._for_model and sum(self._pending.values()) > self._limits.max_pending_input_bytes_per_session

        async def run() -> str | Exception:
            if not len(samples):
                return ""
            if "transcription" not in self._call.engine.info.tasks:
                return InvalidRequestError(NO_TRANSCRIPTS, code="unsupported")
            if behind:
                return OverloadedError("too much audio already waits for its transcript, so this turn gets none")
            try:
                async with self._one_at_a_time:
                    return await self._text(samples, options)
            except Exception as error:
                return error

        return self._call.spawn(run())

    async def _text(self, samples: Samples, options: TranscriptionParams) -> str:
        engine, sound = self._call.engine, to_sound(self._call, samples)
        brief = len(samples) < _TELLS_LANGUAGE_S * VAD_SAMPLE_RATE
        if brief and self._language and not (options.language or options.languages):
            options = replace(options, language=self._language)
        if self._for_model or self._call.settings.type == "transcription":
            events = engine.transcribe(sound, options, {}, live=True)
        else:  # As live work, it would take turns with the answer's own steps.
            events = engine.transcribe(sound, options, {}, already_admitted=True)
        transcript = to_transcript([event async for event in events])
        if not brief:
            self._language = transcript.language or self._language
        return transcript.text

    def _follow(self, item: Item, place: int, recognition: Recognition, samples: Samples) -> None:
        call, seconds = self._call, len(samples) / VAD_SAMPLE_RATE

        async def follow() -> None:
            result, about = await recognition, {"item_id": item.id, "content_index": place}
            del self._pending[task]
            if isinstance(result, Exception):
                call.outbox.send(f"{_TRANSCRIPTION}.failed", error=error_fields(result), **about)
            else:
                item.shown["content"][place]["transcript"] = result
                if call.settings.audio.input.transcription is not None:
                    usage = {"type": "duration", "seconds": seconds}
                    call.outbox.send(f"{_TRANSCRIPTION}.delta", delta=result, **about)
                    call.outbox.send(f"{_TRANSCRIPTION}.completed", transcript=result, usage=usage, **about)
            if self._for_model:
                item.failure = result if isinstance(result, Exception) else item.failure
                item.untranscribed.discard(place)
                self._on_transcript(item)

        task = call.spawn(follow())
        self._pending[task] = (
            max(len(samples), VAD_SAMPLE_RATE) * samples.itemsize
        )  # At least a second, to bound their number.
        if self._for_model:
            item.untranscribed.add(place)
            item.transcribing.append(task)
