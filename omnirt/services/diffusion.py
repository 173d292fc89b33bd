"""Requests for pictures and video."""

import asyncio
import contextlib
import re
import secrets
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from omnirt.config.schema import Deployment
from omnirt.config.values import Integer, OneOrMore, Positive, PositiveReal, Real
from omnirt.engine.engine import Engine
from omnirt.engine.outputs import Events
from omnirt.engine.requests.validation import check_length
from omnirt.errors import InvalidRequestError
from omnirt.pipelines.diffusion import DiffusionSpec, ValidatedRequest
from omnirt.protocol.diffusion import Attachment, DiffusionParams, Medium

_ROUTES = {"image": "/v1/images/generations", "video": "/v1/videos"}
_PROBES = 4  # requests whose files are looked at, each by a process, at once


class DiffusionService:
    def __init__(self, engine: Engine, deployment: Deployment) -> None:
        self._engine, self._limits = engine, engine.limits
        self.stage, last = len(engine.info.stages) - 1, engine.memory_plan.placement.specs[-1]
        self._spec, settings = last if isinstance(last, DiffusionSpec) else None, deployment.stage(self.stage)
        self.medium = self._spec.medium if self._spec else None
        self.slots = settings.num_replicas * settings.max_num_seqs if self._spec else 0  # requests at once
        # What a stored job names its model by: the same from any working directory, and under any served name.
        self.checkpoint = str(last.checkpoint.folder.resolve()) if last.checkpoint.folder else last.checkpoint.source
        self._probes = asyncio.Semaphore(_PROBES)
        self.default_seed = settings.default_sampling_params.seed

    def check_medium(self, medium: Medium) -> DiffusionSpec:
        if self._spec is None or self._spec.medium != medium:
            hint = f"use {_ROUTES[self.medium]}" if self.medium else f"serve a model that generates {medium}s"
            raise InvalidRequestError(f"{self._engine.info.name} makes no {medium}s; {hint}", "model", "unsupported")
        return self._spec

    async def validate(self, medium: Medium, brief: DiffusionParams) -> ValidatedRequest:
        spec, most = self.check_medium(medium), self._limits.max_prompt_characters
        check_length(brief.prompt, most, "prompt")
        check_length(brief.negative_prompt or "", most, "negative_prompt")
        async with self._probes if brief.attachments else contextlib.nullcontext():
            return await spec.validate(brief, self._limits)

    def seed(self, given: int | None) -> int:
        """One that is drawn is small, so that every JSON reader keeps it exact."""
        return next(seed for seed in (given, self.default_seed, secrets.randbits(31)) if seed is not None)

    def generate(self, commission: ValidatedRequest, seed: int, admitted: bool = False) -> Events:
        """It is `admitted` if it has had its place in a queue already."""
        assert self.medium is not None
        return self._engine.generate(self.medium, commission.prepare_inputs, seed, admitted)


_SIZE = re.compile(r"\s*([1-9][0-9]{0,5})\s*[xX×*]\s*([1-9][0-9]{0,5})\s*")
_Scale = Annotated[Real, Field(ge=0, le=100)]
_Extent = Annotated[Positive, Field(lt=10**6)]


def _whole_characters(value: object) -> object:
    if isinstance(value, str):
        value.encode()  # Half of a surrogate pair raises a ValueError.
    return value


def _in_64_bits(seed: int) -> int:
    if not -(2**63) <= seed < 2**63:  # pydantic's own message would round the bounds.
        raise ValueError(f"it must be from {-(2**63)} to {2**63 - 1}")
    return seed


_Words = Annotated[str, BeforeValidator(_whole_characters)]


class ImageGenerationRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    prompt: _Words
    negative_prompt: _Words | None = None
    size: str | None = None
    width: _Extent | None = None
    height: _Extent | None = None
    aspect_ratio: Annotated[str, Field(max_length=32)] | None = None
    seed: Annotated[Integer, AfterValidator(_in_64_bits), Field(json_schema_extra={"format": "int64"})] | None = None
    num_inference_steps: Annotated[Positive, Field(le=200)] | None = None
    guidance_scale: _Scale | None = None
    true_cfg_scale: _Scale | None = None
    flow_shift: PositiveReal | None = None

    def to_params(self, attachments: Sequence[Attachment] = ()) -> DiffusionParams:
        return DiffusionParams(**self._asked(), attachments=attachments)

    def _asked(self) -> dict[str, Any]:
        asked = {
            name: getattr(self, name) for name in type(self).model_fields if name in DiffusionParams.__annotations__
        }
        if self.size in (None, "auto"):
            return asked
        if not (size := _SIZE.fullmatch(self.size or "")):
            raise InvalidRequestError("it must be WIDTHxHEIGHT, such as 1024x768, or auto", "size")
        sides = {"width": int(size[1]), "height": int(size[2])}
        for name, side in sides.items():
            if asked[name] not in (None, side):
                raise InvalidRequestError(f"it is {asked[name]}, but size says {side}; give one of them", name)
        return asked | sides


class VideoGenerationRequest(ImageGenerationRequest):
    short_edge: _Extent | None = None
    seconds: Annotated[PositiveReal, Field(lt=10**6)] | None = None
    num_frames: _Extent | None = None
    fps: Annotated[Real, Field(ge=1, le=240)] | None = None
    audio_flow_shift: PositiveReal | None = None
    generate_sound: bool | None = None
    task: Annotated[str, Field(max_length=32)] | None = None
    frame_indices: Annotated[OneOrMore[Integer], Field(max_length=16)] | None = None
    quality: Literal["lossless", "high"] | None = None

    def _asked(self) -> dict[str, Any]:
        indices = None if self.frame_indices is None else tuple(self.frame_indices)
        return super()._asked() | {"frame_indices": indices, "step_cache": self.quality and self.quality == "high"}
