"""What the WebSocket routes share: the handshake, and events as JSON."""

import asyncio
import uuid
from typing import Any

import msgspec
from starlette.websockets import WebSocket, WebSocketDisconnect

from omnirt.errors import InvalidRequestError
from omnirt.server.http.parsing import MAX_VALUES, count_separators, decode_json
from omnirt.server.http.responses import status_and_body

Json = dict[str, Any]

MAX_EVENT_BYTES = 15 * 2**20
MAX_FRAME_BYTES = 2 * MAX_EVENT_BYTES  # Up to here a client gets an error event; beyond it the connection is closed.
_MAX_INLINE_BYTES = 2**18  # A larger event is parsed in a thread.


async def accept(socket: WebSocket) -> None:
    """Accept with one of the offered subprotocols. A browser offers them to send a key, and requires a choice."""
    offered = socket.scope["subprotocols"]
    await socket.accept("realtime" if "realtime" in offered else next(iter(offered), None))


async def receive_message(socket: WebSocket) -> str | bytes:
    """Return the next message, or raise `WebSocketDisconnect`."""
    await asyncio.sleep(0)  # A backlog of messages would otherwise starve other tasks.
    message = await socket.receive()
    if message["type"] == "websocket.disconnect":
        raise WebSocketDisconnect(message["code"])
    text: str | bytes = message.get("text") or message.get("bytes") or ""
    return text


async def parse_event(text: str | bytes) -> Json:
    if len(text) > MAX_EVENT_BYTES:
        raise InvalidRequestError(f"an event may have {MAX_EVENT_BYTES} bytes, not {len(text)}", code="event_too_large")
    if len(text) > MAX_VALUES and count_separators(text) > MAX_VALUES:
        cause = f"an event may have {MAX_VALUES} commas and opening brackets; send it in parts"
        raise InvalidRequestError(cause, code="event_too_large")
    large = len(text) > _MAX_INLINE_BYTES
    event = await asyncio.to_thread(decode_json, text, "event") if large else decode_json(text, "event")
    if not isinstance(event, dict) or not isinstance(event.get("type"), str):
        raise InvalidRequestError("an event is a JSON object with a `type`", code="bad_event")
    return event


def encode_event(event: Json) -> str:
    """Encode as JSON, with `bytes` as base64."""
    return msgspec.json.encode(event).decode()


def new_id(kind: str) -> str:
    return f"{kind}_{uuid.uuid4().hex[:24]}"


def server_event(kind: str, **fields: Any) -> Json:
    return {"type": kind, "event_id": new_id("event"), **fields}


def error_fields(error: Exception, event_id: object = None) -> Json:
    status, body = status_and_body(error)
    fields: Json = body["error"] | {"event_id": event_id[:512] if isinstance(event_id, str) else None}
    if fields["code"] == "input_backpressure":
        fields["type"] = "rate_limit_error"
    return fields | {"retryable": fields["type"] == "rate_limit_error" or status == 503}
