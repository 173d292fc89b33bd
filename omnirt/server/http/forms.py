"""Reads forms with Starlette's parser. Files go straight to a path that a decoder process can open."""

import asyncio
import io
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from python_multipart.multipart import parse_options_header
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from omnirt.config.schema import Limits
from omnirt.errors import InvalidRequestError
from omnirt.scratch import Scratch
from omnirt.server.http.parsing import decode_body
from omnirt.services.videos.queue import JobReservation, temp_file_errors
from omnirt.shielding import to_thread_shielded

Fields = list[tuple[str, Any]]  # in the request's order; a file is its `Path`
OpenFile = Callable[[str, str | None], UploadFile | None]  # takes a field name and a file name; None makes it text

_MULTIPART = b"multipart/form-data"
_MAX_PARTS = 200
_MAX_TEXT_BYTES = _MAX_MEMORY_BYTES = 2**20


class _StrictParser(MultiPartParser):
    """Starlette's parser, made strict and given the caller's own files.

    Starlette's reads bad UTF-8 as Latin-1, accepts a truncated form, and limits each text field but not their sum. Its
    files have no path and no size limit, so an upload of gigabytes would be written once more before any check.
    """

    def __init__(self, request: Request, open_file: OpenFile, max_text_bytes: int, hint: str = "") -> None:
        super().__init__(request.headers, self._read_chunks(request), max_part_size=max_text_bytes)
        self._open_file, self._hint = open_file, hint
        self._text_bytes, self._complete = 0, False

    async def parse(self) -> FormData:
        try:
            return await super().parse()
        except (MultiPartException, ValueError) as error:
            cause = str(error.__cause__ or error)[:200]
            raise InvalidRequestError(f"the multipart form cannot be read: {cause}") from None

    async def _read_chunks(self, request: Request) -> AsyncGenerator[bytes, None]:
        async for chunk in request.stream():
            yield chunk
        if not self._complete:
            raise MultiPartException("it ends before its last boundary")

    def on_headers_finished(self) -> None:
        if len(self.items) >= _MAX_PARTS:
            raise MultiPartException(f"it has more than {_MAX_PARTS} parts")
        super().on_headers_finished()
        if (part := self._current_part).file:
            part.file.file.close()
            part.file = self._open_file(part.field_name, part.file.filename)

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        if self._current_part.file is None:
            self._text_bytes += end - start
            if self._text_bytes > self.max_part_size:
                cause = f"the form's text fields exceed the limit of {self.max_part_size} bytes{self._hint}"
                raise InvalidRequestError(cause, code="too_large")
        super().on_part_data(data, start, end)

    def on_part_end(self) -> None:
        part = self._current_part
        if part.file:
            return super().on_part_end()
        try:
            self.items.append((part.field_name, part.data.decode("utf-8-sig")))
        except UnicodeError:
            cause = "it is not UTF-8 text, and has no file name; send text as UTF-8"
            raise InvalidRequestError(cause, part.field_name[:64]) from None

    def on_end(self) -> None:
        self._complete = True


class _Recording(UploadFile):
    """An audio file, kept in memory while it is small and then in a scratch folder."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.cleanup = ExitStack()
        self._buffer = bytearray()
        self._path: Path | None = None

    async def write(self, data: bytes) -> None:
        self._buffer += data
        if len(self._buffer) > _MAX_MEMORY_BYTES:
            await to_thread_shielded(self._flush)

    async def content(self) -> bytes | Path:
        return await to_thread_shielded(self._flush) if self._path else bytes(self._buffer)

    def _flush(self) -> Path:
        with temp_file_errors():
            self._path = self._path or self.cleanup.enter_context(Scratch()) / "upload"
            with self._path.open("ab") as file:
                file.write(self._buffer)
        self._buffer.clear()
        return self._path


class _Reference(UploadFile):
    """A video request's file. Each chunk counts against the reservation's limits before it is written."""

    def __init__(self, reservation: JobReservation, param: str) -> None:
        super().__init__(io.BytesIO())
        self._reservation, self._param = reservation, param
        self._path: Path | None = None

    async def write(self, data: bytes) -> None:
        await self._reservation.extend(await self.path(), self._param, data)

    async def path(self) -> Path:
        self._path = self._path or await self._reservation.new_reference(self._param)
        return self._path


@asynccontextmanager
async def open_audio_form(request: Request, field: str) -> AsyncIterator[tuple[FormData, bytes | Path]]:
    """Yield a multipart form's text fields and its one file, `field`. A large file is on disk until the block ends."""
    missing = InvalidRequestError("send the audio as a file in a multipart form", field, "missing_required_parameter")
    if _media_type(request) != _MULTIPART:
        raise missing
    recording, has_file = _Recording(), False

    def open_file(name: str, filename: str | None) -> UploadFile:
        nonlocal has_file
        if has_file:
            raise InvalidRequestError("the multipart form may have one file", name[:64])
        if name != field:
            raise missing
        has_file = True
        return recording

    try:
        form = await _StrictParser(request, open_file, _MAX_TEXT_BYTES).parse()
        if form.getlist(field) != [recording]:
            raise missing
        yield FormData([item for item in form.multi_items() if item[0] != field]), await recording.content()
    finally:
        await to_thread_shielded(recording.cleanup.close)


async def read_video_fields(request: Request, reservation: JobReservation, limits: Limits) -> Fields:
    """Read a multipart form, a URL-encoded form or a JSON object. Uploaded files go into `reservation`."""
    hint = " (limits.max_request_bytes); upload large references as files"
    counts = Counter[str]()

    def open_file(name: str, filename: str | None) -> UploadFile | None:
        if not filename:  # A browser sends an unused file input this way.
            return None
        param = name.removesuffix("[]")[:64]
        if counts[name] or param.endswith("s"):
            param += f"[{counts[name]}]"
        counts[name] += 1
        return _Reference(reservation, param)

    if (media_type := _media_type(request)) == _MULTIPART:
        items = (await _StrictParser(request, open_file, limits.max_request_bytes, hint).parse()).multi_items()
        return [(name, await value.path() if isinstance(value, _Reference) else value) for name, value in items]
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limits.max_request_bytes:
            cause = f"the body exceeds the limit of {limits.max_request_bytes} bytes{hint}"
            raise InvalidRequestError(cause, code="too_large")
    # `curl -d` labels JSON as a URL-encoded form.
    looks_like_json = body[:64].decode("utf-8-sig", "replace").lstrip().startswith(("{", "["))
    if media_type != b"application/x-www-form-urlencoded" or looks_like_json:
        return list((await asyncio.to_thread(decode_body, bytes(body))).items())
    try:  # Starlette would replace bad UTF-8 silently.
        return await asyncio.to_thread(parse_qsl, body.decode(), errors="strict", max_num_fields=_MAX_PARTS)
    except UnicodeError:
        raise InvalidRequestError("the form is not UTF-8 text; send it as UTF-8") from None
    except ValueError as error:
        raise InvalidRequestError(f"the form cannot be read: {str(error)[:200]}") from None


def _media_type(request: Request) -> bytes:
    return parse_options_header(request.headers.get("content-type", ""))[0].lower()
