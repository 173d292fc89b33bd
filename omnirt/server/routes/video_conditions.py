"""`target` and `conditions`, with which MiniMax's scripts and SGLang ask for a video, as this server's fields."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, InstanceOf, WithJsonSchema

from omnirt.config.values import Integer, Positive, PositiveReal, Real
from omnirt.errors import InvalidRequestError
from omnirt.media.protocol import MediaKind

Upload = Annotated[InstanceOf[Path], WithJsonSchema({"type": "string", "format": "binary"})]

_TASKS = {"keyframe": "fl2va", "reference": "ref2va"}
_VIDEOS = ("video", "video_audio")


class Target(BaseModel):
    model_config = ConfigDict(extra="forbid")

    short_edge: Annotated[Positive, Field(lt=10**6)] | None = None
    aspect_ratio: Annotated[str, Field(max_length=32)] | None = None
    duration_seconds: Annotated[PositiveReal, Field(lt=10**6)] | None = None


class Condition(BaseModel):
    model_config = ConfigDict(extra="forbid")

    type: Literal["image", "video", "video_audio", "audio"]  # `video_audio` is a video that must have sound
    uri: str | Upload
    role: Literal["keyframe", "reference"]
    frame_index: Integer | None = None
    start_time_seconds: Annotated[Real, Field(ge=0)] | None = None

    @property
    def kind(self) -> MediaKind:
        return "video" if self.type == "video_audio" else self.type


def target_fields(target: Target, form: BaseModel) -> dict[str, tuple[Any, str]]:
    """By the name of the field that each stands for: its value, and its own name."""
    names = {"short_edge": "short_edge", "aspect_ratio": "aspect_ratio", "duration": "duration_seconds"}
    fields = {}
    for name, own in names.items():
        if (value := getattr(target, own)) is not None:
            fields[name] = value, f"target.{own}"
            if (other := getattr(form, name)) not in (None, value):
                raise InvalidRequestError(f"it is {value}, but {name} is {other}; give one of them", f"target.{own}")
    return fields


def condition_fields(conditions: Sequence[Condition], task: str | None) -> dict[str, Any]:
    """The `task` and the `frame_indices` that their roles stand for."""
    role = conditions[0].role
    for index, condition in enumerate(conditions):
        _check(condition, f"conditions[{index}]", role)
    if task not in (None, _TASKS[role]):
        raise InvalidRequestError(f"a {role} needs the task {_TASKS[role]}, and it is {task}", "conditions[0].role")
    indices = [condition.frame_index for condition in conditions] if role == "keyframe" else None
    if indices not in (None, [0], [-1], [0, -1]):
        raise InvalidRequestError("there may be a first frame, a last frame, or both in that order", "conditions")
    return {"task": _TASKS[role], "frame_indices": indices}


def _check(condition: Condition, path: str, role: str) -> None:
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


def from_columns(columns: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    """The official client sends a list of objects as `conditions[][type]` and so on, grouped by key."""
    rows: list[dict[str, Any]] = [{} for _ in range(max(map(len, columns.values())))]
    videos = [row for row, kind in zip(rows, columns.get("type", ()), strict=False) if kind in _VIDEOS]
    for key, values in columns.items():
        owners = videos if key == "start_time_seconds" and len(values) < len(rows) else rows
        if len(values) != len(owners):
            cause = f"the form does not tell which have {key[:64]}; give it to all, or send a string of JSON"
            raise InvalidRequestError(cause, "conditions")
        for row, value in zip(owners, values, strict=True):
            row[key] = value
    return rows
