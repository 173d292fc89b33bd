"""The WebSocket endpoint: attaches each connection to a new or resumed session, and moves events both ways."""

import asyncio
import contextlib
import secrets
import time
from dataclasses import dataclass, field
from typing import Any

from starlette.status import WS_1000_NORMAL_CLOSURE, WS_1008_POLICY_VIOLATION, WS_1013_TRY_AGAIN_LATER
from starlette.websockets import WebSocket, WebSocketDisconnect

from omnirt.compat import realtime as compat
from omnirt.engine.engine import Engine
from omnirt.engine.requests.validation import validate
from omnirt.errors import InvalidRequestError, OmnirtError, OverloadedError, UnavailableError
from omnirt.media.vad import VadModel
from omnirt.server.http.context import request_context
from omnirt.server.http.inbox import Inbox, InboxSpace
from omnirt.server.http.websocket import (
    Json,
    accept,
    encode_event,
    error_fields,
    parse_event,
    receive_message,
    server_event,
)
from omnirt.server.realtime.client_events import SessionResume, SessionUpdate
from omnirt.server.realtime.handlers import DUPLEX, GA
from omnirt.server.realtime.policies.native_duplex import NativeDuplexPolicy
from omnirt.server.realtime.policies.turn_based.policy import TurnBasedPolicy
from omnirt.server.realtime.session import Session

_FIRST_EVENT_TIMEOUT_S = 10
_CLOSE_TIMEOUT_S = 2
_DISCONNECT_ERRORS = (WebSocketDisconnect, OSError, RuntimeError)

CloseSignal = asyncio.Future[Json | None]
"""Resolving it closes a connection. Its result is the last event to send, if any."""


@dataclass(eq=False, slots=True)
class SessionHandle:
    """An open session and its current connection. A duplex session outlives a connection, and can resume on another."""

    session: Session
    token: str = field(default_factory=lambda: secrets.token_urlsafe(32))
    generation: int = 0
    close_signal: CloseSignal | None = None  # of the current connection
    tasks: list[asyncio.Task[Any]] = field(default_factory=list)
    detached_at: float | None = None

    def cancel_tasks(self) -> None:
        """Cancel the connection's tasks at once, so that it takes no event that is meant for the next connection."""
        for task in self.tasks:
            task.cancel()

    def attach(self) -> CloseSignal:
        self.close_connection(server_event("session.replaced", session_id=self.session.id))
        self.generation += 1
        self.close_signal, self.detached_at = asyncio.get_running_loop().create_future(), None
        self.session.last_event_at = time.monotonic()
        return self.close_signal

    def detach(self) -> None:
        self.close_signal, self.detached_at = None, time.monotonic()
        self.session.events.detach()

    def close_connection(self, last_event: Json | None) -> None:
        if self.close_signal and not self.close_signal.done():
            self.close_signal.set_result(last_event)


class SessionManager:
    """Admits sessions, finds them for a resume, and closes those that are idle or disconnected for too long."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._limits = engine, engine.session_settings
        self._handles: dict[str, SessionHandle] = {}
        self._reaper: asyncio.Task[None] | None = None

    def usage(self) -> Json:
        self._expire()
        return {"limit": self._engine.info.max_sessions, "active": len(self._handles)}

    def admit(self, session: Session) -> SessionHandle:
        self._expire()
        self._engine.admit_session()
        handle = self._handles[session.id] = SessionHandle(session)
        if self._reaper is None or self._reaper.done():
            self._reaper = asyncio.create_task(self._reap())
        return handle

    def find(self, session_id: str, token: str) -> SessionHandle:
        self._expire()
        if (handle := self._handles.get(session_id)) is None:
            raise InvalidRequestError("it has ended or expired; open a new one", "session_id", "session_resume_expired")
        token_matches = secrets.compare_digest(token.encode(errors="replace"), handle.token.encode())
        if not (handle.session.duplex_dialect and token_matches):
            raise InvalidRequestError("it is not this session's token", "resume_token", "invalid_resume_token")
        return handle

    def release(self, handle: SessionHandle, last_event: Json | None = None) -> None:
        if self._handles.pop(handle.session.id, None):
            self._engine.release_session()
            handle.cancel_tasks()
            handle.session.close()
            handle.close_connection(last_event)

    async def _reap(self) -> None:
        while self._handles:
            await asyncio.sleep(self._limits.reaper_interval_s)
            self._expire()

    def _expire(self) -> None:
        now = time.monotonic()
        for handle in list(self._handles.values()):
            session = handle.session
            ttl = min(filter(None, [self._limits.idle_ttl_s, session.context.config.idle_timeout_s]), default=None)
            if handle.detached_at is not None and now - handle.detached_at > self._limits.disconnect_grace_s:
                self.release(handle)
            elif ttl is not None and session.idle_s > ttl:
                error = InvalidRequestError(f"the session was idle for {ttl:g} s", code="session_expired")
                expired = server_event("session.expired", session_id=session.id, reason="idle_ttl_expired")
                self.release(
                    handle, expired if session.duplex_dialect else server_event("error", error=error_fields(error))
                )


class RealtimeEndpoint:
    def __init__(self, engine: Engine, inbox_space: InboxSpace) -> None:
        self.sessions = SessionManager(engine)
        self._engine, self._inbox_space = engine, inbox_space
        self._vad = VadModel(engine.session_settings.server_vad_model_path)

    async def serve(self, socket: WebSocket) -> None:
        await accept(socket)
        try:
            handle, first_events = await self._open(socket)
        except OmnirtError as error:
            retryable = isinstance(error, OverloadedError | UnavailableError)
            code = WS_1013_TRY_AGAIN_LATER if retryable else WS_1008_POLICY_VIOLATION
            await _close(socket, [encode_event(server_event("error", error=error_fields(error)))], code)
        except WebSocketDisconnect:
            pass
        else:
            async with contextlib.aclosing(Inbox(self._inbox_space)) as inbox:
                await self._run_connection(socket, inbox, handle, first_events)

    async def _open(self, socket: WebSocket) -> tuple[SessionHandle, list[Json]]:
        """Create or resume a session. Also return the events that the connection starts with."""
        query = socket.query_params
        duplex_dialect = compat.is_duplex(socket.url.path, query)
        client_event = (
            await _receive_first_event(socket) if duplex_dialect and compat.client_sends_first(query) else None
        )
        if client_event and client_event["type"] == "session.resume":
            return self._resume(validate(SessionResume, client_event))
        if problem := self._engine.problem:
            raise UnavailableError(problem)
        transcription_only = query.get("intent") == "transcription"
        native = duplex_dialect and self._engine.info.natively_duplex and not transcription_only
        policy = NativeDuplexPolicy if native else TurnBasedPolicy
        session = Session(self._engine, self._vad, DUPLEX if duplex_dialect else GA, policy, transcription_only)
        handle = self.sessions.admit(session)
        try:
            ignored = await session.configure(validate(SessionUpdate, client_event).session) if client_event else []
        except BaseException:
            self.sessions.release(handle)
            raise
        credentials = {"session_id": session.id, "resume_token": handle.token, "attachment_generation": 1}
        fields = compat.translate_server_event(
            "session.created", {"session": session.to_wire(), **credentials}, duplex_dialect
        )
        first_events = [server_event("session.created", **fields or {})]
        if client_event:
            session.send_updated(ignored)
        return handle, first_events

    def _resume(self, event: SessionResume) -> tuple[SessionHandle, list[Json]]:
        handle = self.sessions.find(event.session_id, event.resume_token)
        session, last_seq = handle.session, event.last_received_server_event_seq
        session.events.check_seq(last_seq)
        credentials = {"resume_token": handle.token, "attachment_generation": handle.generation + 1}
        first_events = [
            server_event("session.resumed", session_id=session.id, session=session.to_wire(), **credentials)
        ]
        handle.cancel_tasks()
        if reason := session.events.reattach(last_seq):
            first_events.append(server_event("session.resync_required", session_id=session.id, reason=reason))
        return handle, first_events

    async def _run_connection(
        self, socket: WebSocket, inbox: Inbox, handle: SessionHandle, first_events: list[Json]
    ) -> None:
        """Move events until either side ends the connection. Then close the session, or keep it for a resume."""
        session, close_signal, all_sent = handle.session, handle.attach(), False
        request_context(socket.scope).is_idle = lambda: session.idle and inbox.empty and all_sent

        async def read() -> None:
            """Read ahead of `process`, to notice a disconnect: a long recording can hold `process` for minutes."""
            with contextlib.suppress(*_DISCONNECT_ERRORS):
                await inbox.fill(socket)
            if (
                session.duplex_dialect
            ):  # The session outlives the connection, and the last event may be `session.close`.
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(inbox.join(), self._engine.session_settings.disconnect_grace_s)

        async def process() -> None:
            while not session.closing.is_set():
                await inbox.handle_next(session.receive)

        async def write() -> None:
            nonlocal all_sent
            with contextlib.suppress(*_DISCONNECT_ERRORS):
                for event in first_events:
                    await socket.send_text(encode_event(event))
                while True:
                    all_sent = True
                    text = await session.events.get()
                    all_sent = False
                    await socket.send_text(text)

        coroutines = read(), process(), write(), session.events.overflowed.wait(), session.closing.wait()
        handle.tasks = tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
        try:
            futures: list[asyncio.Future[Any]] = [close_signal, *tasks]
            await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            is_current = handle.close_signal is close_signal  # False if a resume has replaced this connection.
            overflowed = session.events.overflowed.is_set()
            session_ended = session.closing.is_set() or close_signal.done()
            last_events = session.events.drain() if is_current and session_ended else []
            if is_current and session.duplex_dialect and not (session_ended or overflowed):
                handle.detach()
            elif is_current:
                self.sessions.release(handle, _backpressure_event() if overflowed else None)
        for task in tasks:
            if task.done() and not task.cancelled():
                task.result()  # An exception must not look like a normal close.
        if close_signal.done() and (last_event := close_signal.result()):
            last_events.append(encode_event(last_event))
        await _close(socket, last_events, WS_1008_POLICY_VIOLATION if overflowed else WS_1000_NORMAL_CLOSURE)


def _backpressure_event() -> Json:
    error = InvalidRequestError("the client has stopped reading its events", code="output_backpressure")
    return server_event("error", error=error_fields(error))


async def _receive_first_event(socket: WebSocket) -> Json:
    request = request_context(socket.scope)
    request.is_idle = lambda: request.stalled_s > 0
    try:
        with request.waiting_for_client():
            text = await asyncio.wait_for(receive_message(socket), _FIRST_EVENT_TIMEOUT_S)
        event = await parse_event(text)
    except TimeoutError:
        cause = f"send session.update or session.resume within {_FIRST_EVENT_TIMEOUT_S} s"
        raise InvalidRequestError(cause, code="config_timeout") from None
    if event["type"] not in ("session.update", "session.resume"):
        raise InvalidRequestError("the first event must be session.update or session.resume", "type", "bad_event")
    return event


async def _close(socket: WebSocket, last_events: list[str], code: int) -> None:
    with contextlib.suppress(*_DISCONNECT_ERRORS, TimeoutError):
        async with asyncio.timeout(_CLOSE_TIMEOUT_S):
            for text in last_events:
                await socket.send_text(text)
            await socket.close(code)
