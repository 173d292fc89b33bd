"""Parses POST /v1/videos as OpenAI, vLLM-Omni and SGLang (`target`, `conditions`) spell it, and loads references."""

import asyncio
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, InstanceOf, WithJsonSchema
from starlette.requests import Request

from omnirt.config.values import Integer, OneOrMore, Positive, PositiveReal, Real
from omnirt.engine.engine import Engine
from omnirt.engine.requests.validation import error_param, validate
from omnirt.errors import InvalidRequestError
from omnirt.media.protocol import MediaInfo, MediaKind, ProbeFile
from omnirt.protocol.diffusion import Attachment, DiffusionParams
from omnirt.server.http.forms import Fields, read_video_fields
from omnirt.server.http.parsing import MAX_VALUES, count_separators, decode_json
from omnirt.server.routes.unknown_fields import check_switch, check_unknown, flatten_fields, set_once
from omnirt.services.diffusion import VideoGenerationRequest
from omnirt.services.storage import io_errors
from omnirt.services.videos.queue import JobReservation

_REFERENCE_KINDS: dict[str, MediaKind | None] = {
    "input_reference": None,
    "input_references": None,
    "image_reference": "image",
    "video_reference": "video",
    "audio_reference": "audio",
}
_URL_KINDS: dict[str, MediaKind] = {"image_url": "image", "video_url": "video", "audio_url": "audio"}
_LIST_FIELDS = (*_REFERENCE_KINDS, "frame_indices", "start_time_seconds")
_JSON_FIELDS = (*_LIST_FIELDS, "extra_params", "video_params", "target", "conditions")
_TASK_OF_ROLE = {"keyframe": "fl2va", "reference": "ref2va"}
_VIDEO_TYPES = ("video", "video_audio")
_BRACKETS = re.compile(r"\[(\w+)\]")


class _Url(BaseModel):
    url: str


class _Link(BaseModel):
    model_config = ConfigDict(extra="forbid")

    image_url: str | _Url | None = None
    video_url: str | _Url | None = None
    audio_url: str | _Url | None = None


_UploadedFile = Annotated[InstanceOf[Path], WithJsonSchema({"type": "string", "format": "binary"})]
_References = OneOrMore[_Link | _UploadedFile | str]


class Target(BaseModel):
    model_config = ConfigDict(extra="forbid")

    short_edge: Annotated[Positive, Field(lt=10**6)] | None = None
    aspect_ratio: Annotated[str, Field(max_length=32)] | None = None
    duration_seconds: Annotated[PositiveReal, Field(lt=10**6)] | None = None


class Condition(BaseModel):
    model_config = ConfigDict(extra="forbid")

    type: Literal["image", "video", "video_audio", "audio"]  # `video_audio` is a video that must have audio
    uri: str | _UploadedFile
    role: Literal["keyframe", "reference"]
    frame_index: Integer | None = None
    start_time_seconds: Annotated[Real, Field(ge=0)] | None = None

    @property
    def kind(self) -> MediaKind:
        return "video" if self.type == "video_audio" else self.type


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
    params: DiffusionParams
    seed: int | None
    ignored: list[str]
    client_names: dict[str, str]  # the client's name for a field of `params`, where it differs

    @contextmanager
    def client_field_names(self) -> Iterator[None]:
        """Make errors in the block name a field as the client sent it."""
        try:
            yield
        except InvalidRequestError as error:
            if error.param not in self.client_names:
                raise
            raise InvalidRequestError(error.cause, self.client_names[error.param], error.code) from None


async def read_video_request(engine: Engine, request: Request, reservation: JobReservation) -> VideoRequest:
    def parse() -> tuple[VideoForm, list[str], list[str]]:
        values, order = _merge_fields(fields)
        form = validate(VideoForm, values)
        return form, order, check_unknown(form.model_extra or {}, VideoForm.model_fields)

    fields = await read_video_fields(request, reservation, engine.limits)
    reservation.enqueue()
    form, order, ignored = await asyncio.to_thread(parse)
    for name in ("n", "num_outputs_per_prompt"):
        if getattr(form, name) > 1:
            raise InvalidRequestError("a job is one video; send one for each seed", name, "unsupported")
    client_names = _apply_target(form)
    if form.conditions:
        client_names |= _apply_conditions(form)
    params = form.to_params()
    if form.duration:  # vLLM-Omni's `seconds` is whole, so its clients send this beside it.
        ignored += ["seconds"] if form.seconds not in (None, form.duration) else []
        params = replace(params, seconds=form.duration)
        client_names["seconds"] = client_names.get("duration", "duration")
    attachments = [
        await _load_condition(engine, reservation, condition, f"conditions[{index}]")
        for index, condition in enumerate(form.conditions)
    ]
    for position, name in enumerate(order):
        sources, index = getattr(form, name), order[:position].count(name)
        param = f"{name}[{index}]" if len(sources) > 1 or name == "input_references" else name
        attachments.append(await _load_reference(reservation, sources[index], param, _REFERENCE_KINDS[name]))
    if any(form.start_time_seconds):
        attachments = await _assign_start_times(engine, attachments, form.start_time_seconds)
    return VideoRequest(replace(params, attachments=attachments), form.seed, ignored, client_names)


def _apply_target(form: VideoForm) -> dict[str, str]:
    """Copy `target` into the form's own fields. Returns the client's name for each field that it set."""
    client_names, seconds = {}, form.target.duration_seconds
    if seconds and form.seconds and abs(seconds - form.seconds) >= 1:  # SGLang's clients send it rounded, too.
        cause = f"it is {seconds:g}, but seconds is {form.seconds:g}; give one of them"
        raise InvalidRequestError(cause, "target.duration_seconds")
    for key, value in form.target.model_dump(exclude_none=True).items():
        name = "duration" if key == "duration_seconds" else key
        if (other := getattr(form, name)) not in (None, value):
            raise InvalidRequestError(f"it is {value}, but {name} is {other}; give one of them", f"target.{key}")
        setattr(form, name, value)
        client_names[name] = f"target.{key}"
    return client_names


def _apply_conditions(form: VideoForm) -> dict[str, str]:
    """Set `task` and `frame_indices` from the conditions' roles. Returns the client's names, as `_apply_target`."""
    for name in _LIST_FIELDS:
        if getattr(form, name):
            raise InvalidRequestError("it cannot be used beside `conditions`; give one of them", name)
    role = form.conditions[0].role
    for index, condition in enumerate(form.conditions):
        _check_condition(condition, f"conditions[{index}]", role)
    task = _TASK_OF_ROLE[role]
    if form.task not in (None, task):
        raise InvalidRequestError(f"a {role} needs the task {task}, and it is {form.task}", "conditions[0].role")
    indices = [condition.frame_index for condition in form.conditions] if role == "keyframe" else None
    if indices not in (None, [0], [-1], [0, -1]):
        raise InvalidRequestError("there may be a first frame, a last frame, or both in that order", "conditions")
    if not (form.duration or form.seconds or form.num_frames) and any(each.kind != "image" for each in form.conditions):
        cause = "give it, since this server does not take the length from a reference's audio"
        raise InvalidRequestError(cause, "target.duration_seconds", "missing_required_parameter")
    values = {"task": task, "frame_indices": indices}
    client_names = {name: "conditions" for name in values if getattr(form, name) is None}
    for name, value in values.items():
        setattr(form, name, value)
    return client_names


def _check_condition(condition: Condition, path: str, role: str) -> None:
    keyframe = condition.role == "keyframe"
    for field, wrong, cause in (
        ("role", condition.role != role, "keyframes and references cannot be mixed"),
        ("type", keyframe and condition.type != "image", "a keyframe is an image"),
        ("frame_index", keyframe and condition.frame_index not in (0, -1), "it must be 0 (first frame) or -1 (last)"),
        ("frame_index", not keyframe and condition.frame_index is not None, "only a keyframe has one"),
        ("start_time_seconds", condition.start_time_seconds and condition.kind != "video", "only a video has one"),
    ):
        if wrong:
            raise InvalidRequestError(cause, f"{path}.{field}")


def _conditions_from_columns(columns: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    """The official client sends a list of objects as `conditions[][type]` and so on, grouped by key."""
    rows: list[dict[str, Any]] = [{} for _ in range(max(map(len, columns.values())))]
    videos = [row for row, kind in zip(rows, columns.get("type", ()), strict=False) if kind in _VIDEO_TYPES]
    for key, values in columns.items():
        owners = videos if key == "start_time_seconds" and len(values) < len(rows) else rows
        if len(values) != len(owners):
            cause = f"the form does not tell which have {key[:64]}; give it to all, or send a string of JSON"
            raise InvalidRequestError(cause, "conditions")
        for row, value in zip(owners, values, strict=True):
            row[key] = value
    return rows


def _merge_fields(fields: Fields) -> tuple[dict[str, Any], list[str]]:
    """Return the fields as one object, and the field name of each reference in the request's order."""
    values: dict[str, Any] = {}
    order: list[str] = []
    columns: dict[str, list[Any]] = {}  # of conditions that come a key at a time

    for name, value in flatten_fields(fields, ("extra_params", "video_params"), _decode_field):
        if value == "" and name != "prompt":
            continue
        check_switch(name, value)
        if name == "target" and isinstance(value, dict) and isinstance(values.setdefault(name, {}), dict):
            for inner, item in value.items():
                set_once(values[name], inner, item, f"target.{inner}")
        elif name == "conditions" and isinstance(value, dict):
            for inner, item in value.items():
                columns.setdefault(inner, []).append(item)
        elif name in _LIST_FIELDS:
            items = value if isinstance(value, list) else [value]
            values.setdefault(name, []).extend(items)
            order.extend([name] * len(items) if name in _REFERENCE_KINDS else [])
        elif isinstance(value, Path):
            cause = "it takes no file; a reference goes in input_references"
            raise InvalidRequestError(cause, name[:64], "unsupported")
        elif name in VideoForm.model_fields:
            set_once(values, name, value)
        else:
            values[name] = values.get(name) or value
    if columns:
        set_once(values, "conditions", _conditions_from_columns(columns))
    return values, order


def _decode_field(key: str, value: Any) -> tuple[str, Any]:
    """A form holds objects and lists as JSON, or in keys like the official client's `extra_params[frame_indices][]`."""
    name = key.partition("[")[0]
    for inner in reversed(_BRACKETS.findall(key[:200])):
        value = [value] if key.endswith("[]") and not isinstance(value, dict) else value
        value = value if inner.isdigit() else {inner: value}
    if name not in _JSON_FIELDS or not isinstance(value, str) or not value[:64].lstrip().startswith(("{", "[")):
        return name, value
    with error_param(name):
        if count_separators(value) > MAX_VALUES:
            raise InvalidRequestError(f"it may hold {MAX_VALUES} values", code="too_large")
        return name, decode_json(value, "field")


async def _load_reference(
    reservation: JobReservation, source: _Link | Path | str, param: str, kind: MediaKind | None
) -> Attachment:
    if isinstance(source, _Link):
        urls = [(url, url_kind) for name, url_kind in _URL_KINDS.items() if (url := getattr(source, name)) is not None]
        if len(urls) != 1 or kind not in (None, urls[0][1]):
            expected = f"{kind}_url alone" if kind else f"one of {', '.join(_URL_KINDS)}"
            raise InvalidRequestError(f"it needs {expected}", param)
        url, kind = urls[0]
        source = url.url if isinstance(url, _Url) else str(url)
    return Attachment(source if isinstance(source, Path) else await reservation.fetch(param, source), param, kind)


async def _load_condition(engine: Engine, reservation: JobReservation, condition: Condition, param: str) -> Attachment:
    attachment = await _load_reference(reservation, condition.uri, param, condition.kind)
    if condition.type == "video_audio" and not (await _probe(engine, attachment)).has_audio:
        raise InvalidRequestError("the video has no audio; its type is `video`", param, "no_audio_track")
    return replace(attachment, start_s=condition.start_time_seconds or 0.0)


async def _probe(engine: Engine, attachment: Attachment) -> MediaInfo:
    limits, path = engine.limits, os.fsencode(attachment.path)
    job = ProbeFile(path, attachment.kind, 0, 1, limits.max_video_seconds, limits.max_image_pixels)
    with error_param(attachment.param), io_errors("the references cannot be read"):
        return await engine.probe_media(job)


async def _assign_start_times(engine: Engine, attachments: list[Attachment], starts: list[float]) -> list[Attachment]:
    """Give each reference video its start time. Only an upload's content tells whether it is a video."""
    clips = [each for each in attachments if (each.kind or (await _probe(engine, each)).kind) == "video"]
    if len(starts) != len(clips):
        cause = f"it needs one number for each reference video, and has {len(starts)} for {len(clips)}"
        raise InvalidRequestError(cause, "start_time_seconds")
    return [replace(each, start_s=starts[clips.index(each)]) if each in clips else each for each in attachments]
