"""JSON from a client, within bounds on what parsing and checking it may cost."""

import codecs
import re
from typing import Any

import msgspec

from omnirt.config.values import MAX_DEPTH, is_too_deep
from omnirt.errors import InvalidRequestError

MOST_VALUES = 100_000  # Parsed, a value takes up to a hundred times its bytes, and the parser holds the GIL.
_MOST_QUOTES = 4 * MOST_VALUES  # with their keys'
_LONGEST_STRING = 2**23  # Validators and templates copy a string many times. This is over a million tokens.
_MEDIA_FIELDS = ("data", "url", "audio_url", "image_url", "video_url", "ref_audio", "audio_path")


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
    if marks(body) > MOST_VALUES and _values(body) > MOST_VALUES:
        raise InvalidRequestError(f"the body exceeds the limit of {MOST_VALUES} values", code="too_large")
    # One wide character makes a parsed string take up to four times its bytes, and media has none.
    if (
        len(body) > _LONGEST_STRING
        and _wide(body)
        and any(len(s) > _LONGEST_STRING and _wide(s) for s in _pieces(body))
    ):
        cause = f"a string that is not media exceeds the limit of {_LONGEST_STRING} bytes"
        raise InvalidRequestError(cause, code="too_large")
    if not isinstance(data := decode_json(body, "body"), dict):
        raise InvalidRequestError("the body must be a JSON object", code="invalid_json")
    if len(body) > _LONGEST_STRING:
        _check_strings(data, "")
    return data


def marks(text: str | bytes) -> int:
    """Its commas and opening brackets, those in strings included: no fewer than the values that it holds."""
    return sum(map(text.count, ",[{")) if isinstance(text, str) else sum(map(text.count, b",[{"))


def _values(body: bytes) -> int:
    """The marks outside strings."""
    pieces = _pieces(body)
    return len(pieces) if len(pieces) > _MOST_QUOTES + 1 else marks(b"".join(pieces[::2]))


def _pieces(body: bytes) -> list[bytes]:
    """Every second one is a string."""
    return body.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', _MOST_QUOTES + 1)


def _wide(text: bytes) -> bool:
    return not text.isascii() or re.search(rb"\\u(?!00)", text) is not None


def _check_strings(data: object, path: str) -> None:
    if isinstance(data, str) and len(data) > _LONGEST_STRING:
        cause = f"a string that is not media exceeds the limit of {_LONGEST_STRING} characters"
        raise InvalidRequestError(cause, path.lstrip(".")[:200] or None, "too_large")
    if isinstance(data, list):
        for index, value in enumerate(data):
            _check_strings(value, f"{path}[{index}]")
    elif isinstance(data, dict):
        for key, value in data.items():
            _check_strings(key, path)
            if not (key in _MEDIA_FIELDS and isinstance(value, str)):
                _check_strings(value, f"{path}.{key[:64]}")
