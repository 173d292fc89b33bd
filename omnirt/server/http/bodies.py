"""Reading request bodies and writing responses, whole or streamed."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing
from typing import Any
from urllib.parse import quote

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from omnirt.engine.requests.validation import ModelT, validate
from omnirt.server.http.errors import describe
from omnirt.server.http.parsing import decode_body

_LARGE_BODY = 2**16
_MOST_IGNORED = 20


async def read_json(request: Request, model: type[ModelT]) -> ModelT:
    def parse() -> ModelT:
        return validate(model, decode_body(body))

    body = b"".join([piece async for piece in request.stream()])  # `body()` would keep it while the request is queued.
    return await asyncio.to_thread(parse) if len(body) > _LARGE_BODY else parse()


def ignored(fields: Iterable[str]) -> dict[str, str]:
    """The header that names the fields of a request which had no effect."""
    names = [quote(name, "[]") for name in abridged(fields)]
    return {"X-Omnirt-Ignored": ", ".join(names)} if names else {}


def abridged(fields: Iterable[str]) -> list[str]:
    return [name[:64] for name in fields][:_MOST_IGNORED]


def json_response(content: object, headers: Mapping[str, str] | None = None, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def event(data: object) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"


class Streamed(Response):
    """Sends no header before the first chunk exists, so that a refusal still gets its own status."""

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
                await write(self._failure(error))
        await write(b"", more=False)

    def _failure(self, error: Exception) -> bytes:
        raise error


class EventStream(Streamed):
    def __init__(self, chunks: AsyncGenerator[bytes, None], headers: Mapping[str, str], **on_error: Any) -> None:
        super().__init__(chunks, "text/event-stream", headers)
        self._on_error = on_error

    def _failure(self, error: Exception) -> bytes:
        return event(self._on_error | describe(error)[1])
