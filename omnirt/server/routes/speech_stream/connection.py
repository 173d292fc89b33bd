"""One connection: tasks that read events and act on them, beside one that speaks."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from starlette.types import Message
from starlette.websockets import WebSocket, WebSocketDisconnect

from omnirt.engine.engine import Engine
from omnirt.engine.outputs import Done
from omnirt.errors import InvalidRequestError, OmnirtError
from omnirt.protocol.outputs import AudioChunk
from omnirt.server.http.context import request_context
from omnirt.server.http.errors import describe
from omnirt.server.http.inbox import Inbox, InboxSpace
from omnirt.server.http.websocket import accept, encode_event, parse_event
from omnirt.server.routes.audio_output import AudioStream
from omnirt.server.routes.speech_stream.script import Script, Sentence

_BACKLOG = 16  # times the longest sentence
_STALL_S = 60.0


async def speech_stream(engine: Engine, inbox_space: InboxSpace, socket: WebSocket) -> None:
    await accept(socket)
    async with aclosing(Inbox(inbox_space)) as inbox:
        connection = _Connection(engine, socket, inbox)
        tasks = [asyncio.create_task(work) for work in (inbox.fill(socket), connection.act(), connection.speak())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            endings = await asyncio.gather(*tasks, return_exceptions=True)
    for ending in endings:
        if isinstance(ending, Exception) and not isinstance(ending, WebSocketDisconnect):
            raise ending


class _Connection:
    def __init__(self, engine: Engine, socket: WebSocket, inbox: Inbox) -> None:
        self._engine = engine
        self._socket, self._inbox = socket, inbox
        self._script = Script(engine, _BACKLOG * engine.limits.max_speech_characters)
        self._idle_s = engine.session_settings.idle_ttl_s
        self._event_came = asyncio.Event()
        self._exchange = request_context(socket.scope)
        self._exchange.is_idle = lambda: self._exchange.stalled_s > 0 and self._script.idle and inbox.empty

    async def act(self) -> None:
        while True:
            await self._inbox.handle_next(self._apply)

    async def _apply(self, text: str | bytes) -> None:
        try:
            await self._script.apply(await parse_event(text))
        except OmnirtError as error:
            await self._send_error(error)
        self._event_came.set()

    async def speak(self) -> None:
        utterance = sentences = sent = 0
        while True:
            if isinstance(cue := self._script.take(), Sentence):
                # A listener who was refused its first sentence has no more claim to a place than a new one.
                sent += await self._say(cue, continues=sent > 0, utterance_index=utterance, sentence_index=sentences)
                sentences += 1
            elif cue:
                await self._send_event("session.done", utterance_index=utterance, total_sentences=sentences)
                utterance, sentences, sent = utterance + 1, 0, 0
            elif self._script.closed or not await self._wait_for_event():
                return await self._send({"type": "websocket.close", "code": 1000})

    async def _wait_for_event(self) -> bool:
        self._event_came.clear()
        with suppress(TimeoutError), self._exchange.waiting_for_client():
            return await asyncio.wait_for(self._event_came.wait(), self._idle_s)
        await self._send_error(InvalidRequestError(f"no event came for {self._idle_s:g} s", code="idle_timeout"))
        return False

    async def _say(self, sentence: Sentence, continues: bool, **place: int) -> int:
        """It returns the bytes of audio that were sent."""
        output, ignored, sent, reason = sentence.delivery.output, sentence.delivery.ignored, 0, "error"
        fields = {"sentence_text": sentence.text, "format": output.format, "sample_rate": output.rate}
        await self._send_event("audio.start", **place, **fields, **({"ignored": ignored} if ignored else {}))
        try:
            async with aclosing(self._audio(sentence, continues)) as frames:
                async for frame in frames:
                    if isinstance(frame, Done):
                        reason = frame.reason
                    else:
                        await self._send({"type": "websocket.send", "bytes": frame})
                        sent += len(frame)
        except OmnirtError as error:
            await self._send_error(error)
        await self._send_event("audio.done", **place, total_bytes=sent, error=reason == "error", finish_reason=reason)
        return sent

    async def _audio(self, sentence: Sentence, continues: bool) -> AsyncGenerator[bytes | Done, None]:
        delivery, output = sentence.delivery, sentence.delivery.output
        playback_speed = output.speed if delivery.streamed else None
        audio, held = AudioStream(output), []
        events = self._engine.speak(sentence.text, delivery.options, delivery.streamed, playback_speed, continues)
        async with aclosing(events):
            async for item in events:
                if delivery.streamed and isinstance(item, AudioChunk | Done):
                    for piece in await (audio.push(item) if isinstance(item, AudioChunk) else audio.finish()):
                        yield piece
                elif isinstance(item, AudioChunk):
                    held.append(item)
                elif isinstance(item, Done):
                    yield await output.file(held)
                if isinstance(item, Done):
                    yield item

    async def _send_error(self, error: Exception) -> None:
        body = describe(error)[1]
        await self._send_event("error", message=body["error"]["message"], **body)

    async def _send_event(self, kind: str, **fields: object) -> None:
        await self._send({"type": "websocket.send", "text": encode_event({"type": kind, **fields})})

    async def _send(self, message: Message) -> None:
        try:
            async with asyncio.timeout(min(_STALL_S, self._idle_s or _STALL_S)):
                await self._socket.send(message)
        except (TimeoutError, RuntimeError):  # The second is how a socket that is already closing refuses.
            raise WebSocketDisconnect(1006) from None
