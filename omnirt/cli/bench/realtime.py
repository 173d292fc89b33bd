"""The client of the realtime workload. It sends audio into a session and plays the replies, both in real time."""

import asyncio
import base64
import json
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from omnirt.cli.bench.http_client import Endpoint, HttpResponse
from omnirt.cli.bench.responses import PCM_BYTES_PER_SECOND, RequestResult, describe_http_error, error_message
from omnirt.errors import ConfigError, InvalidRequestError
from omnirt.media.audio import decode_audio
from omnirt.media.protocol import DecodeAudio

_FRAME_S = 0.02
_SILENCE = bytes(round(PCM_BYTES_PER_SECOND * _FRAME_S))
_SETTLE_S = 0.5  # after a question, for the server to detect its last word
_NO_SPEECH_TIMEOUT_S = 10.0  # after a question, for the server to detect any speech in it


class RealtimeClientError(Exception):
    """The session cannot go on."""


def _raise_on_error(event: dict[str, Any], what: str = "error in the session") -> None:
    if event["type"] == "error":
        raise RealtimeClientError(f"{what}: {event['error'].get('code')}: {error_message(event)}")


class TurnTimer:
    """Times one turn from its events. If a pause in the question starts a reply, only the last reply counts."""

    def __init__(self) -> None:
        self.outcome = RequestResult()
        self.speech_detected = False
        self.answered = False
        self.played_at = 0.0  # when playback reaches the end of the audio so far
        self._question_ended_at: float | None = None
        self._response_id: str | None = None

    def restart(self, ended_at: float | None) -> None:
        """Forget any reply so far. `ended_at` is when the question ended, or None while it goes on."""
        self.outcome = RequestResult()
        self.speech_detected, self.answered = True, False
        self.played_at = 0.0
        self._question_ended_at, self._response_id = ended_at, None

    def add(self, now: float, event: dict[str, Any]) -> None:
        _raise_on_error(event)
        kind = event["type"]
        if kind == "input_audio_buffer.speech_started":
            self.restart(None)
        elif kind == "input_audio_buffer.speech_stopped":
            self.restart(now)
        elif self._question_ended_at is None:
            return
        elif kind == "response.created":
            self._response_id = event["response"]["id"]
        elif kind == "response.done" and event["response"]["id"] == self._response_id:
            self._finish(event["response"])
        elif event.get("response_id") != self._response_id:
            return
        elif kind == "response.output_audio.delta" and (audio := base64.b64decode(event["delta"])):
            duration = len(audio) / PCM_BYTES_PER_SECOND
            self.outcome.audio.append((now - self._question_ended_at, duration))
            self.played_at = max(self.played_at, now) + duration
        elif kind == "response.output_audio_transcript.delta":
            self.outcome.text_chunks += 1
            if self.outcome.first_token_s is None:
                self.outcome.first_token_s = now - self._question_ended_at

    def _finish(self, response: dict[str, Any]) -> None:
        self.answered = True
        usage = response.get("usage") or {}
        self.outcome.prompt_tokens, self.outcome.output_tokens = usage.get("input_tokens"), usage.get("output_tokens")
        if response["status"] not in ("completed", "incomplete"):
            details = error_message(response.get("status_details"))
            self.outcome.failure = f"the reply ended as {response['status']}: {details}"
        elif not self.outcome.audio:
            self.outcome.failure = "the reply held no audio"


async def run_session(
    endpoint: Endpoint, model: str, session: dict[str, object], questions: Sequence[bytes], *, commits: bool
) -> list[RequestResult]:
    """Ask each question (24 kHz PCM) in one session. An error that ends the session fails every remaining turn."""
    outcomes: list[RequestResult] = []
    try:
        async with endpoint.realtime(model) as socket:
            client = _RealtimeClient(socket, commits)
            async with asyncio.timeout(endpoint.timeout_s):
                await client.open(session)
            for number, question in enumerate(questions, 1):
                async with asyncio.timeout(endpoint.timeout_s):
                    outcomes.append(await client.ask(question, play_reply=number < len(questions)))
        return outcomes
    except RealtimeClientError as error:
        failure = str(error)
    except InvalidStatus as error:
        reply = HttpResponse(error.response.status_code, pieces=[(0, bytes(error.response.body))])
        failure = f"session refused: {describe_http_error(reply) or error}"
    except TimeoutError:
        failure = f"no complete turn within {endpoint.timeout_s:g} s"
    except (WebSocketException, OSError) as error:
        failure = f"the connection failed: {error}"
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        failure = f"an event could not be read: {error!r}"
    return outcomes + [RequestResult(failure) for _ in questions[len(outcomes) :]]


class _RealtimeClient:
    def __init__(self, socket: ClientConnection, commits: bool) -> None:
        self._socket = socket
        self._commits = commits
        self._turn = TurnTimer()
        self._clock = 0.0  # the end of the last frame

    async def open(self, session: dict[str, object]) -> None:
        await self._expect("session.created")
        await self._send("session.update", session=session)
        await self._expect("session.updated")
        self._clock = time.perf_counter()

    async def ask(self, question: bytes, play_reply: bool) -> RequestResult:
        turn = self._turn = TurnTimer()
        for at in range(0, len(question), len(_SILENCE)):
            await self._send_frame(question[at : at + len(_SILENCE)])
        ended = self._clock
        if self._commits:
            turn.restart(time.perf_counter())
            await self._send("input_audio_buffer.commit")
            await self._send("response.create")
        while not turn.answered or self._clock < max(ended + _SETTLE_S, turn.played_at if play_reply else 0):
            if not turn.speech_detected and self._clock > ended + _NO_SPEECH_TIMEOUT_S:
                return RequestResult("the server detected no speech in --audio")
            await self._send_frame(_SILENCE, muted=self._commits)
        return turn.outcome

    async def _send_frame(self, audio: bytes, muted: bool = False) -> None:
        """Read events for as long as a microphone takes to record `audio`, then send it."""
        self._clock += len(audio) / PCM_BYTES_PER_SECOND
        with suppress(TimeoutError):
            async with asyncio.timeout(self._clock - time.perf_counter()):
                while True:
                    message = await self._socket.recv()
                    self._turn.add(time.perf_counter(), json.loads(message))
        if not muted:
            await self._send("input_audio_buffer.append", audio=base64.b64encode(audio).decode())

    async def _expect(self, kind: str) -> None:
        while (event := json.loads(await self._socket.recv()))["type"] != kind:
            _raise_on_error(event, "session refused")

    async def _send(self, kind: str, **fields: object) -> None:
        with suppress(ConnectionClosed):  # The next read says so, after any event that gives the reason.
            await self._socket.send(json.dumps({"type": kind, **fields}))


def to_pcm(file: bytes) -> bytes:
    """Decode any audio file to 24 kHz 16-bit mono PCM."""
    try:
        samples = decode_audio(file, DecodeAudio(PCM_BYTES_PER_SECOND // 2, max_seconds=3600))
    except InvalidRequestError as error:
        raise ConfigError(f"--audio: {error}") from None
    return (samples * 32767).round().astype("<i2").tobytes()
