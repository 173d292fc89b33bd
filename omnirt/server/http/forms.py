"""Bodies of fields and files. Large files go straight to disk."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from starlette.datastructures import FormData
from starlette.requests import Request

from omnirt.errors import InvalidRequestError
from omnirt.scratch import Scratch
from omnirt.server.http.multipart import MOST_FIELDS, Part, media_type, read_parts
from omnirt.server.http.parsing import decode_body
from omnirt.services.videos.reservation import JobReservation, temporary_files
from omnirt.shielding import to_thread_shielded

Fields = list[tuple[str, Any]]  # in the request's order; a file is its `Path`

_MULTIPART = b"multipart/form-data"
_MOST_TEXT = _MOST_IN_MEMORY = 2**20


async def read_form(request: Request, field: str) -> tuple[FormData, bytes]:
    """The text fields of a multipart form, and the content of its one file."""
    form, file = await _read_audio_form(request, field, None)
    return form, bytes(file.data)


@asynccontextmanager
async def spooled_form(request: Request, field: str) -> AsyncIterator[tuple[FormData, bytes | Path]]:
    """As `read_form`, but a large file is on disk, until the block ends."""

    def spool(file: Part) -> None:
        with temporary_files():
            file.path = file.path or stack.enter_context(Scratch()) / "upload"
            with file.path.open("ab") as sink:
                sink.write(file.data)
        file.data.clear()

    stack = ExitStack()
    try:
        form, file = await _read_audio_form(request, field, spool)
        if file.path:
            await to_thread_shielded(spool, file)
        yield form, file.path or bytes(file.data)
    finally:
        await to_thread_shielded(stack.close)


async def _read_audio_form(request: Request, field: str, spool: Callable[[Part], None] | None) -> tuple[FormData, Part]:
    missing = InvalidRequestError("send the audio as a file in a multipart form", field, "missing_required_parameter")
    if media_type(request) != _MULTIPART:
        raise missing
    texts: list[Part] = []
    files: list[Part] = []
    async for parts in read_parts(request):
        texts = [part for part in parts if part.filename is None]
        files = [part for part in parts if part.filename is not None]
        if len(files) > 1:
            raise InvalidRequestError("the multipart form may have one file", files[1].name[:64])
        if any(part.name != field for part in files) or any(part.name == field for part in texts):
            raise missing
        if sum(len(part.data) for part in texts) > _MOST_TEXT:
            raise InvalidRequestError(
                f"the form's text fields exceed the limit of {_MOST_TEXT} bytes", code="too_large"
            )
        if spool and files and len(files[0].data) > _MOST_IN_MEMORY:
            await to_thread_shielded(spool, files[0])
    if not files:
        raise missing
    return FormData([(part.name, part.text()) for part in texts]), files[0]


async def read_fields(request: Request, place: JobReservation, most_bytes: int) -> Fields:
    """Of a video request's form or JSON object. `most_bytes` bounds what is held in memory."""
    if (kind := media_type(request)) == _MULTIPART:
        return await _read_video_form(request, place, most_bytes)
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        _check_size(len(body), most_bytes)
    # curl calls its JSON a form, unless it is told otherwise.
    looks_like_json = body[:64].decode("utf-8-sig", "replace").lstrip().startswith(("{", "["))
    if kind != b"application/x-www-form-urlencoded" or looks_like_json:
        return list((await asyncio.to_thread(decode_body, bytes(body))).items())
    try:
        return await asyncio.to_thread(parse_qsl, body.decode(), errors="strict", max_num_fields=MOST_FIELDS)
    except UnicodeError:
        raise InvalidRequestError("the form is not UTF-8 text; send it as UTF-8") from None
    except ValueError as error:
        raise InvalidRequestError(f"the form cannot be read: {str(error)[:200]}") from None


async def _read_video_form(request: Request, place: JobReservation, most_bytes: int) -> Fields:
    parts: list[Part] = []
    files = Counter[str]()
    async for parts in read_parts(request):
        for part in parts:
            # A browser sends a file input that was left empty as a part with an empty file name.
            if part.filename and (part.data or part.path is None):
                if part.path is None:
                    files[part.name] += 1
                param = part.name.removesuffix("[]")[:64]
                param += f"[{files[part.name] - 1}]" if files[part.name] > 1 or param.endswith("s") else ""
                part.path = part.path or await place.new_reference(param)
                await place.extend(part.path, param, bytes(part.data))
                part.data.clear()
        _check_size(sum(len(part.data) for part in parts), most_bytes)
    return [(part.name, part.path or part.text()) for part in parts]


def _check_size(size: int, most_bytes: int) -> None:
    if size > most_bytes:
        cause = f"the body, its uploaded files aside, exceeds the limit of {most_bytes} bytes"
        raise InvalidRequestError(f"{cause} (limits.max_request_bytes); upload large references", code="too_large")
