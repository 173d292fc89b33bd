"""Responses: OpenAI's error envelope, JSON, and streams."""

import logging
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing
from typing import Any
from urllib.parse import quote

import msgspec
from pydantic import BaseModel
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from omnirt.errors import EngineError, InvalidRequestError, OverloadedError, StorageError, UnavailableError

logger = logging.getLogger(__name__)

JSON, SSE = "application/json", "text/event-stream"

_MAX_IGNORED_FIELDS = 20
_STATUS_OF_CODE = {
    "too_large": 413,
    "invalid_api_key": 401,
    "origin_not_allowed": 403,
    "host_not_allowed": 403,
    "client_timeout": 408,
    "headers_too_large": 431,
    "not_found": 404,
    "video_not_ready": 404,
    "video_failed": 422,
    "method_not_allowed": 405,
}


class _Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorBody(BaseModel):
    error: _Error


def status_and_body(error: Exception) -> tuple[int, dict[str, Any]]:
    param, message = None, str(error)
    if isinstance(error, InvalidRequestError):
        code, param = error.code, error.param
        status, kind = _STATUS_OF_CODE.get(code, 400), "invalid_request_error"
    elif isinstance(error, OverloadedError):
        status, kind, code = 429, "rate_limit_error", "resource_exhausted"
    elif isinstance(error, StorageError):
        status, kind, code = 503 if isinstance(error, UnavailableError) else 507, "server_error", "storage_error"
    elif isinstance(error, EngineError):
        status, kind, code = 503 if isinstance(error, UnavailableError) else 500, "server_error", "engine_error"
    else:
        logger.error("a request failed", exc_info=error)
        status, kind, code, message = 500, "server_error", "internal_error", "an internal error; see the server's log"
    message = message.encode(errors="replace").decode()
    return status, ErrorBody(error=_Error(message=message, type=kind, param=param, code=code)).model_dump()


def error_response(error: Exception) -> Response:
    status, body = status_and_body(error)
    return json_response(body, {"Retry-After": "1"} if status in (429, 503) else {}, status)


def ignored_header(fields: Iterable[str]) -> dict[str, str]:
    """Build the header that names the request's fields that had no effect."""
    names = [quote(name, "[]") for name in truncate_names(fields)]
    return {"X-Omnirt-Ignored": ", ".join(names)} if names else {}


def truncate_names(fields: Iterable[str]) -> list[str]:
    return [name[:64] for name in fields][:_MAX_IGNORED_FIELDS]


def json_response(content: object, headers: Mapping[str, str] | None = None, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, headers, JSON)


def sse_event(data: object) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"


class ChunkStream(Response):
    """Unlike `StreamingResponse`, it sends no header before the first chunk, so a rejection keeps its own status."""

    def __init__(self, chunks: AsyncGenerator[bytes, None], media_type: str, headers: Mapping[str, str]) -> None:
        self._chunks = chunks
        self.status_code, self.media_type = 200, media_type
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no", **headers})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(body: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": body, "more_body": more})

        async with aclosing(self._chunks) as chunks:
            first = await anext(chunks, b"")
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await write(first)
            try:
                async for chunk in chunks:
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
            except Exception as error:
                await write(self._error_chunk(error))
        await write(b"", more=False)

    def _error_chunk(self, error: Exception) -> bytes:
        raise error


class EventStream(ChunkStream):
    """Server-sent events. A failure in mid-stream becomes the last event, with `error_fields` added."""

    def __init__(self, chunks: AsyncGenerator[bytes, None], headers: Mapping[str, str], **error_fields: Any) -> None:
        super().__init__(chunks, SSE, headers)
        self._error_fields = error_fields

    def _error_chunk(self, error: Exception) -> bytes:
        return sse_event(self._error_fields | status_and_body(error)[1])
