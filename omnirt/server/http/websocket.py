"""What the WebSocket routes share: the handshake, and events as JSON."""

import asyncio
import uuid
from typing import Any

import msgspec
from starlette.websockets import WebSocket, WebSocketDisconnect

from omnirt.errors import InvalidRequestError
from omnirt.server.http.errors import describe
from omnirt.server.http.parsing import MOST_VALUES, decode_json, marks

Json = dict[str, Any]

LARGEST_EVENT = 15 * 2**20
LARGEST_FRAME = 2 * LARGEST_EVENT  # Up to here a client gets an error event; beyond it the connection is closed.
_LARGE_EVENT = 2**18


async def accept(socket: WebSocket) -> None:
    """A browser that offers subprotocols, as it does to send a key, needs one of them chosen."""
    offered = socket.scope["subprotocols"]
    await socket.accept("realtime" if "realtime" in offered else next(iter(offered), None))


async def receive_text(socket: WebSocket) -> str | bytes:
    """The next message. It raises `WebSocketDisconnect` once the client has gone."""
    await asyncio.sleep(0)  # Messages that are queued already would otherwise keep the event loop from everyone else.
    message = await socket.receive()
    if message["type"] == "websocket.disconnect":
        raise WebSocketDisconnect(message["code"])
    text: str | bytes = message.get("text") or message.get("bytes") or ""
    return text


async def parse_event(text: str | bytes) -> Json:
    if len(text) > LARGEST_EVENT:
        raise InvalidRequestError(f"an event may have {LARGEST_EVENT} bytes, not {len(text)}", code="event_too_large")
    if len(text) > MOST_VALUES and marks(text) > MOST_VALUES:
        cause = f"an event may have {MOST_VALUES} commas and opening brackets; send it in parts"
        raise InvalidRequestError(cause, code="event_too_large")
    large = len(text) > _LARGE_EVENT
    event = await asyncio.to_thread(decode_json, text, "event") if large else decode_json(text, "event")
    if not isinstance(event, dict) or not isinstance(event.get("type"), str):
        raise InvalidRequestError("an event is a JSON object with a `type`", code="bad_event")
    return event


def encode_event(event: Json) -> str:
    """Bytes become base64."""
    return msgspec.json.encode(event).decode()


def new_id(kind: str) -> str:
    return f"{kind}_{uuid.uuid4().hex[:24]}"


def server_event(kind: str, **fields: Any) -> Json:
    return {"type": kind, "event_id": new_id("event"), **fields}


def error_fields(error: Exception, event_id: object = None) -> Json:
    status, body = describe(error)
    fields: Json = body["error"] | {"event_id": event_id[:512] if isinstance(event_id, str) else None}
    if fields["code"] == "input_backpressure":
        fields["type"] = "rate_limit_error"
    return fields | {"retryable": fields["type"] == "rate_limit_error" or status == 503}
