"""The queue of server events for one client."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

from omnirt.compat import realtime as compat
from omnirt.config.schema import SessionSettings
from omnirt.errors import InvalidRequestError
from omnirt.server.http.websocket import encode_event, error_fields, server_event

_HIGH_WATER_BYTES = 2**20  # Above this, a response waits for the client to read.
_MAX_BACKLOG_BYTES = 8 * 2**20  # Above this, the client is disconnected.


@dataclass(slots=True)
class _Entry:
    text: str
    response_id: str | None  # set for an audio delta
    seq: int = 0
    sent_at: float = 0.0


class ServerEventQueue:
    """A bounded queue that also translates events into the client's dialect.

    In a duplex session, events get a sequence number and stay in a journal, from which a resume replays them.
    """

    def __init__(self, limits: SessionSettings, duplex_dialect: bool) -> None:
        self.overflowed = asyncio.Event()
        self._limits, self._duplex = limits, duplex_dialect
        self._attached = True
        self._unsent: deque[_Entry] = deque()
        self._journal: deque[_Entry] = deque()
        self._unsent_bytes = self._journal_bytes = self._last_seq = 0
        self._evicted = 0, "journal_gap"  # the last event that has left the journal, and the reason
        self._has_events, self._has_room = asyncio.Event(), asyncio.Event()

    def send(self, kind: str, **fields: Any) -> None:
        translated = compat.translate_server_event(kind, fields, self._duplex)
        if translated is None:
            return
        replay_bytes = self._limits.resume_replay_max_bytes_per_session if self._duplex else 0
        if self._unsent_bytes > _MAX_BACKLOG_BYTES + replay_bytes:
            self.overflowed.set()
            return
        response_id = fields["response_id"] if kind == "response.output_audio.delta" else None
        entry = _Entry(encode_event(server_event(kind, **translated)), response_id)
        self._unsent.append(entry)
        self._unsent_bytes += len(entry.text)
        self._has_events.set()
        if not self._attached:
            self.detach()

    def send_error(self, error: Exception, event_id: object = None) -> None:
        self.send("error", error=error_fields(error, event_id))

    async def wait_for_capacity(self) -> None:
        while self._unsent_bytes > _HIGH_WATER_BYTES:
            self._has_room.clear()
            await self._has_room.wait()

    async def get(self) -> str:
        while not self._unsent:
            self._has_events.clear()
            await self._has_events.wait()
        return self._pop()

    def drain(self) -> list[str]:
        return [self._pop() for _ in range(len(self._unsent))]

    def drop_audio(self, response_id: str) -> int:
        """Remove a response's audio from the queue and the journal. Return how many deltas had not been sent."""
        unsent = len(self._unsent)
        self._unsent = deque(entry for entry in self._unsent if entry.response_id != response_id)
        self._journal = deque(entry for entry in self._journal if entry.response_id != response_id)
        self._unsent_bytes = sum(len(entry.text) for entry in self._unsent)
        self._journal_bytes = sum(len(entry.text) for entry in self._journal)
        self._has_room.set()
        return unsent - len(self._unsent)

    def detach(self) -> None:
        """Send events only to the journal until the client resumes."""
        self._attached = False
        self.drain()

    def check_seq(self, last_seq: int) -> None:
        if last_seq > self._last_seq:
            raise InvalidRequestError(f"only {self._last_seq} events were sent", code="session_resume_conflict")

    def reattach(self, last_seq: int) -> str | None:
        """Queue the events after `last_seq` again. If some of them are gone, return the reason instead."""
        self.detach()
        self._trim_journal()
        self._attached = True
        if last_seq < self._evicted[0]:
            return self._evicted[1]
        self._unsent.extend(entry for entry in self._journal if entry.seq > last_seq)
        self._unsent_bytes = sum(len(entry.text) for entry in self._unsent)
        return None

    def acknowledge(self, last_seq: int) -> None:
        while self._journal and self._journal[0].seq <= last_seq:
            self._evict_oldest("journal_gap")

    def _pop(self) -> str:
        entry = self._unsent.popleft()
        self._unsent_bytes -= len(entry.text)
        self._has_room.set()
        if self._duplex and not entry.seq:  # Numbered as it leaves, so that dropped audio leaves no gap.
            self._last_seq = entry.seq = self._last_seq + 1
            entry.text = f'{entry.text[:-1]},"server_event_seq":{entry.seq}}}'
            entry.sent_at = time.monotonic()
            self._journal.append(entry)
            self._journal_bytes += len(entry.text)
            self._trim_journal()
        return entry.text

    def _trim_journal(self) -> None:
        while self._journal_bytes > self._limits.resume_replay_max_bytes_per_session:
            self._evict_oldest("journal_overflow")
        while self._journal and time.monotonic() - self._journal[0].sent_at > self._limits.resume_replay_ttl_s:
            self._evict_oldest("journal_gap")

    def _evict_oldest(self, reason: str) -> None:
        entry = self._journal.popleft()
        self._journal_bytes -= len(entry.text)
        self._evicted = entry.seq, reason
