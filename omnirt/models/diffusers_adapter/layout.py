"""What a checkpoint's small files say of its pipeline. Whatever the adapter would get wrong is refused here."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from omnirt.errors import ConfigError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.diffusers_adapter.families import FAMILIES, Family, member

PATCH = 2  # latents to each side of a denoiser's row
FRAMES_A_LATENT = 4  # after the first, which has one
_PLAIN_SCHEDULE = {"stochastic_sampling": False, "invert_sigmas": False, "use_beta_sigmas": False}


@dataclass(frozen=True, slots=True)
class Layout:
    family: Family
    tokenizers: Mapping[str, str]  # their classes, by subfolder
    denoisers: tuple[str, ...]  # their subfolders
    boundary: float | None  # the noise level, from 0 to 1, below which the second denoiser takes over
    scheduler: str
    schedule: Mapping[str, Any]  # its arguments
    channels: int  # of the latents
    scale: int  # pixels to each side of a latent

    def latent_shape(self, width: int, height: int, frames: int) -> tuple[int, int, int]:
        return (frames - 1) // FRAMES_A_LATENT + 1, height // self.scale, width // self.scale

    def rows(self, width: int, height: int, frames: int) -> int:
        length, down, across = self.latent_shape(width, height, frames)
        return length * (down // PATCH) * (across // PATCH)


def read_layout(checkpoint: Checkpoint) -> Layout:
    index = checkpoint.json("model_index.json", required=False)
    kind = (index or checkpoint.json("modular_model_index.json")).get("_class_name")
    if not index or (family := FAMILIES.get(str(kind))) is None:
        served = f"MiniMax-H3 and, with a model_index.json, {', '.join(FAMILIES)}"
        raise ConfigError(f"{checkpoint.source} is a {kind}; of diffusers' pipelines omnirt serves {served}")
    boundary = index.get("boundary_ratio")
    denoisers = ("transformer",) if boundary is None else ("transformer", "transformer_2")
    wanted = dict.fromkeys(denoisers, (family.denoiser,)) | {"vae": (family.vae,), "scheduler": family.schedulers}
    for part, kinds in (wanted | {reader.encoder: (reader.kind,) for reader in family.readers}).items():
        if (found := _class_of(index, part)) not in kinds:
            cause = f"omnirt serves {family.name} with {' or '.join(kinds)}"
            raise ConfigError(f"the {part} of {checkpoint.source} is {found or 'missing'}; {cause}")
    for part in denoisers:
        denoiser = _settings(checkpoint, f"{part}/config.json", family.variants)
    for reader in family.readers:
        _settings(checkpoint, f"{reader.encoder}/config.json", {})
    vae = _settings(checkpoint, "vae/config.json", {})
    channels = vae.get("z_dim") or vae.get("latent_channels", 16)
    if (taken := denoiser.get("in_channels")) not in (None, channels * (PATCH**2 if family.packed else 1)):
        cause = f"its transformer takes {taken} channels, so it needs more than a prompt"
        raise ConfigError(f"omnirt does not serve this variant of {family.name}, {checkpoint.source}: {cause}")
    family = member(family, index, denoiser)
    usual = index.get("_usual", {})  # A tiny checkpoint's sizes. diffusers passes over names that begin so.
    return Layout(
        replace(family, **{name: usual[name] for name in ("width", "height", "frames") if name in usual}),
        {reader.tokenizer: _class_of(index, reader.tokenizer) or "AutoTokenizer" for reader in family.readers},
        denoisers,
        boundary,
        str(_class_of(index, "scheduler")),
        _settings(checkpoint, "scheduler/scheduler_config.json", _PLAIN_SCHEDULE),
        channels,
        vae.get("scale_factor_spatial") or 8,
    )


def _class_of(index: Mapping[str, Any], part: str) -> str | None:
    match index.get(part):
        case ["diffusers" | "transformers", str(name), *_]:
            return name
        case [str(module), str(name), *_]:  # the checkpoint's own code
            return f"{module}.{name}"
    return None


def _settings(checkpoint: Checkpoint, name: str, required: Mapping[str, Any]) -> dict[str, Any]:
    settings = checkpoint.json(name)
    for key, value in {"quantization_config": None, **required}.items():
        if settings.get(key, value) != value:
            raise ConfigError(f"{name} of {checkpoint.source} sets {key}; omnirt does not serve that variant")
    return settings
