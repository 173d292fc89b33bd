"""What a family that makes pictures or video provides."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

import torch
from msgspec import Struct

from omnirt.config.schema import Limits
from omnirt.models.base import StageSpec
from omnirt.parallel.mesh import Degrees, Mesh
from omnirt.platforms.base import Platform
from omnirt.runtime.denoising import Painter
from omnirt.runtime.messages import Payload

Medium = Literal["image", "video"]


@dataclass(frozen=True, slots=True)
class Attachment:
    """A file that came with a request. It is its sender's to remove, once the request has ended."""

    path: Path
    param: str  # what errors call it
    kind: Literal["image", "video", "audio"] | None = None  # None leaves that to its content
    start_s: float = 0.0


@dataclass(frozen=True, slots=True)
class Brief:
    """What a caller asked for, under the API's names. None leaves a choice to the model."""

    prompt: str
    negative_prompt: str | None = None
    width: int | None = None
    height: int | None = None
    aspect_ratio: str | None = None
    short_edge: int | None = None
    seconds: float | None = None
    num_frames: int | None = None
    fps: float | None = None
    num_inference_steps: int | None = None
    guidance_scale: float | None = None
    true_cfg_scale: float | None = None
    flow_shift: float | None = None
    audio_flow_shift: float | None = None
    generate_sound: bool | None = None
    task: str | None = None
    frame_indices: tuple[int, ...] | None = None
    step_cache: bool | None = None  # None: as the stage's `cache_backend` says
    attachments: Sequence[Attachment] = ()


class Outline(Struct, frozen=True):
    """What will be made."""

    width: int
    height: int
    steps: int
    frames: int = 1
    fps: float = 0.0
    sample_rate: int = 0  # of its sound, if it has any


class Commission(ABC):
    """A request that the model has accepted. It holds no decoded media, so it may wait in a queue."""

    outline: Outline

    @abstractmethod
    async def order(self) -> Payload:
        """The stage's input, for which its media are decoded now."""


class Arrangement(Struct, frozen=True):
    """How a stage is laid on its devices."""

    degrees: Degrees = Degrees()
    offload: bool = False  # the layers' weights stay on the host, and each visits the device for its turn
    precompute: bool = False  # weights that only the timestep passes through are used once a request, and not kept
    step_cache: bool = False  # for requests that do not say
    tiling: bool = False  # of a VAE that does not always tile
    task: str | None = None  # only what this task needs is loaded


@dataclass(frozen=True, slots=True)
class Studio:
    """What one rank loads its painter with."""

    platform: Platform
    dtype: torch.dtype
    arrangement: Arrangement = field(default_factory=Arrangement)
    mesh: Mesh = field(default_factory=Mesh)


class PainterSpec(StageSpec):
    """A whole diffusion pipeline as one stage. Its sizes are those of one rank, as it is arranged."""

    name = "diffusion"
    medium: Medium
    precomputes = False  # it has weights that `Arrangement.precompute` keeps off the device
    arrangement = Arrangement()

    def arranged(self, arrangement: Arrangement) -> Self:
        spec = copy.copy(self)
        spec.arrangement, spec.ranks = arrangement, arrangement.degrees.ranks
        spec.check_arrangement()
        return spec

    @abstractmethod
    def check_arrangement(self) -> None:
        """Refuse degrees that the model's shapes do not allow, and a task that it lacks."""

    @abstractmethod
    def savings(self) -> list[str]:
        """The flags of its own family with which it would need less of a device."""

    @abstractmethod
    async def review(self, brief: Brief, limits: Limits) -> Commission:
        """Refuse all that can be known to be wrong without decoding its media."""

    @abstractmethod
    def painter(self, studio: Studio) -> Painter[Any]: ...
