"""Reads a checkpoint's configs, rejects the variants that the adapter would run wrongly, and lists its components."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from omnirt.device.platform import Platform
from omnirt.errors import ConfigError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.common.diffusion.component import Component
from omnirt.models.diffusers_adapter.architectures import ARCHITECTURES, PipelineArchitecture, resolve_variant

PATCH = 2  # A DiT token covers PATCH x PATCH latents.
FRAMES_PER_LATENT = 4  # except that the first latent frame holds one
_REQUIRED_SCHEDULER_CONFIG = {"stochastic_sampling": False, "invert_sigmas": False, "use_beta_sigmas": False}


@dataclass(frozen=True, slots=True)
class AdapterConfig:
    """What a checkpoint's JSON files say about its pipeline."""

    arch: PipelineArchitecture
    tokenizer_classes: Mapping[str, str]  # by subfolder
    dit_subfolders: tuple[str, ...]
    boundary_ratio: float | None  # the timestep, from 0 to 1, below which the second DiT takes over
    scheduler_class: str
    scheduler_config: Mapping[str, Any]
    latent_channels: int
    vae_scale: int  # A latent covers this many pixels a side.

    def latent_shape(self, width: int, height: int, frames: int) -> tuple[int, int, int]:
        """Return the frames, height and width of the latents."""
        return (frames - 1) // FRAMES_PER_LATENT + 1, height // self.vae_scale, width // self.vae_scale

    def latent_tokens(self, width: int, height: int, frames: int) -> int:
        latent_frames, latent_height, latent_width = self.latent_shape(width, height, frames)
        return latent_frames * (latent_height // PATCH) * (latent_width // PATCH)


class AdapterComponents:
    """A pipeline's models, without the submodules that generating from text does not use."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self.config = checkpoint, _read_config(checkpoint)
        self.text_encoders = [
            Component(checkpoint, te.subfolder, te.class_name, tp_plan=te.tp_plan, adapt=partial(_drop, te.unused))
            for te in self.config.arch.text_encoders
        ]
        self.vae = Component(checkpoint, "vae", adapt=partial(_drop, ("encoder", "quant_conv")))

    def dits(self, platform: Platform | None = None) -> list[Component]:
        """Return the DiTs. Without a platform they can be sized but not run."""
        arch, subfolders = self.config.arch, self.config.dit_subfolders
        adapt = partial(arch.adapt_dit, platform) if arch.adapt_dit and platform else None
        return [Component(self._checkpoint, name, tp_plan=arch.tp_plan, adapt=adapt) for name in subfolders]

    def vae_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if self.config.arch.fp32_latents else dtype


def _drop(paths: Sequence[str], root: Any) -> None:
    for path in paths:
        parent, _, name = path.rpartition(".")
        setattr(root.get_submodule(parent), name, None)


def _read_config(checkpoint: Checkpoint) -> AdapterConfig:
    index = checkpoint.json("model_index.json", required=False)
    pipeline_class = (index or checkpoint.json("modular_model_index.json")).get("_class_name")
    arch = ARCHITECTURES.get(str(pipeline_class))
    if not index or arch is None:
        served = f"MiniMax-H3 and, with a model_index.json, {', '.join(ARCHITECTURES)}"
        raise ConfigError(f"{checkpoint.source} is a {pipeline_class}; of diffusers' pipelines omnirt serves {served}")
    boundary_ratio = index.get("boundary_ratio")
    dits = ("transformer",) if boundary_ratio is None else ("transformer", "transformer_2")
    expected = dict.fromkeys(dits, (arch.dit_class,)) | {"vae": (arch.vae_class,), "scheduler": arch.schedulers}
    expected |= {encoder.subfolder: (encoder.class_name,) for encoder in arch.text_encoders}
    for subfolder, classes in expected.items():
        if (actual := _class_name(index, subfolder)) not in classes:
            cause = f"omnirt serves {arch.name} with {' or '.join(classes)}"
            raise ConfigError(f"the {subfolder} of {checkpoint.source} is {actual or 'missing'}; {cause}")
    for subfolder in dits:
        dit = _read_checked(checkpoint, f"{subfolder}/config.json", arch.required_config)
    for encoder in arch.text_encoders:
        _read_checked(checkpoint, f"{encoder.subfolder}/config.json", {})
    vae = _read_checked(checkpoint, "vae/config.json", {})
    channels = vae.get("z_dim") or vae.get("latent_channels", 16)
    if dit.get("in_channels") not in (None, channels * (PATCH**2 if arch.packed else 1)):
        cause = f"its transformer takes {dit['in_channels']} channels, so it needs more than a prompt"
        raise ConfigError(f"omnirt does not serve this variant of {arch.name}, {checkpoint.source}: {cause}")
    arch = resolve_variant(arch, index, dit)
    defaults = index.get("_usual", {})  # a tiny checkpoint's default size; diffusers ignores keys that start with _
    tokenizers = [encoder.tokenizer_subfolder for encoder in arch.text_encoders]
    return AdapterConfig(
        replace(arch, **{name: defaults[name] for name in ("width", "height", "frames") if name in defaults}),
        {subfolder: _class_name(index, subfolder) or "AutoTokenizer" for subfolder in tokenizers},
        dits,
        boundary_ratio,
        str(_class_name(index, "scheduler")),
        _read_checked(checkpoint, "scheduler/scheduler_config.json", _REQUIRED_SCHEDULER_CONFIG),
        channels,
        vae.get("scale_factor_spatial") or 8,
    )


def _class_name(index: Mapping[str, Any], subfolder: str) -> str | None:
    match index.get(subfolder):
        case ["diffusers" | "transformers", str(name), *_]:
            return name
        case [str(module), str(name), *_]:  # the checkpoint's own code
            return f"{module}.{name}"
    return None


def _read_checked(checkpoint: Checkpoint, name: str, required: Mapping[str, Any]) -> dict[str, Any]:
    """Read a config file, rejecting it if it is quantized or contradicts `required`."""
    config = checkpoint.json(name)
    for key, value in {"quantization_config": None, **required}.items():
        if config.get(key, value) != value:
            raise ConfigError(f"{name} of {checkpoint.source} sets {key}; omnirt does not serve that variant")
    return config
