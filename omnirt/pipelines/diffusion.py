"""The interface that an image or video model implements."""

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
from omnirt.protocol.payload import Payload
from omnirt.runner.denoising import DiffusionModel


class ValidatedRequest(ABC):
    """A request that passed the model's checks. It holds no decoded media, so it is cheap to queue."""

    output_spec: OutputSpec

    @abstractmethod
    async def prepare_inputs(self) -> Payload:
        """Decode the request's media, and return `to_payload` of the pipeline's `inputs_type`."""


class DiffusionConfig(Struct, frozen=True):
    """A diffusion stage's parallelism and memory settings."""

    parallel_config: ParallelConfig = ParallelConfig()
    offload: bool = False  # layerwise offload: a layer's weights are on the device only while it runs
    precompute: bool = False  # layers that depend only on the timestep run once a request and are not resident
    step_cache: bool = False  # whether requests use the first-block cache by default
    tiling: bool = False  # VAE tiling, for a VAE that does not always tile
    task: str | None = None  # load only the weights that this task needs


@dataclass(frozen=True, slots=True)
class LoadContext:
    """Everything that one rank needs to load its pipeline."""

    platform: Platform
    dtype: torch.dtype
    diffusion_config: DiffusionConfig = field(default_factory=DiffusionConfig)
    mesh: Mesh = field(default_factory=Mesh)


class DiffusionSpec(StageSpec):
    """A whole diffusion pipeline as one stage. It reports memory for one rank, under `diffusion_config`."""

    name = "diffusion"
    medium: Medium
    precomputes = False  # whether `DiffusionConfig.precompute` has any effect
    diffusion_config = DiffusionConfig()

    def configured(self, diffusion_config: DiffusionConfig) -> Self:
        """Return a copy that uses `diffusion_config`, which is checked."""
        spec = copy.copy(self)
        spec.diffusion_config, spec.ranks = diffusion_config, diffusion_config.parallel_config.ranks
        spec.check_config()
        return spec

    @abstractmethod
    def check_config(self) -> None:
        """Raise `ConfigError` for parallel degrees or a task that the model does not support."""

    @abstractmethod
    def memory_flags(self) -> list[str]:
        """Return the model-specific flags that would lower its device memory."""

    @abstractmethod
    async def validate(self, params: DiffusionParams, limits: Limits) -> ValidatedRequest:
        """Make every check of a request that does not need its media decoded."""

    @abstractmethod
    def load_pipeline(self, context: LoadContext) -> DiffusionModel[Any]:
        """Load this rank's weights."""
