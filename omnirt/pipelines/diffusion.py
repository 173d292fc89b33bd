"""What a family that makes pictures or video provides."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from msgspec import Struct

from omnirt.config.schema import Limits
from omnirt.device.platform import Platform
from omnirt.parallel.mesh import Mesh, ParallelConfig
from omnirt.pipelines.base import StageSpec
from omnirt.protocol.diffusion import DiffusionParams, Medium, OutputSpec
from omnirt.protocol.stage import Payload
from omnirt.runner.denoising import DiffusionPipeline


class ValidatedRequest(ABC):
    """A request that the model has accepted. It holds no decoded media, so it may wait in a queue."""

    output_spec: OutputSpec

    @abstractmethod
    async def prepare_inputs(self) -> Payload:
        """The stage's input, for which its media are decoded now."""


class DiffusionConfig(Struct, frozen=True):
    """How a stage is laid on its devices."""

    parallel_config: ParallelConfig = ParallelConfig()
    offload: bool = False  # the layers' weights stay on the host, and each visits the device for its turn
    precompute: bool = False  # weights that only the timestep passes through are used once a request, and not kept
    step_cache: bool = False  # for requests that do not say
    tiling: bool = False  # of a VAE that does not always tile
    task: str | None = None  # only what this task needs is loaded


@dataclass(frozen=True, slots=True)
class LoadContext:
    """What one rank loads its painter with."""

    platform: Platform
    dtype: torch.dtype
    diffusion_config: DiffusionConfig = field(default_factory=DiffusionConfig)
    mesh: Mesh = field(default_factory=Mesh)


class DiffusionSpec(StageSpec):
    """A whole diffusion pipeline as one stage. Its sizes are those of one rank, as it is arranged."""

    name = "diffusion"
    medium: Medium
    precomputes = False  # it has weights that `DiffusionConfig.precompute` keeps off the device
    diffusion_config = DiffusionConfig()

    def configured(self, diffusion_config: DiffusionConfig) -> Self:
        spec = copy.copy(self)
        spec.diffusion_config, spec.ranks = diffusion_config, diffusion_config.parallel_config.ranks
        spec.check_config()
        return spec

    @abstractmethod
    def check_config(self) -> None:
        """Refuse degrees that the model's shapes do not allow, and a task that it lacks."""

    @abstractmethod
    def memory_flags(self) -> list[str]:
        """The flags of its own family with which it would need less of a device."""

    @abstractmethod
    async def validate(self, brief: DiffusionParams, limits: Limits) -> ValidatedRequest:
        """Refuse all that can be known to be wrong without decoding its media."""

    @abstractmethod
    def load_pipeline(self, studio: LoadContext) -> DiffusionPipeline[Any]: ...
