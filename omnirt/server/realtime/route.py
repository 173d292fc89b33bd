"""A connection's life: the opening, events in both directions, and what its end means for the session."""

import asyncio
import contextlib
from typing import Any

from starlette.websockets import WebSocket, WebSocketDisconnect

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
    receive_text,
    server_event,
)
from omnirt.server.realtime.client_events import SessionResume, SessionUpdate
from omnirt.server.realtime.dialect import GA
from omnirt.server.realtime.duplex import DUPLEX
from omnirt.server.realtime.native import NativePolicy
from omnirt.server.realtime.registry import Farewell, Registry, Slot
from omnirt.server.realtime.session import Session
from omnirt.server.realtime.turn_based import TurnBasedPolicy

_OPENING_S, _PARTING_S = 10, 2
_NORMAL, _REFUSED, _TRY_LATER = 1000, 1008, 1013
_YES = ("1", "true")
_GONE = (WebSocketDisconnect, OSError, RuntimeError)


class Realtime:
    def __init__(self, engine: Engine, inbox_space: InboxSpace) -> None:
        self.registry = Registry(engine)
        self._engine, self._inbox_space = engine, inbox_space
        self._vad = VadModel(engine.session_settings.server_vad_model_path)

    async def serve(self, socket: WebSocket) -> None:
        await accept(socket)
        try:
            slot, greeting = await self._open(socket)
        except OmnirtError as error:
            code = _TRY_LATER if isinstance(error, OverloadedError | UnavailableError) else _REFUSED
            await _part(socket, [encode_event(server_event("error", error=error_fields(error)))], code)
        except WebSocketDisconnect:
            pass
        else:
            async with contextlib.aclosing(Inbox(self._inbox_space)) as inbox:
                await self._attend(socket, inbox, slot, slot.attach(), greeting)

    async def _open(self, socket: WebSocket) -> tuple[Slot, list[Json]]:
        query = socket.query_params
        extended = query.get("duplex", "").lower() in _YES or socket.url.path.endswith("/duplex")
        waits = "model" not in query or query.get("autostart") == "0" or query.get("resume", "").lower() in _YES
        first = await _first_event(socket) if extended and waits else None
        if first and first["type"] == "session.resume":
            return self._resume(validate(SessionResume, first))
        if problem := self._engine.problem:
            raise UnavailableError(problem)
        transcribing = query.get("intent") == "transcription"
        native = extended and self._engine.info.natively_duplex and not transcribing
        policy = NativePolicy if native else TurnBasedPolicy
        session = Session(self._engine, self._vad, DUPLEX if extended else GA, policy, transcribing)
        slot = self.registry.admit(session)
        try:
            ignored = await session.configure(validate(SessionUpdate, first).session) if first else []
        except BaseException:
            self.registry.release(slot)
            raise
        credentials = {"session_id": session.id, "resume_token": slot.token, "attachment_generation": 1}
        greeting = [server_event("session.created", session=session.shown(), **(credentials if extended else {}))]
        if first:
            session.announce_update(ignored)
        return slot, greeting

    def _resume(self, event: SessionResume) -> tuple[Slot, list[Json]]:
        slot, received = self.registry.find(event.session_id, event.resume_token), event.last_received_server_event_seq
        session = slot.session
        session.outbox.check_number(received)
        credentials = {"resume_token": slot.token, "attachment_generation": slot.generation + 1}
        greeting = [server_event("session.resumed", session_id=session.id, session=session.shown(), **credentials)]
        slot.stop_traffic()
        if reason := session.outbox.reattach(received):
            greeting.append(server_event("session.resync_required", session_id=session.id, reason=reason))
        return slot, greeting

    async def _attend(
        self, socket: WebSocket, inbox: Inbox, slot: Slot, farewell: Farewell, greeting: list[Json]
    ) -> None:
        session, all_sent = slot.session, False
        request_context(socket.scope).is_idle = lambda: session.idle and inbox.empty and all_sent

        async def read() -> None:
            """Ahead of `act`, which a long recording can hold for minutes after its sender has gone."""
            with contextlib.suppress(*_GONE):
                await inbox.fill(socket)
            if session.extended:  # It outlives the connection, and its last event may be `session.close`.
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(inbox.join(), self._engine.session_settings.disconnect_grace_s)

        async def act() -> None:
            while not session.closing.is_set():
                await inbox.handle_next(session.receive)

        async def write() -> None:
            nonlocal all_sent
            with contextlib.suppress(*_GONE):
                for event in greeting:
                    await socket.send_text(encode_event(event))
                while True:
                    all_sent = True
                    text = await session.outbox.next()
                    all_sent = False
                    await socket.send_text(text)

        works = read(), act(), write(), session.outbox.overflowed.wait(), session.closing.wait()
        slot.traffic = traffic = [asyncio.create_task(work) for work in works]
        try:
            endings: list[asyncio.Future[Any]] = [farewell, *traffic]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in traffic:
                task.cancel()
            current, overflowed = slot.farewell is farewell, session.outbox.overflowed.is_set()
            over = session.closing.is_set() or farewell.done()
            rest = session.outbox.rest() if current and over else []
            if current and session.extended and not (over or overflowed):
                slot.detach()
            elif current:
                self.registry.release(slot, _too_slow() if overflowed else None)
        for task in traffic:
            if task.done() and not task.cancelled():
                task.result()  # A fault must not pass for a normal close.
        if farewell.done() and (last := farewell.result()):
            rest.append(encode_event(last))
        await _part(socket, rest, _REFUSED if overflowed else _NORMAL)


def _too_slow() -> Json:
    error = InvalidRequestError("the client has stopped reading its events", code="output_backpressure")
    return server_event("error", error=error_fields(error))


async def _first_event(socket: WebSocket) -> Json:
    exchange = request_context(socket.scope)
    exchange.is_idle = lambda: exchange.stalled_s > 0
    try:
        with exchange.waiting_for_client():
            text = await asyncio.wait_for(receive_text(socket), _OPENING_S)
        event = await parse_event(text)
    except TimeoutError:
        cause = f"send session.update or session.resume within {_OPENING_S} s"
        raise InvalidRequestError(cause, code="config_timeout") from None
    if event["type"] not in ("session.update", "session.resume"):
        raise InvalidRequestError("the first event is session.update or session.resume", "type", "bad_event")
    return event


async def _part(socket: WebSocket, last_events: list[str], code: int) -> None:
    with contextlib.suppress(*_GONE, TimeoutError):
        async with asyncio.timeout(_PARTING_S):
            for text in last_events:
                await socket.send_text(text)
            await socket.close(code)
