"""Which family serves a checkpoint."""

from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from omnirt.errors import ConfigError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.causal_lm.spec import CausalLMSpec
from omnirt.models.cosyvoice3.pipeline import CosyVoice3Pipeline
from omnirt.models.minicpm_o.pipeline import MiniCpmOPipeline
from omnirt.models.piper.pipeline import PiperPipeline
from omnirt.models.qwen3_omni.pipeline import Qwen3OmniPipeline
from omnirt.models.smolvlm.spec import SmolVlmSpec
from omnirt.models.vllm.spec import VllmSpec
from omnirt.models.whisper.spec import WhisperSpec
from omnirt.pipelines.base import Pipeline, StageSpec
from omnirt.pipelines.cascade import CascadePipeline
from omnirt.pipelines.diffusion import DiffusionSpec
from omnirt.pipelines.omni import OmniPipeline
from omnirt.pipelines.tts import TTSPipeline
from omnirt.text.pronunciations import Pronunciations

_QWEN3_OMNI, _MINICPM_O = "qwen3_omni_moe", "minicpmo"
_WHOLE: dict[str | None, Callable[[Checkpoint, str | None], OmniPipeline]]
_WHOLE = {_QWEN3_OMNI: Qwen3OmniPipeline, _MINICPM_O: MiniCpmOPipeline}
_SMALL = 10**10  # parameters
# The last two are of MiniMax-H3 in its native layout, so that its spec can say which to use.
_PIPELINE_INDEXES = (
    "modular_model_index.json",
    "model_index.json",
    "FL2VA/model_index.json",
    "Ref2VA/model_index.json",
)
_PAINTERS = "diffusers' MiniMax-H3, Qwen-Image, Flux and Wan"
_ROLES = ("asr", "llm", "tts")
_FLAGS = (*_ROLES, "model")
_FAMILIES: dict[str, type[StageSpec]] = {
    "llama": CausalLMSpec,
    "qwen2": CausalLMSpec,
    "qwen3": CausalLMSpec,
    "qwen3_moe": CausalLMSpec,
    "idefics3": SmolVlmSpec,
    "whisper": WhisperSpec,
}
_SPEAKERS: tuple[type[TTSPipeline], ...] = (CosyVoice3Pipeline, PiperPipeline)


class Sources(Struct, frozen=True):
    """Folders, hub ids or `ID@REVISION`. `model` takes whichever place in the cascade it is made for."""

    model: str | None = None
    asr: str | None = None
    llm: str | None = None
    tts: str | None = None
    voice: str | None = None
    vllm: dict[int, dict[str, Any]] = {}  # the ids of the stages that vLLM runs, and their engine arguments
    pronunciations: dict[str, str] = {}


class OwnDeployment(Struct, frozen=True):
    name: str
    full_size: bool  # Its platform sections place the published model; a small stand-in needs none of that.


def open_pipeline(sources: Sources) -> Pipeline:
    """Reads configs, and no weights."""
    named = _named(sources)
    if sources.pronunciations and not any(map(_speaker, named.values())):
        raise ConfigError("pronunciations are set, but only a --tts model, Piper or CosyVoice3, takes them")
    if native := _native(named, sources):
        return native
    writers: list[StageSpec] = []
    speaker = None
    for stage_id, (role, checkpoint) in enumerate(_by_role(named).items()):
        if role == VllmSpec.name and stage_id in sources.vllm:
            writers.append(VllmSpec(checkpoint, sources.vllm[stage_id]))
        elif family := _speaker(checkpoint):
            speaker = family(checkpoint, Pronunciations(sources.pronunciations))
        else:
            writers.append(_open_stage(checkpoint))
    painter = _painter(Checkpoint(sources.model)) if sources.model and "model" not in named else None
    cascade = CascadePipeline(writers, speaker, sources.voice, painter)
    for stage_id, stage in enumerate(cascade.stages):
        if stage_id in sources.vllm and not isinstance(stage, VllmSpec):
            raise ConfigError(
                f"stage {stage_id} ({stage.name}) has engine: vllm, which runs only chat models; "
                "set it on the llm stage alone, as --llm-engine vllm does"
            )
    return cascade


def pin(sources: Sources, revision: str | None = None) -> Sources:
    """With each model on the hub at one commit, so that a branch that moves later changes no worker's files.

    `revision` is that of `model`, or else of the only model that is on the hub.
    """
    named = {flag: source for flag in _FLAGS if (source := getattr(sources, flag))}
    if revision is not None:
        flags = ["model"] if sources.model else [flag for flag in named if not Checkpoint(named[flag]).folder]
        if len(flags) != 1:
            cure = "write each one's as --llm ID@REVISION" if flags else "a folder has none"
            raise ConfigError(f"--revision is for one model on the hub, and this cascade has {len(flags)}; {cure}")
        if (source := named[flags[0]]) != Checkpoint(source).source:
            raise ConfigError(f"{source} and --revision both give a revision; leave one out")
        named[flags[0]] = f"{source}@{revision}"
    for flag, source in named.items():
        _pipeline_index(checkpoint := Checkpoint(source))  # Whatever its family, this reads one of its files.
        named[flag] = checkpoint.pinned
    return replace(sources, **named)


def own_deployment(sources: Sources) -> OwnDeployment | None:
    """The bundled deploy file of a family that is served alone."""
    if sources.model and sources.asr and _model_type(Checkpoint(sources.model)) in _WHOLE:
        sources = replace(sources, asr=None)
    named = [source for flag in _FLAGS if (source := getattr(sources, flag))]
    if len(named) != 1 or not (alone := _named(sources)):
        return None
    (checkpoint,) = alone.values()
    if (model_type := _model_type(checkpoint)) == _QWEN3_OMNI:
        speaks = checkpoint.json("config.json").get("enable_audio_output", True)
        name = _QWEN3_OMNI if speaks else f"{_QWEN3_OMNI}_thinker_only"
        return OwnDeployment(name, checkpoint.parameter_counts().total() > _SMALL)
    if model_type == _MINICPM_O:
        return OwnDeployment("minicpmo_4_5", True)
    return OwnDeployment("cosyvoice3", True) if _speaker(checkpoint) is CosyVoice3Pipeline else None


def cascade_parts(sources: Sources) -> dict[str, Checkpoint]:
    """By role, in the order of the stages. Only the last role, `tts`, may have more than one."""
    return _by_role(_named(sources))


def cascade_length(sources: Sources) -> int:
    """How many stages come before the one that makes pictures or video."""
    parts = cascade_parts(sources).values()
    return sum(len(family(part).stages) if (family := _speaker(part)) else 1 for part in parts)


def is_diffusion(checkpoint: Checkpoint) -> bool:
    return _pipeline_index(checkpoint) is not None


def _named(sources: Sources) -> dict[str, Checkpoint]:
    """By flag, all but the model that makes pictures or video."""
    named = {}
    for flag in _FLAGS:
        if (source := getattr(sources, flag)) is None:
            continue
        if not is_diffusion(checkpoint := Checkpoint(source)):
            named[flag] = checkpoint
        elif flag != "model":
            raise ConfigError(
                f"--{flag} {checkpoint.source}: this model makes pictures or video; name it without a flag"
            )
    return named


def _by_role(named: Mapping[str, Checkpoint]) -> dict[str, Checkpoint]:
    parts: dict[str, Checkpoint] = {}
    for flag, checkpoint in named.items():
        # What no family of ours knows may still be a chat model that vLLM serves.
        role = _role(checkpoint) or ("llm" if flag == "model" else flag)
        if flag not in (role, "model"):
            raise ConfigError(f"--{flag} {checkpoint.source}: this model belongs under --{role}")
        if role in parts:
            raise ConfigError(f"{checkpoint.source} and --{role} both give the {role} model; leave one out")
        parts[role] = checkpoint
    return {role: parts[role] for role in _ROLES if role in parts}


def _pipeline_index(checkpoint: Checkpoint) -> dict[str, Any] | None:
    for download in (False, True):
        if download and (_model_type(checkpoint) or _speaker(checkpoint)):
            break
        for name in _PIPELINE_INDEXES:
            if checkpoint.find(name, download):
                return checkpoint.json(name)
    return None


def _painter(checkpoint: Checkpoint) -> DiffusionSpec | None:
    if (index := _pipeline_index(checkpoint)) is None:
        return None
    if find_spec("diffusers") is None:
        raise ConfigError(f"{checkpoint.source} needs diffusers: pip install '.[diffusion]' in a clone")
    if str(index.get("_class_name")).startswith("MiniMaxH3"):
        from omnirt.models.minimax_h3.spec import MiniMaxH3Spec

        return MiniMaxH3Spec(checkpoint)
    from omnirt.models.diffusers_adapter.spec import AdapterSpec

    return AdapterSpec(checkpoint)


def _role(checkpoint: Checkpoint) -> str | None:
    if _speaker(checkpoint):
        return "tts"
    family = _FAMILIES.get(checkpoint.json("config.json").get("model_type", ""))
    return family.name if family else None


def _speaker(checkpoint: Checkpoint) -> type[TTSPipeline] | None:
    # What is at hand is looked at first, so that a cached model starts without the hub.
    for download in (False, True):
        if download and "model_type" in checkpoint.json("config.json", required=False):
            break
        for family in _SPEAKERS:
            if family.recognises(checkpoint, download):
                return family
    return None


def _open_stage(checkpoint: Checkpoint) -> StageSpec:
    config, elsewhere = checkpoint.json("config.json"), "a chat model may run with --llm-engine vllm"
    if (family := _FAMILIES.get(config.get("model_type", ""))) is None:
        served = f"{', '.join(_FAMILIES)}, Qwen3-Omni, MiniCPM-o 4.5, CosyVoice3, Piper voices and {_PAINTERS}"
        raise ConfigError(
            f"{checkpoint.source} is a model of type {config.get('model_type')!r}; omnirt serves {served}; {elsewhere}"
        )
    if config.get("quantization_config"):
        raise ConfigError(f"{checkpoint.source} is quantised; serve its full-precision checkpoint; {elsewhere}")
    return family(checkpoint)


def _native(named: Mapping[str, Checkpoint], sources: Sources) -> Pipeline | None:
    """A model that is a whole pipeline."""
    for flag, checkpoint in named.items():
        if (family := _WHOLE.get(_model_type(checkpoint))) is None or (flag != "model" and sources.vllm):
            continue
        if flag != "model" or named.keys() - {"model", "asr"} or sources.vllm:
            raise ConfigError(f"{checkpoint.source} is a whole pipeline; name it alone, or with --asr, and no vLLM")
        if checkpoint.json("config.json").get("quantization_config"):
            raise ConfigError(f"{checkpoint.source} is quantised; serve its full-precision checkpoint")
        pipeline = family(checkpoint, sources.voice)
        if "asr" in named:
            pipeline.add_asr(named["asr"])
        return pipeline
    return None


def _model_type(checkpoint: Checkpoint) -> str | None:
    if any(family.recognises(checkpoint, download=False) for family in _SPEAKERS):
        return None
    named = checkpoint.json("config.json", required=False).get("model_type")
    return named if isinstance(named, str) else None
