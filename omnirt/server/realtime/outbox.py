"""A session's events on their way out: bounded, and for a session that can resume, numbered and kept for replay."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

from omnirt.config.schema import SessionSettings
from omnirt.errors import InvalidRequestError
from omnirt.server.http.websocket import encode_event, error_fields, server_event

_COMFORTABLE_BYTES = 2**20  # Beyond this a response waits for its listener.
_LARGEST_BACKLOG = 8 * 2**20


@dataclass(slots=True)
class _Entry:
    text: str
    sound_of: str | None  # the response whose audio it carries
    number: int = 0
    sent_at: float = 0.0


class Outbox:
    def __init__(self, limits: SessionSettings, numbered: bool) -> None:
        self.overflowed = asyncio.Event()
        self._limits, self._numbered = limits, numbered
        self._attached = True
        self._unsent: deque[_Entry] = deque()
        self._journal: deque[_Entry] = deque()
        self._unsent_bytes = self._journal_bytes = self._sent = 0
        self._lost = 0, "journal_gap"  # the last event that cannot be replayed, and why
        self._filled, self._roomy = asyncio.Event(), asyncio.Event()

    def send(self, kind: str, **fields: Any) -> None:
        replayed = self._limits.resume_replay_max_bytes_per_session if self._numbered else 0
        if self._unsent_bytes > _LARGEST_BACKLOG + replayed:
            self.overflowed.set()
            return
        sound_of = fields["response_id"] if kind == "response.output_audio.delta" else None
        self._unsent.append(entry := _Entry(encode_event(server_event(kind, **fields)), sound_of))
        self._unsent_bytes += len(entry.text)
        self._filled.set()
        if not self._attached:
            self.detach()

    def send_error(self, error: Exception, event_id: object = None) -> None:
        self.send("error", error=error_fields(error, event_id))

    async def room(self) -> None:
        while self._unsent_bytes > _COMFORTABLE_BYTES:
            self._roomy.clear()
            await self._roomy.wait()

    async def next(self) -> str:
        while not self._unsent:
            self._filled.clear()
            await self._filled.wait()
        return self._take()

    def rest(self) -> list[str]:
        return [self._take() for _ in range(len(self._unsent))]

    def drop_sound(self, response_id: str) -> int:
        """Take back a response's audio, and return how many of its events had not left yet."""
        unsent = len(self._unsent)
        self._unsent = deque(entry for entry in self._unsent if entry.sound_of != response_id)
        self._journal = deque(entry for entry in self._journal if entry.sound_of != response_id)
        self._unsent_bytes = sum(len(entry.text) for entry in self._unsent)
        self._journal_bytes = sum(len(entry.text) for entry in self._journal)
        self._roomy.set()
        return unsent - len(self._unsent)

    def detach(self) -> None:
        """Until the client is back, events go to the journal alone."""
        self._attached = False
        self.rest()

    def check_number(self, received: int) -> None:
        if received > self._sent:
            raise InvalidRequestError(f"only {self._sent} events were sent", code="session_resume_conflict")

    def reattach(self, received: int) -> str | None:
        """Queue again what came after event number `received`; or return why some of that is gone."""
        self.detach()
        self._trim()
        self._attached = True
        if received < self._lost[0]:
            return self._lost[1]
        self._unsent.extend(entry for entry in self._journal if entry.number > received)
        self._unsent_bytes = sum(len(entry.text) for entry in self._unsent)
        return None

    def acknowledge(self, received: int) -> None:
        while self._journal and self._journal[0].number <= received:
            self._forget("journal_gap")

    def _take(self) -> str:
        entry = self._unsent.popleft()
        self._unsent_bytes -= len(entry.text)
        self._roomy.set()
        if self._numbered and not entry.number:  # Numbered as it leaves, so that audio taken back leaves no gap.
            self._sent = entry.number = self._sent + 1
            entry.text, entry.sent_at = f'{entry.text[:-1]},"server_event_seq":{entry.number}}}', time.monotonic()
            self._journal.append(entry)
            self._journal_bytes += len(entry.text)
            self._trim()
        return entry.text

    def _trim(self) -> None:
        while self._journal_bytes > self._limits.resume_replay_max_bytes_per_session:
            self._forget("journal_overflow")
        while self._journal and time.monotonic() - self._journal[0].sent_at > self._limits.resume_replay_ttl_s:
            self._forget("journal_gap")

    def _forget(self, reason: str) -> None:
        entry = self._journal.popleft()
        self._journal_bytes -= len(entry.text)
        self._lost = entry.number, reason
