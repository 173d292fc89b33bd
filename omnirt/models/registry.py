"""Which family serves a checkpoint."""

from msgspec import Struct

from omnirt.errors import ConfigError
from omnirt.models.base import Pipeline, StageSpec
from omnirt.models.cascade.pipeline import Cascade
from omnirt.models.checkpoint import Checkpoint
from omnirt.models.decoder.spec import TextSpec
from omnirt.models.piper.spec import PiperSpec
from omnirt.models.smolvlm.spec import SmolVlmSpec
from omnirt.models.whisper.spec import WhisperSpec

_FAMILIES: dict[str, type[StageSpec]] = {
    "llama": TextSpec,
    "qwen2": TextSpec,
    "qwen3": TextSpec,
    "qwen3_moe": TextSpec,
    "idefics3": SmolVlmSpec,
    "whisper": WhisperSpec,
}


class Sources(Struct, frozen=True):
    """Hub ids or folders. `model` takes whichever place in the cascade it is made for."""

    model: str | None = None
    asr: str | None = None
    llm: str | None = None
    tts: str | None = None
    voice: str | None = None


def open_pipeline(sources: Sources) -> Pipeline:
    """Reads configs, and no weights."""
    parts: dict[str, StageSpec] = {}
    for role in ("asr", "llm", "tts", "model"):
        if (source := getattr(sources, role)) is None:
            continue
        spec = _open_stage(Checkpoint(source))
        if role not in (spec.name, "model"):
            raise ConfigError(f"--{role} {source}: this model belongs under --{spec.name}")
        if spec.name in parts:
            raise ConfigError(f"{source} and --{spec.name} both give the {spec.name} model; leave one out")
        parts[spec.name] = spec
    return Cascade(list(parts.values()), sources.voice)


def _open_stage(checkpoint: Checkpoint) -> StageSpec:
    # What is at hand is looked at first, so that a cached model starts without the hub.
    if PiperSpec.recognises(checkpoint, download=False):
        return PiperSpec(checkpoint)
    if not checkpoint.find("config.json") and PiperSpec.recognises(checkpoint, download=True):
        return PiperSpec(checkpoint)
    model_type = checkpoint.json("config.json").get("model_type")
    if model_type not in _FAMILIES:
        served = f"{', '.join(_FAMILIES)} and Piper voices"
        raise ConfigError(f"{checkpoint.source} is a model of type {model_type!r}; omnirt serves {served}")
    return _FAMILIES[model_type](checkpoint)
