"""One realtime session: a bad event, an answer that is cancelled, and a spoken turn."""

import asyncio
import base64
import json
import time
from collections import defaultdict
from contextlib import suppress
from typing import Any

from websockets.asyncio.client import ClientConnection
from websockets.exceptions import WebSocketException

from benchmarks.soak.cases import Subject
from benchmarks.soak.ledger import UNCOUNTED, Check, Ending, Ledger
from benchmarks.soak.replies import Expected, Output
from omnirt.cli.bench.http_client import Endpoint

TURN = "realtime turn"
_HEARD = "conversation.item.input_audio_transcription"
_ENDINGS: dict[str, tuple[Ending, str]] = {
    "completed": ("finished", "success"),
    "incomplete": ("finished", "success"),
    "cancelled": ("left", "aborted"),
    "failed": ("failed", "error"),
}


async def hold_session(endpoint: Endpoint, ledger: Ledger, subject: Subject, leaves_after_s: float | None) -> None:
    session = _Session(ledger, subject)
    try:
        async with asyncio.timeout(endpoint.timeout_s), endpoint.realtime("any") as socket:
            with suppress(TimeoutError):
                async with asyncio.timeout(leaves_after_s):
                    await session.talk(socket)
            socket.transport.abort()
    except TimeoutError:
        ledger.fault(Check.HANG, f"{TURN}: no end within {endpoint.timeout_s:g} s")
    except (WebSocketException, OSError) as error:
        ledger.fault(Check.ONCE, f"{TURN}: the connection ended with {error!r}")
    session.close()


class _Session:
    def __init__(self, ledger: Ledger, subject: Subject) -> None:
        self._ledger, self._subject = ledger, subject
        self._responses: dict[str, Output] = defaultdict(Output)
        self._began: float | None = None  # of the request under way

    async def talk(self, socket: ClientConnection) -> None:
        self._socket, subject = socket, self._subject
        began = time.monotonic()
        if error := (await self._until("session.created", "error")).get("error"):
            full = error["code"] == "resource_exhausted"
            if not (full or self._ledger.outage_since(began)):
                self._ledger.fault(Check.GOOD, f"{TURN}: {error}")
            self._ledger.record(TURN, "overloaded" if full else "failed", [UNCOUNTED])
            await asyncio.sleep(1)
            return
        audio = {"input": {"turn_detection": None}, "output": {"voice": subject.voice}}
        await self._update(temperature=0, seed=subject.seed, max_output_tokens=subject.tokens, audio=audio)
        await self._send("input_audio_buffer.append", audio=5)
        if (error := (await self._until("error"))["error"])["type"] != "invalid_request_error":
            self._ledger.fault(Check.BAD, f"{TURN}: {error}")
        await self._interrupted()
        await self._send("input_audio_buffer.append", audio=base64.b64encode(subject.asked_pcm).decode())
        await self._request("input_audio_buffer.commit")
        heard = await self._until(f"{_HEARD}.completed", f"{_HEARD}.failed")
        status = heard["type"].rpartition(".")[2]
        self._ended(status, heard.get("error"), subject.transcript, Output(heard.get("transcript", "")))
        if status == "completed":
            await self._request("response.create")
            self._answered(await self._until("response.done"), Expected(subject.answer, subject.answer_pcm))
        await self._update()  # Whatever follows the last response's end comes before this one's answer.

    def close(self) -> None:
        if self._began is not None:
            self._ledger.record(TURN, "left", ["aborted", "success", "error", "overloaded", UNCOUNTED])
        for output in self._responses.values():
            if output.marks not in ([], ["done"]):
                self._ledger.fault(Check.ONCE, f"{TURN}: ended with {output.marks}")

    async def _interrupted(self) -> None:
        story = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Tell a story."}]}
        endless = {"conversation": "none", "input": [story], "ignore_eos": True, "max_output_tokens": 1000}
        await self._request("response.create", response=endless)
        if (event := await self._until("response.output_audio.delta", "response.done"))["type"] != "response.done":
            await self._send("response.cancel", response_id=event["response_id"])
            event = await self._until("response.done")
        self._answered(event, None)

    def _answered(self, event: dict[str, Any], expected: Expected | None) -> None:
        response = event["response"]
        error = (response["status_details"] or {}).get("error")
        self._ended(response["status"], error, expected, self._responses[response["id"]])

    def _ended(self, status: str, error: dict[str, Any] | None, expected: Expected | None, output: Output) -> None:
        assert self._began is not None
        ending, counter = _ENDINGS[status]
        if error and error["code"] == "resource_exhausted":
            ending, counter = "overloaded", "overloaded"
        if ending == "failed" and not self._ledger.outage_since(self._began):
            self._ledger.fault(Check.GOOD, f"{TURN}: {error}")
        if expected and (fault := expected.fault(output, ending == "finished")):
            self._ledger.fault(fault[0], f"{TURN}: {fault[1]}")
        self._ledger.record(TURN, ending, [counter])
        self._began = None

    async def _request(self, kind: str, **fields: object) -> None:
        self._began = time.monotonic()
        await self._send(kind, **fields)

    async def _update(self, **settings: object) -> None:
        await self._send("session.update", session={"type": "realtime", **settings})
        await self._until("session.updated")

    async def _send(self, kind: str, **fields: object) -> None:
        await self._socket.send(json.dumps({"type": kind, **fields}))

    async def _until(self, *kinds: str) -> dict[str, Any]:
        while True:
            event: dict[str, Any] = json.loads(await self._socket.recv())
            match event["type"]:
                case "response.output_audio.delta":
                    self._responses[event["response_id"]].add(audio=event["delta"])
                case "response.output_audio_transcript.delta":
                    self._responses[event["response_id"]].add(text=event["delta"])
                case "response.done":
                    self._responses[event["response"]["id"]].marks.append("done")
            if event["type"] in kinds:
                return event
