"""One caller of the realtime workload, who speaks into a session and listens, both in real time."""

import asyncio
import base64
import json
import time
from collections.abc import Sequence
from contextlib import suppress

from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from omnirt.cli.bench.outcome import PCM_BYTES_PER_SECOND, Outcome, refusal
from omnirt.cli.bench.turn import CallError, Turn, check
from omnirt.cli.bench.wire import Endpoint, Reply

_FRAME_S = 0.02
_SILENCE = bytes(round(PCM_BYTES_PER_SECOND * _FRAME_S))
# After a question: the time for the server to notice its last word, and the time after which it has noticed none.
_SETTLE_S, _UNHEARD_S = 0.5, 10.0


async def call(
    endpoint: Endpoint, model: str, session: dict[str, object], questions: Sequence[bytes], *, commits: bool
) -> list[Outcome]:
    """An outcome for each question, which is 24 kHz PCM. What ends the session fails every turn that is left."""
    outcomes: list[Outcome] = []
    try:
        async with endpoint.realtime(model) as socket:
            caller = _Caller(socket, commits)
            async with asyncio.timeout(endpoint.timeout_s):
                await caller.open(session)
            for left, question in zip(reversed(range(len(questions))), questions, strict=True):
                async with asyncio.timeout(endpoint.timeout_s):
                    outcomes.append(await caller.ask(question, listen=bool(left)))
        return outcomes
    except CallError as error:
        failure = str(error)
    except InvalidStatus as error:
        reply = Reply(error.response.status_code, pieces=[(0, bytes(error.response.body))])
        failure = f"session refused: {refusal(reply) or error}"
    except TimeoutError:
        failure = f"no complete turn within {endpoint.timeout_s:g} s"
    except (WebSocketException, OSError) as error:
        failure = f"the connection failed: {error}"
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        failure = f"an event could not be read: {error!r}"
    return outcomes + [Outcome(failure) for _ in questions[len(outcomes) :]]


class _Caller:
    def __init__(self, socket: ClientConnection, commits: bool) -> None:
        self._socket = socket
        self._commits = commits
        self._turn = Turn()
        self._clock = 0.0  # the end of the last frame

    async def open(self, session: dict[str, object]) -> None:
        await self._expect("session.created")
        await self._send("session.update", session=session)
        await self._expect("session.updated")
        self._clock = time.perf_counter()

    async def ask(self, question: bytes, listen: bool) -> Outcome:
        turn = self._turn = Turn()
        for at in range(0, len(question), len(_SILENCE)):
            await self._frame(question[at : at + len(_SILENCE)])
        ended = self._clock
        if self._commits:
            turn.asked(time.perf_counter())
            await self._send("input_audio_buffer.commit")
            await self._send("response.create")
        while not turn.answered or self._clock < max(ended + _SETTLE_S, turn.played_at if listen else 0):
            if not turn.heard and self._clock > ended + _UNHEARD_S:
                return Outcome("the server heard no speech in --audio")
            await self._frame(_SILENCE, muted=self._commits)
        return turn.outcome

    async def _frame(self, sound: bytes, muted: bool = False) -> None:
        """Read events for as long as a microphone takes to record `sound`, then send it."""
        self._clock += len(sound) / PCM_BYTES_PER_SECOND
        with suppress(TimeoutError):
            async with asyncio.timeout(self._clock - time.perf_counter()):
                while True:
                    message = await self._socket.recv()
                    self._turn.add(time.perf_counter(), json.loads(message))
        if not muted:
            await self._send("input_audio_buffer.append", audio=base64.b64encode(sound).decode())

    async def _expect(self, kind: str) -> None:
        while (event := json.loads(await self._socket.recv()))["type"] != kind:
            check(event, "session refused")

    async def _send(self, kind: str, **fields: object) -> None:
        with suppress(ConnectionClosed):  # The next read says so, after any event that gives the reason.
            await self._socket.send(json.dumps({"type": kind, **fields}))
