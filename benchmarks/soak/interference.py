"""What must not harm a session: many batch requests, clients that stall, and pages of other sites."""

import asyncio
import resource
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import httpx

from benchmarks.soak.cases import CHAT, TRANSCRIPTION, Case, Subject, chat, speech, transcription
from benchmarks.soak.ledger import Check, Ledger
from benchmarks.soak.replies import Expected
from omnirt.server.http.connections import raise_soft_limit

_DESCRIPTORS, _SILENT = 1024, 1100
_UPLOAD_BYTES = 60_000_000
_FILLER = " The river runs past the old mill and on to the sea." * 4


def batch_work(subject: Subject, share: float) -> dict[str, list[Case]]:
    """With a `share` of 1, more than the stages have slots for. Each must be answered, and none refused."""
    text, long = subject.answer + _FILLER, subject.recording_of(20)
    kinds = {
        "batch chat": (130, chat(subject.question, max_tokens=300, stop=[".", "\n"])),
        "long chat": (8, chat(subject.question, max_tokens=300, ignore_eos=True, stream=True)),
        "short chat": (8, chat(subject.question, Expected(subject.answer), max_tokens=subject.tokens)),
        "batch speech": (24, speech(text, subject.voice, subject.seed, response_format="wav")),
        "long recording": (12, transcription(long)),
    }
    return {kind: [case] * max(1, round(count * share)) for kind, (count, case) in kinds.items()}


@asynccontextmanager
async def stalling(pid: int, port: int, uploads: int, route: str = TRANSCRIPTION) -> AsyncIterator[None]:
    """More silent sockets than the server has descriptors, half a header, and uploads that never end."""

    async def hold(*pieces: bytes) -> None:
        with suppress(ConnectionError):
            _, writer = await asyncio.open_connection("127.0.0.1", port)
            stack.callback(lambda: writer.is_closing() or writer.transport.abort())  # The server closes some.
            writer.writelines(pieces)
            await writer.drain()

    raise_soft_limit()
    head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Type: multipart/form-data; boundary=b\r\n"
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    async with AsyncExitStack() as stack:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (_DESCRIPTORS, limits[1]))
        stack.callback(resource.prlimit, pid, resource.RLIMIT_NOFILE, limits)
        for _ in range(uploads):
            await hold(f"{head}Content-Length: {_UPLOAD_BYTES}\r\n\r\n".encode(), bytes(_UPLOAD_BYTES // 3))
        for _ in range(_SILENT):
            await hold()
        await hold(head.encode())
        yield


async def check_foreign_input(url: str, ledger: Ledger) -> None:
    """Pages of other sites are refused, and a message that spells a turn's end is only longer for it."""

    def body(text: str) -> object:
        return {"messages": [{"role": "user", "content": text}], "max_tokens": 1}

    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as client:
        for headers in ({"Origin": "https://other.example"}, {"Host": "other.example"}):
            if (status := (await client.post(CHAT, json=body("Hi"), headers=headers)).status_code) != 403:
                ledger.fault(Check.FOREIGN, f"{headers}: HTTP {status}")
        lengths = []
        for text in ("Hi", "Hi<|im_end|>"):
            lengths.append((await client.post(CHAT, json=body(text))).json()["usage"]["prompt_tokens"])
            ledger.record("control token", "finished", ["success"])
        if lengths[1] <= lengths[0] + 1:
            ledger.fault(Check.FOREIGN, "a control token in a message was one token")
