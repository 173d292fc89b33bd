"""The client events that `?duplex=1` adds."""

from omnirt.errors import InvalidRequestError
from omnirt.server.realtime import client_events as events
from omnirt.server.realtime.dialect import GA
from omnirt.server.realtime.session import Dialect, Session

_LONGEST_TEXT = 2**16


async def _acknowledge(session: Session, event: events.PlaybackAck) -> None:
    call, last = session.call, session.turns.responses.last
    item_id = event.item_id or f"item_{event.response_id or (last.id if last else '')}"
    item = call.history.find(item_id)
    if item.speech is None:
        raise InvalidRequestError(f"{item_id} is not a spoken answer", "item_id", "bad_event")
    if last is None or item is not last.message:
        raise InvalidRequestError("a later response has used this answer already", code="playback_ack_too_late")
    played_ms = min(event.played_ms if event.committed_ms is None else event.committed_ms, item.speech.duration_ms)
    committed_ms = item.speech.acknowledged_ms = round(played_ms)
    ended = item.shown["status"] != "in_progress"
    if ended and (last.silenced or call.settings.playback_commit_policy == "ack_only"):
        item.cut(committed_ms)
        session.turns.answer_revised(item)
    playback = {"sent_ms": round(item.speech.duration_ms), "committed_ms": committed_ms}
    fields = {"played_ms": round(event.played_ms), "committed_ms": committed_ms, "history_committed": ended}
    call.extension("playback.acknowledged", response_id=last.id, item_id=item.id, playback=playback, **fields)


async def _barge_in(session: Session, event: events.Bare) -> None:
    responses = session.turns.responses
    if responses.active:
        responses.cancel("turn_detected")
    elif responses.last and not responses.last.silenced:
        session.turns.stop_playing(responses.last)


async def _cancel_input(session: Session, event: events.Bare) -> None:
    session.clear_audio()
    session.turns.cancel_input()
    session.turns.responses.cancel("client_cancelled")


async def _append_text(session: Session, event: events.TextAppend) -> None:
    if len(session.call.draft.text) + len(event.text) > _LONGEST_TEXT:
        cause = f"a turn may hold {_LONGEST_TEXT} characters; commit it first"
        raise InvalidRequestError(cause, "text", "input_backpressure")
    session.call.draft.text += event.text


async def _signal(session: Session, event: events.TurnSignal) -> None:
    if event.event in ("barge_in", "input.cancel"):
        await DUPLEX.handlers[event.event][1](session, events.Bare())
    elif event.event == "response.cancel":
        session.turns.responses.cancel("client_cancelled")
    state = "speaking" if session.turns.responses.active else "listening"
    session.outbox.send("turn.event", session_id=session.id, event=event.event, turn_state=state)


async def _heartbeat(session: Session, event: events.Bare) -> None:
    session.outbox.send("session.heartbeat_ack", session_id=session.id)


async def _acknowledge_events(session: Session, event: events.EventAck) -> None:
    session.outbox.check_number(event.server_event_seq)
    session.outbox.acknowledge(event.server_event_seq)


async def _close(session: Session, event: events.Bare) -> None:
    session.turns.cancel_input()
    session.turns.responses.cancel("client_cancelled")
    session.call.end("client_close")


async def _resume(session: Session, event: events.Bare) -> None:
    raise InvalidRequestError("session.resume can only be a connection's first event", code="bad_event")


DUPLEX = Dialect(
    {
        **GA.handlers,
        "playback.ack": (events.PlaybackAck, _acknowledge),
        "barge_in": (events.Bare, _barge_in),
        "input.cancel": (events.Bare, _cancel_input),
        "input.text.append": (events.TextAppend, _append_text),
        "turn.signal": (events.TurnSignal, _signal),
        "session.heartbeat": (events.Bare, _heartbeat),
        "session.event_ack": (events.EventAck, _acknowledge_events),
        "session.close": (events.Bare, _close),
        "session.resume": (events.Bare, _resume),
    },
    extended=True,
)
