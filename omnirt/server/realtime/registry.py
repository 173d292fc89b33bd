"""The open sessions: which connection each is on, and when one has been idle or away too long."""

import asyncio
import secrets
import time
from dataclasses import dataclass, field
from typing import Any

from omnirt.engine.engine import Engine
from omnirt.errors import InvalidRequestError
from omnirt.server.http.websocket import Json, error_fields, server_event
from omnirt.server.realtime.session import Session

Farewell = asyncio.Future[Json | None]
"""Ends a connection, with its last event if it has one."""


@dataclass(eq=False, slots=True)
class Slot:
    session: Session
    token: str = field(default_factory=lambda: secrets.token_urlsafe(32))
    generation: int = 0
    farewell: Farewell | None = None  # of its connection
    traffic: list[asyncio.Task[Any]] = field(default_factory=list)
    left_at: float | None = None

    def stop_traffic(self) -> None:
        """At once, so that the old connection takes no event that is meant for the new one."""
        for task in self.traffic:
            task.cancel()

    def attach(self) -> Farewell:
        self.dismiss(server_event("session.replaced", session_id=self.session.id))
        self.generation += 1
        self.farewell, self.left_at = asyncio.get_running_loop().create_future(), None
        self.session.last_heard = time.monotonic()
        return self.farewell

    def detach(self) -> None:
        self.farewell, self.left_at = None, time.monotonic()
        self.session.outbox.detach()

    def dismiss(self, last_event: Json | None) -> None:
        if self.farewell and not self.farewell.done():
            self.farewell.set_result(last_event)


class Registry:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._limits = engine, engine.session_settings
        self._slots: dict[str, Slot] = {}
        self._reaper: asyncio.Task[None] | None = None

    def usage(self) -> Json:
        self._expire()
        return {"limit": self._engine.info.max_sessions, "active": len(self._slots)}

    def admit(self, session: Session) -> Slot:
        self._expire()
        self._engine.admit_session()
        slot = self._slots[session.id] = Slot(session)
        if self._reaper is None or self._reaper.done():
            self._reaper = asyncio.create_task(self._reap())
        return slot

    def find(self, session_id: str, token: str) -> Slot:
        self._expire()
        if (slot := self._slots.get(session_id)) is None:
            raise InvalidRequestError("it has ended or expired; open a new one", "session_id", "session_resume_expired")
        if not (slot.session.extended and secrets.compare_digest(token.encode(errors="replace"), slot.token.encode())):
            raise InvalidRequestError("it is not this session's", "resume_token", "invalid_resume_token")
        return slot

    def release(self, slot: Slot, last_event: Json | None = None) -> None:
        if self._slots.pop(slot.session.id, None):
            self._engine.release_session()
            slot.stop_traffic()
            slot.session.close()
            slot.dismiss(last_event)

    async def _reap(self) -> None:
        while self._slots:
            await asyncio.sleep(self._limits.reaper_interval_s)
            self._expire()

    def _expire(self) -> None:
        now = time.monotonic()
        for slot in list(self._slots.values()):
            session = slot.session
            ttl = min(filter(None, [self._limits.idle_ttl_s, session.call.settings.idle_timeout_s]), default=None)
            if slot.left_at is not None and now - slot.left_at > self._limits.disconnect_grace_s:
                self.release(slot)
            elif ttl is not None and session.idle_s > ttl:
                error = InvalidRequestError(f"the session was idle for {ttl:g} s", code="session_expired")
                expired = server_event("session.expired", session_id=session.id, reason="idle_ttl_expired")
                self.release(slot, expired if session.extended else server_event("error", error=error_fields(error)))
