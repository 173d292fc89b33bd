"""Reads forms with Starlette's parser, and moves their files to where a decoder process can open them."""

import asyncio
import shutil
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator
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
from omnirt.shielding import run_shielded, to_thread_shielded

Fields = list[tuple[str, Any]]  # in the request's order; a file is its `Path`

_MULTIPART = b"multipart/form-data"
_MAX_FIELDS = 200
_MAX_TEXT_BYTES = _CHUNK_BYTES = 2**20


class _StrictParser(MultiPartParser):
    """Adds what Starlette's parser lacks: it reads bad UTF-8 as Latin-1, accepts a truncated form, and limits each text
    field but not their sum."""

    def __init__(self, request: Request, max_files: int, max_text_bytes: int, hint: str = "") -> None:
        chunks = self._read_chunks(request)
        super().__init__(
            request.headers, chunks, max_files=_MAX_FIELDS, max_fields=_MAX_FIELDS, max_part_size=max_text_bytes
        )
        self._hint, self._files_left = hint, max_files
        self._text_bytes, self._complete = 0, False

    @asynccontextmanager
    async def open(self) -> AsyncIterator[FormData]:
        try:
            with temp_file_errors():
                form = await self.parse()
        except (MultiPartException, ValueError) as error:
            cause = str(error.__cause__ or error)[:200]
            raise InvalidRequestError(f"the multipart form cannot be read: {cause}") from None
        try:
            yield form
        finally:
            await run_shielded(form.close())

    async def _read_chunks(self, request: Request) -> AsyncGenerator[bytes, None]:
        async for chunk in request.stream():
            yield chunk
        if not self._complete:
            raise MultiPartException("it ends before its last boundary")

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        if self._current_part.file is None:
            self._text_bytes += end - start
            if self._text_bytes > self.max_part_size:
                cause = f"the form's text fields exceed the limit of {self.max_part_size} bytes{self._hint}"
                raise InvalidRequestError(cause, code="too_large")
        elif self._files_left <= 0:
            return  # Each file costs memory or a descriptor, so extra ones stay empty. The caller rejects them by name.
        super().on_part_data(data, start, end)

    def on_part_end(self) -> None:
        part = self._current_part
        if part.file:
            self._files_left -= 1
            return super().on_part_end()
        try:
            self.items.append((part.field_name, part.data.decode("utf-8-sig")))
        except UnicodeError:
            cause = "it is not UTF-8 text, and has no file name; send text as UTF-8"
            raise InvalidRequestError(cause, part.field_name[:64]) from None

    def on_end(self) -> None:
        self._complete = True


class _VideoParser(_StrictParser):
    def on_headers_finished(self) -> None:
        super().on_headers_finished()
        # A browser sends an unused file input as a part with an empty file name.
        if self._current_part.file and not self._current_part.file.filename:
            self._current_part.file.file.close()
            self._current_part.file = None


@asynccontextmanager
async def open_audio_form(request: Request, field: str) -> AsyncIterator[tuple[FormData, UploadFile]]:
    """Yield the text fields of a multipart form and its one file, which must be in `field`."""
    missing = InvalidRequestError("send the audio as a file in a multipart form", field, "missing_required_parameter")
    if _media_type(request) != _MULTIPART:
        raise missing
    async with _StrictParser(request, 1, _MAX_TEXT_BYTES).open() as form:
        texts = FormData([(name, value) for name, value in form.multi_items() if isinstance(value, str)])
        file_fields = [name for name, value in form.multi_items() if isinstance(value, UploadFile)]
        if len(file_fields) > 1:
            raise InvalidRequestError("the multipart form may have one file", file_fields[1][:64])
        if field in texts or not isinstance(file := form.get(field), UploadFile):
            raise missing
        yield texts, file


@asynccontextmanager
async def bytes_or_path(file: UploadFile) -> AsyncIterator[bytes | Path]:
    """Yield a small file's content, or the path of a large one. Starlette's own temporary file has no path."""

    def move() -> Path:
        with temp_file_errors(), file.file:
            path = stack.enter_context(Scratch()) / "upload"
            with path.open("wb") as target:
                shutil.copyfileobj(file.file, target)
        return path

    stack = ExitStack()
    try:
        yield await (to_thread_shielded(move) if (file.size or 0) > _CHUNK_BYTES else file.read())
    finally:
        await to_thread_shielded(stack.close)


async def read_video_fields(request: Request, reservation: JobReservation, limits: Limits) -> Fields:
    """Read a multipart form, a URL-encoded form or a JSON object. Uploaded files go into `reservation`."""
    hint = " (limits.max_request_bytes); upload large references as files"
    if (media_type := _media_type(request)) == _MULTIPART:
        async with _VideoParser(request, limits.max_media_items, limits.max_request_bytes, hint).open() as form:
            return await _store_references(form, reservation)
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
        return await asyncio.to_thread(parse_qsl, body.decode(), errors="strict", max_num_fields=_MAX_FIELDS)
    except UnicodeError:
        raise InvalidRequestError("the form is not UTF-8 text; send it as UTF-8") from None
    except ValueError as error:
        raise InvalidRequestError(f"the form cannot be read: {str(error)[:200]}") from None


async def _store_references(form: FormData, reservation: JobReservation) -> Fields:
    fields: Fields = form.multi_items()
    counts = Counter[str]()
    for index, (name, file) in enumerate(fields):
        if isinstance(file, UploadFile):
            param = name.removesuffix("[]")[:64]
            if counts[name] or param.endswith("s"):
                param += f"[{counts[name]}]"
            counts[name] += 1
            path = await reservation.new_reference(param)
            with temp_file_errors():
                while chunk := await file.read(_CHUNK_BYTES):
                    await reservation.extend(path, param, chunk)
            fields[index] = name, path
    return fields


def _media_type(request: Request) -> bytes:
    return parse_options_header(request.headers.get("content-type", ""))[0].lower()
