"""Parses a client's JSON within bounds on time and memory.

msgspec parses; the values are counted first because no parser limits their number. 30 MiB of `[],` holds the GIL for a
second and takes 800 MiB in both msgspec and pydantic's jiter, and msgspec checks `max_length` only afterwards.
"""

import asyncio
import codecs
import re
from typing import Any

import msgspec
from starlette.requests import Request

from omnirt.config.values import MAX_DEPTH, is_too_deep
from omnirt.engine.requests.validation import ModelT, validate
from omnirt.errors import InvalidRequestError

MAX_VALUES = 100_000
_MAX_QUOTES = 4 * MAX_VALUES  # two for a value, and two for its key
_MAX_STRING = 2**23  # Validators and templates copy a string many times. This is over a million tokens.
_MAX_INLINE_BYTES = 2**16  # A larger body is parsed in a thread.
_MEDIA_FIELDS = ("data", "url", "audio_url", "image_url", "video_url", "ref_audio", "audio_path")


async def read_json(request: Request, model: type[ModelT]) -> ModelT:
    def parse() -> ModelT:
        return validate(model, decode_body(body))

    body = b"".join([chunk async for chunk in request.stream()])  # `body()` would keep it while the request is queued.
    return await asyncio.to_thread(parse) if len(body) > _MAX_INLINE_BYTES else parse()


def decode_json(text: str | bytes, what: str) -> Any:
    try:
        data = msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        expected = "JSON in UTF-8" if isinstance(text, bytes) else "JSON"
        raise InvalidRequestError(f"the {what} is not valid {expected}: {error}", code="invalid_json") from None
    if is_too_deep(data):
        raise InvalidRequestError(f"the {what} may nest its JSON {MAX_DEPTH} deep", code="invalid_json")
    return data


def decode_body(body: bytes) -> dict[str, Any]:
    body = body.removeprefix(codecs.BOM_UTF8)  # RFC 8259 lets a parser ignore it.
    _check_cost(body)
    if not isinstance(data := decode_json(body, "body"), dict):
        raise InvalidRequestError("the body must be a JSON object", code="invalid_json")
    if len(body) > _MAX_STRING:
        _check_strings(data, "")
    return data


def count_separators(text: str | bytes) -> int:
    """Count commas and opening brackets, even in strings: a cheap upper bound on the number of values."""
    return sum(map(text.count, ",[{")) if isinstance(text, str) else sum(map(text.count, b",[{"))


def _check_cost(body: bytes) -> None:
    may_have_wide_string = len(body) > _MAX_STRING and _has_wide_character(body)
    if count_separators(body) <= MAX_VALUES and not may_have_wide_string:
        return
    # Without the escaped quotes, every second piece is a string.
    pieces = body.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', _MAX_QUOTES + 1)
    if len(pieces) > _MAX_QUOTES + 1 or count_separators(b"".join(pieces[::2])) > MAX_VALUES:
        raise InvalidRequestError(f"the body exceeds the limit of {MAX_VALUES} values", code="too_large")
    # One wide character makes a parsed string take up to four times its bytes. Base64 media has none.
    if any(len(piece) > _MAX_STRING and _has_wide_character(piece) for piece in pieces):
        cause = f"a string that is not media exceeds the limit of {_MAX_STRING} bytes"
        raise InvalidRequestError(cause, code="too_large")


def _has_wide_character(text: bytes) -> bool:
    return not text.isascii() or re.search(rb"\\u(?!00)", text) is not None


def _check_strings(data: object, path: str) -> None:
    if isinstance(data, str) and len(data) > _MAX_STRING:
        cause = f"a string that is not media exceeds the limit of {_MAX_STRING} characters"
        raise InvalidRequestError(cause, path.lstrip(".")[:200] or None, "too_large")
    if isinstance(data, list):
        for index, value in enumerate(data):
            _check_strings(value, f"{path}[{index}]")
    elif isinstance(data, dict):
        for key, value in data.items():
            _check_strings(key, path)
            if not (key in _MEDIA_FIELDS and isinstance(value, str)):
                _check_strings(value, f"{path}.{key[:64]}")
