"""A body of fields and large files, read as it arrives. The files go straight to disk."""

import asyncio
import codecs
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request

from omnirt.engine.videos.place import Place
from omnirt.errors import InvalidRequestError
from omnirt.server.parsing import decode_body

Fields = list[tuple[str, Any]]  # in the request's order; a file is its `Path`

_MOST_FIELDS = 200
_LONGEST_HEADERS = 2**14
_UTF_16 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_JSON_BEGINS = (b"{", b"[", codecs.BOM_UTF8, *_UTF_16)


@dataclass
class _Part:
    headers: bytearray = field(default_factory=bytearray)
    name: str | None = None  # once its headers have ended
    is_file: bool = False
    data: bytearray = field(default_factory=bytearray)  # of a file, only what is not yet written
    path: Path | None = None


async def read_fields(request: Request, place: Place, most_bytes: int) -> Fields:
    """Of a form or a JSON object. `most_bytes` bounds what is held in memory."""
    kind, options = parse_options_header(request.headers.get("content-type", ""))
    try:
        if kind.lower() == b"multipart/form-data":
            return await _read_multipart(request.stream(), options.get(b"boundary", b""), place, most_bytes)
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            _check_size(len(body), most_bytes)
        # curl calls its JSON a form, unless it is told otherwise.
        if kind.lower() == b"application/x-www-form-urlencoded" and not body[:64].lstrip().startswith(_JSON_BEGINS):
            return await asyncio.to_thread(parse_qsl, body.decode(), errors="strict", max_num_fields=_MOST_FIELDS)
    except ValueError as error:
        raise InvalidRequestError(f"the form cannot be read: {str(error)[:200]}") from None
    return list((await asyncio.to_thread(decode_body, bytes(body))).items())


async def _read_multipart(chunks: AsyncIterator[bytes], boundary: bytes, place: Place, most_bytes: int) -> Fields:
    parts: list[_Part] = []
    ended: list[bool] = []
    files = Counter[str]()

    def header(data: bytes, start: int, end: int, lower: bool = False) -> None:
        parts[-1].headers += data[start:end].lower() if lower else data[start:end]
        if len(parts[-1].headers) > _LONGEST_HEADERS:
            raise ValueError(f"a part's headers may have {_LONGEST_HEADERS} bytes")

    def begin() -> None:
        parts.append(_Part())
        if len(parts) > _MOST_FIELDS:
            raise ValueError(f"it may have {_MOST_FIELDS} fields")

    if not boundary:
        raise ValueError("its Content-Type names no boundary")
    callbacks: Any = {
        "on_part_begin": begin,
        "on_header_field": partial(header, lower=True),
        "on_header_value": header,
        "on_header_end": lambda: header(b"\n", 0, 1),
        "on_headers_finished": lambda: _name(parts[-1]),
        "on_part_data": lambda data, start, end: parts[-1].data.extend(data[start:end]),
        "on_end": lambda: ended.append(True),
    }
    parser = MultipartParser(boundary, callbacks)
    async for chunk in chunks:
        parser.write(chunk)
        for part in parts:
            if part.is_file and part.name is not None and (part.data or part.path is None):
                if part.path is None:
                    files[part.name] += 1
                param = part.name.removesuffix("[]")[:64]
                param += f"[{files[part.name] - 1}]" if files[part.name] > 1 or param.endswith("s") else ""
                part.path = part.path or await place.new_reference(param)
                await place.extend(part.path, param, bytes(part.data))
                part.data.clear()
        _check_size(sum(len(part.data) for part in parts), most_bytes)
    if not ended:
        raise ValueError("it ends before its last boundary")
    return [(part.name, part.path or _text(part)) for part in parts if part.name is not None]


def _name(part: _Part) -> None:
    for line in bytes(part.headers).split(b"\n"):
        if line.startswith(header := b"content-disposition"):
            options = parse_options_header(line.removeprefix(header))[1]
            if b"name" in options:
                # A browser sends a file input that was left empty as a part with an empty file name.
                part.name, part.is_file = options[b"name"].decode(), bool(options.get(b"filename"))
                return
    raise ValueError("a part has no name")


def _text(part: _Part) -> str:
    """A prompt may come from a file, as with curl's `-F 'prompt=<prompt.txt'`."""
    try:
        return part.data.decode("utf-16" if part.data.startswith(_UTF_16) else "utf-8-sig")
    except UnicodeError:
        raise InvalidRequestError("it is not UTF-8 text, and has no file name", (part.name or "")[:64]) from None


def _check_size(size: int, most_bytes: int) -> None:
    if size > most_bytes:
        cause = f"the body, its uploaded files aside, exceeds the limit of {most_bytes} bytes; upload large references"
        raise InvalidRequestError(cause, code="too_large")
