"""The client events of OpenAI's GA protocol, and what each does."""

from omnirt.errors import InvalidRequestError
from omnirt.server.realtime import client_events as events
from omnirt.server.realtime.session import Dialect, Session


async def _update(session: Session, event: events.SessionUpdate) -> None:
    session.announce_update(await session.configure(event.session))


async def _append(session: Session, event: events.AudioAppend) -> None:
    await session.append(event)


async def _commit(session: Session, event: events.Bare) -> None:
    await session.flush_audio()
    await session.turns.commit()


async def _clear(session: Session, event: events.Bare) -> None:
    session.clear_audio()
    session.turns.clear()


async def _create_item(session: Session, event: events.ItemCreate) -> None:
    await session.turns.add_item(event)


async def _retrieve(session: Session, event: events.AboutItem) -> None:
    session.outbox.send("conversation.item.retrieved", item=session.call.history.find(event.item_id).shown)


async def _delete(session: Session, event: events.AboutItem) -> None:
    session.call.history.forget([item := session.call.history.find(event.item_id)])
    session.outbox.send("conversation.item.deleted", item_id=event.item_id)
    session.turns.item_deleted(item)


async def _truncate(session: Session, event: events.ItemTruncate) -> None:
    item, responses = session.call.history.find(event.item_id), session.turns.responses
    if item.speech is None or event.content_index:
        raise InvalidRequestError("only a spoken answer, at content_index 0, can be cut", "item_id", "bad_event")
    if event.audio_end_ms > item.speech.duration_ms + 1:
        raise InvalidRequestError(f"the audio lasts {item.speech.duration_ms:.0f} ms", "audio_end_ms", "bad_event")
    item.speech.acknowledged_ms = int(event.audio_end_ms)
    if (last := responses.last) and last.message is item:
        if last is responses.active:
            responses.cancel("client_cancelled")
        last.silence()
    session.turns.cut(item, event.audio_end_ms)


async def _create_response(session: Session, event: events.ResponseCreate) -> None:
    await session.turns.create_response(event.response or events.ResponseOptions())


async def _cancel(session: Session, event: events.ResponseCancel) -> None:
    active = session.turns.responses.active
    if active is None or event.response_id not in (None, active.id):
        # LiveKit knows this harmless race by the first two words, and reports any other error.
        raise InvalidRequestError("Cancellation failed: no such response is in progress", code="response_not_active")
    session.turns.responses.cancel("client_cancelled")


async def _clear_output(session: Session, event: events.Bare) -> None:
    responses = session.turns.responses
    if (last := responses.last) is None:
        raise InvalidRequestError("there has been no response", code="response_not_active")
    if last is responses.active:
        responses.cancel("client_cancelled")
    else:
        session.turns.stop_playing(last)
    session.outbox.send("output_audio_buffer.cleared", response_id=last.id)


GA = Dialect(
    {
        "session.update": (events.SessionUpdate, _update),
        "input_audio_buffer.append": (events.AudioAppend, _append),
        "input_audio_buffer.commit": (events.Bare, _commit),
        "input_audio_buffer.clear": (events.Bare, _clear),
        "conversation.item.create": (events.ItemCreate, _create_item),
        "conversation.item.retrieve": (events.AboutItem, _retrieve),
        "conversation.item.truncate": (events.ItemTruncate, _truncate),
        "conversation.item.delete": (events.AboutItem, _delete),
        "response.create": (events.ResponseCreate, _create_response),
        "response.cancel": (events.ResponseCancel, _cancel),
        "output_audio_buffer.clear": (events.Bare, _clear_output),
    },
    # Stock clients know these harmless races only by OpenAI's codes, and may hang up on any other.
    error_codes={
        ("response.cancel", "response_not_active"): "response_cancel_not_active",
        ("response.create", "response_already_active"): "conversation_already_has_active_response",
        ("input_audio_buffer.commit", "input_audio_buffer_empty"): "input_audio_buffer_commit_empty",
        ("conversation.item.retrieve", "item_not_found"): "item_retrieve_invalid_item_id",
    },
)
