"""POST /v1/audio/transcriptions and /v1/audio/translations."""

import asyncio
import math
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from starlette.datastructures import FormData
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from omnirt.engine.engine import Engine
from omnirt.engine.outputs import Events, Transcript, to_transcript
from omnirt.engine.requests.validation import validate
from omnirt.errors import InvalidRequestError
from omnirt.protocol.inputs import TranscriptionParams
from omnirt.protocol.outputs import Segment
from omnirt.server.http.forms import open_audio_form
from omnirt.server.http.responses import EventStream, ignored_header, json_response, sse_event
from omnirt.server.routes import subtitles

TRANSCRIPTIONS, TRANSLATIONS = "/v1/audio/transcriptions", "/v1/audio/translations"

_LIST_FIELDS = ("timestamp_granularities", "include", "languages")
_SEGMENT_FIELDS = (
    "seek start end text language tokens temperature avg_logprob compression_ratio no_speech_prob".split()  # noqa: SIM905
)


class TranscriptionForm(BaseModel):
    model_config = ConfigDict(extra="allow")

    file: bytes = Field(repr=False, json_schema_extra={"format": "binary"})
    model: str | None = None
    language: str | None = None
    languages: list[str] = []
    prompt: str | None = None
    temperature: Annotated[float, Field(ge=0, le=1)] | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    stream: bool = False
    timestamp_granularities: list[Literal["word", "segment"]] = []
    include: list[Literal["logprobs"]] = []


async def transcribe(engine: Engine, request: Request, translate: bool = False) -> Response:
    return _Transcription(engine, translate, request)


class _Transcription(Response):
    """A response that reads the form itself, since the uploaded file must exist until a stream has ended."""

    def __init__(self, engine: Engine, translate: bool, request: Request) -> None:
        self._engine, self._translate, self._request = engine, translate, request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with open_audio_form(self._request, "file") as (form, file):
            response = await _respond(self._engine, self._translate, _validate_form(form), file)
            await response(scope, receive, send)


def _validate_form(form: FormData) -> TranscriptionForm:
    values: dict[str, object] = {name: value for name, value in form.items() if value}
    for name in _LIST_FIELDS:
        values.pop(f"{name}[]", None)
        values[name] = [value for key, value in form.multi_items() if value and key in (name, f"{name}[]")]
    fields = validate(TranscriptionForm, values | {"file": b""})
    kind = fields.response_format
    if "word" in fields.timestamp_granularities and kind != "verbose_json":
        raise InvalidRequestError("word times need response_format verbose_json", "timestamp_granularities")
    if fields.stream and kind not in ("json", "text"):
        raise InvalidRequestError(f"{kind} cannot be streamed; use json or text", "response_format")
    if fields.include and not (fields.stream or kind in ("json", "verbose_json")):
        raise InvalidRequestError(f"{kind} has no place for logprobs; use json or verbose_json", "include")
    return fields


async def _respond(engine: Engine, translate: bool, fields: TranscriptionForm, file: bytes | Path) -> Response:
    kind, words, logprobs = fields.response_format, "word" in fields.timestamp_granularities, bool(fields.include)
    timestamps: Any = "word" if words else {"verbose_json": "segment", "srt": "cue", "vtt": "cue"}.get(kind, "none")
    params = TranscriptionParams(fields.language, fields.prompt, translate, timestamps, tuple(fields.languages))
    sampling = fields.model_dump(include={"temperature"}, exclude_none=True)
    events = engine.transcribe(file, params, sampling, streamed=fields.stream)
    headers = ignored_header(fields.model_extra or {})
    if fields.stream:
        return EventStream(_stream(events, logprobs), headers)
    transcript = to_transcript([item async for item in events])
    if kind == "text":
        return PlainTextResponse(transcript.text + "\n", headers=headers)
    if kind in ("srt", "vtt"):
        text = await asyncio.to_thread(subtitles.render, transcript.segments, kind == "vtt")
        return PlainTextResponse(text, headers=headers)
    content = {"text": transcript.text} | _summary(transcript.segments, logprobs)
    if kind == "verbose_json":
        content |= {"task": "translate" if translate else "transcribe"} | _details(transcript, words)
    return json_response(content | {"usage": {"type": "duration", "seconds": math.ceil(transcript.duration)}}, headers)


async def _stream(events: Events, logprobs: bool) -> AsyncGenerator[bytes, None]:
    segments: list[Segment] = []
    async with aclosing(events):
        async for item in events:
            if isinstance(item, Segment):
                delta = {"type": "transcript.text.delta", "delta": item.text if segments else item.text.lstrip()}
                yield sse_event(delta | {"logprobs": _logprobs([item], not segments)} if logprobs else delta)
                segments.append(item)
    text = "".join(segment.text for segment in segments).strip()
    yield sse_event({"type": "transcript.text.done", "text": text} | _summary(segments, logprobs))


def _summary(segments: Sequence[Segment], logprobs: bool) -> dict[str, Any]:
    """Return the fields that accompany a whole transcript's text."""
    languages = [{"code": code} for code in dict.fromkeys(segment.language_code for segment in segments)]
    return {"languages": languages} | ({"logprobs": _logprobs(segments, True)} if logprobs else {})


def _logprobs(segments: Sequence[Segment], at_start: bool) -> list[dict[str, Any]]:
    """The tokens' bytes must add up to the text, which has no leading space `at_start`."""
    entries: list[dict[str, Any]] = []
    for data, logprob in (pair for segment in segments for pair in segment.logprobs):
        if at_start and not entries:
            data = data.lstrip()
        if data:
            entries.append({"token": data.decode(errors="replace"), "bytes": list(data), "logprob": logprob})
    return entries


def _details(transcript: Transcript, words: bool) -> dict[str, Any]:
    segments = [
        {"id": n} | {name: getattr(segment, name) for name in _SEGMENT_FIELDS}
        for n, segment in enumerate(transcript.segments)
    ]
    timed_words = [word for segment in transcript.segments for word in segment.words]
    details = {"language": transcript.language or "unknown", "duration": transcript.duration, "segments": segments}
    return details | {"words": timed_words} if words else details
