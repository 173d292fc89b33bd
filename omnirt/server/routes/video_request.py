"""The fields of POST /v1/videos, in OpenAI's, vLLM-Omni's and MiniMax's spellings, and the references among them."""

import asyncio
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import Request

from omnirt.config.values import OneOrMore, Positive, PositiveReal, Real
from omnirt.engine.engine import Engine
from omnirt.engine.requests.validation import error_param, validate
from omnirt.errors import InvalidRequestError
from omnirt.media.protocol import MediaInfo, MediaKind, ProbeFile
from omnirt.protocol.diffusion import Attachment, DiffusionParams
from omnirt.server.http.forms import Fields, read_fields
from omnirt.server.http.parsing import MOST_VALUES, decode_json, marks
from omnirt.server.routes.unknown_fields import check_switch, check_unknown, flatten_fields, set_once
from omnirt.server.routes.video_conditions import (
    Condition,
    Target,
    Upload,
    condition_fields,
    from_columns,
    target_fields,
)
from omnirt.services.diffusion import VideoGenerationRequest
from omnirt.services.storage import io_errors
from omnirt.services.videos.reservation import JobReservation

_KINDS: dict[str, MediaKind | None] = {
    "input_reference": None,
    "input_references": None,
    "image_reference": "image",
    "video_reference": "video",
    "audio_reference": "audio",
}
_URLS: dict[str, MediaKind] = {"image_url": "image", "video_url": "video", "audio_url": "audio"}
_LISTS = (*_KINDS, "frame_indices", "start_time_seconds")
_JSON_FIELDS = (*_LISTS, "extra_params", "video_params", "target", "conditions")
_BRACKETS = re.compile(r"\[(\w+)\]")


class _Url(BaseModel):
    url: str


class _Link(BaseModel):
    model_config = ConfigDict(extra="forbid")

    image_url: str | _Url | None = None
    video_url: str | _Url | None = None
    audio_url: str | _Url | None = None


_References = OneOrMore[_Link | Upload | str]


class VideoForm(VideoGenerationRequest):
    model_config = ConfigDict(extra="allow")

    model: str | None = None
    duration: Annotated[PositiveReal, Field(lt=10**6)] | None = None
    n: Positive = 1
    num_outputs_per_prompt: Positive = 1
    start_time_seconds: OneOrMore[Annotated[Real, Field(ge=0)]] = Field(default_factory=list)
    extra_params: dict[str, Any] | None = Field(None, description="More of these fields")
    input_reference: _References = Field(default_factory=list)
    input_references: _References = Field(default_factory=list)
    image_reference: _References = Field(default_factory=list)
    video_reference: _References = Field(default_factory=list)
    audio_reference: _References = Field(default_factory=list)
    target: Target = Field(default_factory=Target)
    conditions: list[Condition] = Field(default_factory=list)


@dataclass(frozen=True, slots=True)
class VideoRequest:
    brief: DiffusionParams
    seed: int | None
    ignored: list[str]
    spellings: dict[str, str]  # what the caller named the fields of the brief, where that differs

    @contextmanager
    def as_spelt(self) -> Iterator[None]:
        """A refusal names the field that the caller sent."""
        try:
            yield
        except InvalidRequestError as error:
            if error.param not in self.spellings:
                raise
            raise InvalidRequestError(error.cause, self.spellings[error.param], error.code) from None


async def read_video_request(engine: Engine, request: Request, place: JobReservation) -> VideoRequest:
    def check() -> tuple[VideoForm, list[str], list[str]]:
        given, order = _gather(fields)
        form = validate(VideoForm, given)
        return form, order, check_unknown(form.model_extra or {}, VideoForm.model_fields)

    fields = await read_fields(request, place, engine.limits.max_request_bytes)
    place.take()
    form, order, ignored = await asyncio.to_thread(check)
    for name in ("n", "num_outputs_per_prompt"):
        if getattr(form, name) > 1:
            raise InvalidRequestError("a job is one video; send one for each seed", name, "unsupported")
    spellings = _apply_minimax_fields(form)
    brief = form.to_params()
    if form.duration:  # vLLM-Omni's `seconds` is whole, so its callers send this beside it.
        ignored += ["seconds"] if form.seconds not in (None, form.duration) else []
        brief, spellings["seconds"] = replace(brief, seconds=form.duration), spellings.get("duration", "duration")
    attachments = [
        await _condition(engine, place, condition, f"conditions[{index}]")
        for index, condition in enumerate(form.conditions)
    ]
    for position, name in enumerate(order):
        listed, index = getattr(form, name), order[:position].count(name)
        param = f"{name}[{index}]" if len(listed) > 1 or name == "input_references" else name
        attachments.append(await _attachment(place, listed[index], param, _KINDS[name]))
    if any(form.start_time_seconds):
        attachments = await _with_starts(engine, attachments, form.start_time_seconds)
    return VideoRequest(replace(brief, attachments=attachments), form.seed, ignored, spellings)


def _apply_minimax_fields(form: VideoForm) -> dict[str, str]:
    """Set the fields that `target` and `conditions` stand for. Returns the name that the caller gave to each."""
    spellings, seconds = {}, form.target.duration_seconds
    if seconds and form.seconds and abs(seconds - form.seconds) >= 1:  # SGLang's callers send it rounded, too.
        cause = f"it is {seconds:g}, but seconds is {form.seconds:g}; give one of them"
        raise InvalidRequestError(cause, "target.duration_seconds")
    for name, (value, spelling) in target_fields(form.target, form).items():
        setattr(form, name, value)
        spellings[name] = spelling
    if not form.conditions:
        return spellings
    for name in _LISTS:
        if getattr(form, name):
            raise InvalidRequestError("it cannot be used beside `conditions`; give one of them", name)
    for name, value in condition_fields(form.conditions, form.task).items():
        spellings |= {name: "conditions"} if getattr(form, name) is None else {}
        setattr(form, name, value)
    if not (form.duration or form.seconds or form.num_frames) and any(each.kind != "image" for each in form.conditions):
        cause = "give it, since this server does not take the length from a reference's sound"
        raise InvalidRequestError(cause, "target.duration_seconds", "missing_required_parameter")
    return spellings


def _gather(fields: Fields) -> tuple[dict[str, Any], list[str]]:
    """The fields as one object, and the name of each reference's field, in the request's order."""
    given: dict[str, Any] = {}
    order: list[str] = []
    columns: dict[str, list[Any]] = {}  # of conditions that come a key at a time

    for name, value in flatten_fields(fields, ("extra_params", "video_params"), _decode_field):
        if value == "" and name != "prompt":
            continue
        check_switch(name, value)
        if name == "target" and isinstance(value, dict) and isinstance(given.setdefault(name, {}), dict):
            for inner, item in value.items():
                set_once(given[name], inner, item, f"target.{inner}")
        elif name == "conditions" and isinstance(value, dict):
            for inner, item in value.items():
                columns.setdefault(inner, []).append(item)
        elif name in _LISTS:
            items = value if isinstance(value, list) else [value]
            given.setdefault(name, []).extend(items)
            order.extend([name] * len(items) if name in _KINDS else [])
        elif isinstance(value, Path):
            raise InvalidRequestError(
                "it takes no file; a reference goes in input_references", name[:64], "unsupported"
            )
        elif name in VideoForm.model_fields:
            set_once(given, name, value)
        else:
            given[name] = given.get(name) or value
    if columns:
        set_once(given, "conditions", from_columns(columns))
    return given, order


def _decode_field(key: str, value: Any) -> tuple[str, Any]:
    """A form holds objects and lists as JSON, or in keys like the official client's `extra_params[frame_indices][]`."""
    name = key.partition("[")[0]
    for inner in reversed(_BRACKETS.findall(key[:200])):
        value = [value] if key.endswith("[]") and not isinstance(value, dict) else value
        value = value if inner.isdigit() else {inner: value}
    if name not in _JSON_FIELDS or not isinstance(value, str) or not value[:64].lstrip().startswith(("{", "[")):
        return name, value
    with error_param(name):
        if marks(value) > MOST_VALUES:
            raise InvalidRequestError(f"it may hold {MOST_VALUES} values", code="too_large")
        return name, decode_json(value, "field")


async def _attachment(
    place: JobReservation, source: _Link | Path | str, param: str, kind: MediaKind | None
) -> Attachment:
    if isinstance(source, _Link):
        urls = [(url, its_kind) for name, its_kind in _URLS.items() if (url := getattr(source, name)) is not None]
        if len(urls) != 1 or kind not in (None, urls[0][1]):
            raise InvalidRequestError(
                f"it needs {f'{kind}_url alone' if kind else 'one of ' + ', '.join(_URLS)}", param
            )
        url, kind = urls[0]
        source = url.url if isinstance(url, _Url) else str(url)
    return Attachment(source if isinstance(source, Path) else await place.fetch(param, source), param, kind)


async def _condition(engine: Engine, place: JobReservation, condition: Condition, param: str) -> Attachment:
    attachment = await _attachment(place, condition.uri, param, condition.kind)
    if condition.type == "video_audio" and not (await _probe(engine, attachment)).has_audio:
        raise InvalidRequestError("the video has no sound; its type is `video`", param, "no_audio_track")
    return replace(attachment, start_s=condition.start_time_seconds or 0.0)


async def _probe(engine: Engine, attachment: Attachment) -> MediaInfo:
    limits, path = engine.limits, os.fsencode(attachment.path)
    job = ProbeFile(path, attachment.kind, 0, 1, limits.max_video_seconds, limits.max_image_pixels)
    with error_param(attachment.param), io_errors("the references cannot be read"):
        return await engine.probe_media(job)


async def _with_starts(engine: Engine, attachments: list[Attachment], starts: list[float]) -> list[Attachment]:
    """They belong to the videos, and only its content tells whether an upload is one."""
    clips = [each for each in attachments if (each.kind or (await _probe(engine, each)).kind) == "video"]
    if len(starts) != len(clips):
        cause = f"it needs one number for each reference video, and has {len(starts)} for {len(clips)}"
        raise InvalidRequestError(cause, "start_time_seconds")
    return [replace(each, start_s=starts[clips.index(each)]) if each in clips else each for each in attachments]
