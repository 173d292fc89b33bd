"""WebSocket /v1/audio/speech/stream: speech for text that arrives in pieces."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel
from starlette.types import Message
from starlette.websockets import WebSocket, WebSocketDisconnect

from omnirt.engine.engine import Engine
from omnirt.engine.outputs import Done
from omnirt.engine.requests.validation import validate
from omnirt.errors import InvalidRequestError, OmnirtError
from omnirt.protocol.inputs import ReferenceAudio, SpeechOptions
from omnirt.protocol.outputs import AudioChunk
from omnirt.server.http.context import request_context
from omnirt.server.http.inbox import Inbox, InboxSpace
from omnirt.server.http.responses import status_and_body, truncate_names
from omnirt.server.http.websocket import Json, accept, encode_event, parse_event
from omnirt.server.routes.audio_output import AudioOutput, AudioStream
from omnirt.server.routes.speech import SpeechFields
from omnirt.text.segmenter import Granularity, SentenceSplitter
from omnirt.text.speech_cleanup import has_ssml, without_markup

_MAX_QUEUED_SENTENCES = 16  # as a limit on characters: this many of the longest
_MAX_QUEUED_RECORDINGS = 8  # of cloned voices
_SEND_TIMEOUT_S = 60.0


class _ConfigEvent(SpeechFields):
    type: str
    stream_audio: bool = False
    split_granularity: Granularity = "none"
    word_timestamps: Literal[False] | None = None


class _TextEvent(BaseModel):
    text: str


@dataclass(frozen=True, slots=True)
class _Settings:
    options: SpeechOptions
    output: AudioOutput
    streamed: bool
    ignored: list[str]


@dataclass(frozen=True, slots=True)
class _Sentence:
    text: str
    settings: _Settings


class _EndOfUtterance:
    text = " "  # It counts as a character, so that ends cannot pile up without limit.


class SentenceQueue:
    """Turns a client's events into sentences, each with the settings that were in force when it arrived."""

    def __init__(self, engine: Engine, max_characters: int) -> None:
        self.closed = False
        self._engine = engine
        self._max_characters = max_characters
        self._settings: _Settings | None = None
        self._splitter = SentenceSplitter("none")
        self._in_utterance = False
        self._items: deque[_Sentence | _EndOfUtterance] = deque()
        self._characters = 0

    @property
    def idle(self) -> bool:
        return not (self._in_utterance or self._items)

    async def apply(self, event: Json) -> None:
        """Apply one event. A rejected event changes nothing."""
        if self.closed:
            raise InvalidRequestError("no event may follow session.close", code="bad_event")
        match event["type"]:
            case "session.config":
                await self._configure(validate(_ConfigEvent, event))
            case "input.text":
                self._add_text(validate(_TextEvent, event).text)
            case "input.done":
                self._end_utterance()
            case "session.close":
                self.closed = True
            case other:
                known = "session.config, input.text, input.done and session.close"
                raise InvalidRequestError(f"{other[:100]!r} is not one of {known}", "type", "unknown_event")

    def take(self) -> _Sentence | _EndOfUtterance | None:
        while self._items:
            item = self._items.popleft()
            self._characters -= len(item.text)
            # Skip a sentence with nothing to say. SSML is passed on for the engine to reject.
            if type(item) is _EndOfUtterance or has_ssml(item.text) or any(map(str.isalnum, without_markup(item.text))):
                return item
        return None

    async def _configure(self, config: _ConfigEvent) -> None:
        if self._in_utterance:
            raise InvalidRequestError("an utterance is in progress; send input.done first", code="bad_event")
        options, output = config.to_options(), config.audio_output("pcm" if config.stream_audio else "wav")
        if not isinstance(options.voice, str):
            waiting = (item.settings.options.voice for item in self._items if isinstance(item, _Sentence))
            if len({id(voice) for voice in waiting if isinstance(voice, ReferenceAudio)}) >= _MAX_QUEUED_RECORDINGS:
                cause = f"text in {_MAX_QUEUED_RECORDINGS} cloned voices may wait to be spoken; wait for audio"
                raise InvalidRequestError(cause, code="input_backpressure")
        options = await self._engine.validate_speech(options)
        ignored = config.ignored_fields(self._engine.info)
        language = await self._engine.voice_language(options.voice) if isinstance(options.voice, str) else None
        self._settings = _Settings(options, output, config.stream_audio, truncate_names(ignored))
        self._splitter = SentenceSplitter(config.split_granularity, language)

    def _add_text(self, text: str) -> None:
        settings = self._check_room(len(self._splitter.buffer) + len(text))
        self._in_utterance |= bool(text)
        self._enqueue(*(_Sentence(piece, settings) for piece in self._splitter.write(text)))

    def _end_utterance(self) -> None:
        settings = self._check_room(0)
        self._in_utterance = False
        self._enqueue(*(_Sentence(piece, settings) for piece in self._splitter.end()), _EndOfUtterance())

    def _check_room(self, characters: int) -> _Settings:
        if self._settings is None:
            raise InvalidRequestError("send a valid session.config first", code="bad_event")
        if self._characters + characters > self._max_characters:
            cause = f"at most {self._max_characters} characters may wait to be spoken; send less, or wait for audio"
            raise InvalidRequestError(cause, code="input_backpressure")
        return self._settings

    def _enqueue(self, *items: _Sentence | _EndOfUtterance) -> None:
        self._items += items
        self._characters += sum(len(item.text) for item in items)


async def stream_speech(engine: Engine, inbox_space: InboxSpace, socket: WebSocket) -> None:
    await accept(socket)
    async with aclosing(Inbox(inbox_space)) as inbox:
        connection = _SpeechConnection(engine, socket, inbox)
        loops = inbox.fill(socket), connection.handle_events(), connection.send_speech()
        tasks = [asyncio.create_task(loop) for loop in loops]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            results = await asyncio.gather(*tasks, return_exceptions=True)
    for result in results:
        if isinstance(result, Exception) and not isinstance(result, WebSocketDisconnect):
            raise result


class _SpeechConnection:
    def __init__(self, engine: Engine, socket: WebSocket, inbox: Inbox) -> None:
        self._engine = engine
        self._socket, self._inbox = socket, inbox
        self._queue = SentenceQueue(engine, _MAX_QUEUED_SENTENCES * engine.limits.max_speech_characters)
        self._idle_s = engine.session_settings.idle_ttl_s
        self._event_handled = asyncio.Event()
        self._context = request_context(socket.scope)
        self._context.is_idle = lambda: self._context.stalled_s > 0 and self._queue.idle and inbox.empty

    async def handle_events(self) -> None:
        while True:
            await self._inbox.handle_next(self._apply)

    async def _apply(self, text: str | bytes) -> None:
        try:
            await self._queue.apply(await parse_event(text))
        except OmnirtError as error:
            await self._send_error(error)
        self._event_handled.set()

    async def send_speech(self) -> None:
        utterance = sentences = sent = 0
        while True:
            if isinstance(item := self._queue.take(), _Sentence):
                # A client whose first sentence was rejected gets no priority over a new one.
                indices = {"utterance_index": utterance, "sentence_index": sentences}
                sent += await self._send_sentence(item, indices, mid_utterance=sent > 0)
                sentences += 1
            elif item:
                await self._send_event("session.done", utterance_index=utterance, total_sentences=sentences)
                utterance, sentences, sent = utterance + 1, 0, 0
            elif self._queue.closed or not await self._wait_for_event():
                return await self._send({"type": "websocket.close", "code": 1000})

    async def _wait_for_event(self) -> bool:
        self._event_handled.clear()
        with suppress(TimeoutError), self._context.waiting_for_client():
            return await asyncio.wait_for(self._event_handled.wait(), self._idle_s)
        await self._send_error(InvalidRequestError(f"no event came for {self._idle_s:g} s", code="idle_timeout"))
        return False

    async def _send_sentence(self, sentence: _Sentence, indices: dict[str, int], mid_utterance: bool) -> int:
        """Send one sentence's audio between its two events, and return the audio's size in bytes."""
        output, ignored = sentence.settings.output, sentence.settings.ignored
        sent, reason = 0, "error"
        fields = {"sentence_text": sentence.text, "format": output.format, "sample_rate": output.rate}
        await self._send_event("audio.start", **indices, **fields, **({"ignored": ignored} if ignored else {}))
        try:
            async with aclosing(self._synthesize(sentence, mid_utterance)) as frames:
                async for frame in frames:
                    if isinstance(frame, Done):
                        reason = frame.reason
                    else:
                        await self._send({"type": "websocket.send", "bytes": frame})
                        sent += len(frame)
        except OmnirtError as error:
            await self._send_error(error)
        failed = reason == "error"
        await self._send_event("audio.done", **indices, total_bytes=sent, error=failed, finish_reason=reason)
        return sent

    async def _synthesize(self, sentence: _Sentence, mid_utterance: bool) -> AsyncGenerator[bytes | Done, None]:
        settings, output = sentence.settings, sentence.settings.output
        playback_speed = output.speed if settings.streamed else None
        audio, chunks = AudioStream(output), []
        events = self._engine.speak(sentence.text, settings.options, settings.streamed, playback_speed, mid_utterance)
        async with aclosing(events):
            async for item in events:
                if settings.streamed and isinstance(item, AudioChunk | Done):
                    for piece in await audio.push(item):
                        yield piece
                elif isinstance(item, AudioChunk):
                    chunks.append(item)
                elif isinstance(item, Done):
                    yield await output.encode(chunks)
                if isinstance(item, Done):
                    yield item

    async def _send_error(self, error: Exception) -> None:
        body = status_and_body(error)[1]
        await self._send_event("error", message=body["error"]["message"], **body)

    async def _send_event(self, kind: str, **fields: object) -> None:
        await self._send({"type": "websocket.send", "text": encode_event({"type": kind, **fields})})

    async def _send(self, message: Message) -> None:
        try:
            async with asyncio.timeout(min(_SEND_TIMEOUT_S, self._idle_s or _SEND_TIMEOUT_S)):
                await self._socket.send(message)
        except (TimeoutError, RuntimeError):  # A socket that is already closing raises the second.
            raise WebSocketDisconnect(1006) from None
