"""The handler of each client event, for OpenAI's GA dialect and for vLLM-Omni's duplex dialect, which extends it."""

from contextlib import suppress

from omnirt.compat import realtime as compat
from omnirt.errors import InvalidRequestError
from omnirt.server.realtime import client_events as events
from omnirt.server.realtime.session import Dialect, Session

_MAX_TURN_CHARACTERS = 2**16


async def _update_session(session: Session, event: events.SessionUpdate) -> None:
    session.send_updated(await session.configure(event.session))


async def _commit_audio(session: Session, event: events.NoFields) -> None:
    await session.flush_audio()
    await session.policy.commit()


async def _clear_audio(session: Session, event: events.NoFields) -> None:
    session.clear_audio()
    session.policy.clear()


async def _create_item(session: Session, event: events.ItemCreate) -> None:
    await session.policy.add_item(event)


async def _retrieve_item(session: Session, event: events.ItemEvent) -> None:
    item = session.context.history.find(event.item_id, code="item_retrieve_invalid_item_id")
    session.events.send("conversation.item.retrieved", item=item.wire)


async def _delete_item(session: Session, event: events.ItemEvent) -> None:
    item = session.context.history.find(event.item_id)
    session.context.history.remove([item])
    session.events.send("conversation.item.deleted", item_id=event.item_id)
    session.policy.item_deleted(item)


async def _truncate_item(session: Session, event: events.ItemTruncate) -> None:
    item, responses = session.context.history.find(event.item_id), session.policy.responses
    if item.alignment is None or event.content_index:
        raise InvalidRequestError("only assistant audio, at content_index 0, can be truncated", "item_id", "bad_event")
    if event.audio_end_ms > item.alignment.duration_ms + 1:
        raise InvalidRequestError(f"the audio lasts {item.alignment.duration_ms:.0f} ms", "audio_end_ms", "bad_event")
    item.alignment.acknowledged_ms = int(event.audio_end_ms)
    if (last := responses.last) and last.message is item:
        if last is responses.active:
            responses.cancel("client_cancelled")
        last.stop_playback()
    session.policy.truncate(item, event.audio_end_ms)


async def _create_response(session: Session, event: events.ResponseCreate) -> None:
    await session.policy.create_response(event.response or events.ResponseOptions())


async def _cancel_response(session: Session, event: events.ResponseCancel) -> None:
    active = session.policy.responses.active
    if active is None or event.response_id not in (None, active.id):
        # LiveKit recognises this harmless race by the first two words, and reports any other error.
        cause = "Cancellation failed: no such response is in progress"
        raise InvalidRequestError(cause, code="response_cancel_not_active")
    session.policy.responses.cancel("client_cancelled")


async def _clear_output_audio(session: Session, event: events.NoFields) -> None:
    responses = session.policy.responses
    if (last := responses.last) is None:
        raise InvalidRequestError("there has been no response", code="response_not_active")
    if last is responses.active:
        responses.cancel("client_cancelled")
    else:
        session.policy.stop_playing(last)
    session.events.send("output_audio_buffer.cleared", response_id=last.id)


GA = Dialect(
    {
        "session.update": (events.SessionUpdate, _update_session),
        "input_audio_buffer.append": (events.AudioAppend, Session.append_audio),
        "input_audio_buffer.commit": (events.NoFields, _commit_audio),
        "input_audio_buffer.clear": (events.NoFields, _clear_audio),
        "conversation.item.create": (events.ItemCreate, _create_item),
        "conversation.item.retrieve": (events.ItemEvent, _retrieve_item),
        "conversation.item.truncate": (events.ItemTruncate, _truncate_item),
        "conversation.item.delete": (events.ItemEvent, _delete_item),
        "response.create": (events.ResponseCreate, _create_response),
        "response.cancel": (events.ResponseCancel, _cancel_response),
        "output_audio_buffer.clear": (events.NoFields, _clear_output_audio),
    },
)


async def _acknowledge_playback(session: Session, event: events.PlaybackAck) -> None:
    context, last = session.context, session.policy.responses.last
    item_id = event.item_id or f"item_{event.response_id or (last.id if last else '')}"
    item = context.history.find(item_id)
    if item.alignment is None:
        raise InvalidRequestError(f"{item_id} has no assistant audio", "item_id", "bad_event")
    if last is None or item is not last.message:
        raise InvalidRequestError("a later response already has this item in its prompt", code="playback_ack_too_late")
    played_ms = min(event.played_ms if event.committed_ms is None else event.committed_ms, item.alignment.duration_ms)
    committed_ms = item.alignment.acknowledged_ms = round(played_ms)
    ended = item.wire["status"] != "in_progress"
    if ended and (last.playback_stopped or context.config.playback_commit_policy == "ack_only"):
        item.truncate(committed_ms)
        session.policy.item_truncated(item)
    playback = {"sent_ms": round(item.alignment.duration_ms), "committed_ms": committed_ms}
    fields = {"played_ms": round(event.played_ms), "committed_ms": committed_ms, "history_committed": ended}
    context.events.send("playback.acknowledged", response_id=last.id, item_id=item.id, playback=playback, **fields)


async def _barge_in(session: Session, event: events.NoFields) -> None:
    responses = session.policy.responses
    if responses.active:
        responses.cancel("turn_detected")
    elif responses.last and not responses.last.playback_stopped:
        session.policy.stop_playing(responses.last)


async def _cancel_input(session: Session, event: events.NoFields) -> None:
    session.clear_audio()
    session.policy.cancel_input()
    session.policy.responses.cancel("client_cancelled")


async def _append_text(session: Session, event: events.TextAppend) -> None:
    if len(session.context.pending_input.text) + len(event.text) > _MAX_TURN_CHARACTERS:
        cause = f"a turn may hold {_MAX_TURN_CHARACTERS} characters; commit it first"
        raise InvalidRequestError(cause, "text", "input_backpressure")
    session.context.pending_input.text += event.text


async def _signal_turn(session: Session, event: events.TurnSignal) -> None:
    if event.event in compat.TURN_SIGNAL_ALIASES:
        with suppress(InvalidRequestError):  # A signal with nothing to cancel is no error.
            await session.dispatch({"type": event.event})
    state = "speaking" if session.policy.responses.active else "listening"
    session.events.send("turn.event", session_id=session.id, event=event.event, turn_state=state)


async def _heartbeat(session: Session, event: events.NoFields) -> None:
    session.events.send("session.heartbeat_ack", session_id=session.id)


async def _acknowledge_events(session: Session, event: events.EventAck) -> None:
    session.events.check_seq(event.server_event_seq)
    session.events.acknowledge(event.server_event_seq)


async def _close_session(session: Session, event: events.NoFields) -> None:
    session.policy.cancel_input()
    session.policy.responses.cancel("client_cancelled")
    session.context.end("client_close")


async def _reject_resume(session: Session, event: events.NoFields) -> None:
    raise InvalidRequestError("session.resume can only be a connection's first event", code="bad_event")


DUPLEX = Dialect(
    {
        **GA.handlers,
        "playback.ack": (events.PlaybackAck, _acknowledge_playback),
        "barge_in": (events.NoFields, _barge_in),
        "input.cancel": (events.NoFields, _cancel_input),
        "input.text.append": (events.TextAppend, _append_text),
        "turn.signal": (events.TurnSignal, _signal_turn),
        "session.heartbeat": (events.NoFields, _heartbeat),
        "session.event_ack": (events.EventAck, _acknowledge_events),
        "session.close": (events.NoFields, _close_session),
        "session.resume": (events.NoFields, _reject_resume),
    },
    duplex_dialect=True,
)
