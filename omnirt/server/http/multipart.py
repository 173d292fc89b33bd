"""Multipart forms, parsed as they arrive, so that a file need not be held in memory."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request

from omnirt.errors import InvalidRequestError

MOST_FIELDS = 200
_LONGEST_HEADERS = 2**14


@dataclass
class Part:
    name: str
    filename: bytes | None
    data: bytearray = field(default_factory=bytearray)  # of a file on disk, only what is not yet written
    path: Path | None = None

    def text(self) -> str:
        try:
            return self.data.decode("utf-8-sig")
        except UnicodeError:
            cause = "it is not UTF-8 text, and has no file name; send text as UTF-8"
            raise InvalidRequestError(cause, self.name[:64]) from None


def media_type(request: Request) -> bytes:
    return parse_options_header(request.headers.get("content-type", ""))[0].lower()


async def read_parts(request: Request) -> AsyncIterator[list[Part]]:
    """After each chunk of the body, all the parts so far. The last may be unfinished."""
    parts: list[Part] = []
    headers = bytearray()
    ended: list[bool] = []

    def header(data: bytes, start: int, end: int, lower: bool = False) -> None:
        headers.extend(data[start:end].lower() if lower else data[start:end])
        if len(headers) > _LONGEST_HEADERS:
            raise ValueError(f"a part's headers may have {_LONGEST_HEADERS} bytes")

    def begin_data() -> None:
        parts.append(_part(bytes(headers)))
        headers.clear()
        if len(parts) > MOST_FIELDS:
            raise ValueError(f"it may have {MOST_FIELDS} fields")

    callbacks: Any = {
        "on_header_field": partial(header, lower=True),
        "on_header_value": header,
        "on_header_end": lambda: header(b"\n", 0, 1),
        "on_headers_finished": begin_data,
        "on_part_data": lambda data, start, end: parts[-1].data.extend(data[start:end]),
        "on_end": lambda: ended.append(True),
    }
    try:
        if not (boundary := parse_options_header(request.headers.get("content-type", ""))[1].get(b"boundary")):
            raise ValueError("its Content-Type names no boundary")
        parser = MultipartParser(boundary, callbacks)
        async for chunk in request.stream():
            parser.write(chunk)
            yield parts
        if not ended:
            raise ValueError("it ends before its last boundary")
    except ValueError as error:
        raise InvalidRequestError(f"the multipart form cannot be read: {str(error)[:200]}") from None


def _part(headers: bytes) -> Part:
    for line in headers.split(b"\n"):
        if line.startswith(header := b"content-disposition"):
            options = parse_options_header(line.removeprefix(header))[1]
            if b"name" in options:
                return Part(options[b"name"].decode(), options.get(b"filename"))
    raise ValueError("a part has no name")
