"""Builds a pipeline from the models that a user named."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from omnirt.errors import ConfigError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.pipelines.base import Pipeline
from omnirt.pipelines.cascade import CascadePipeline
from omnirt.pipelines.omni import OmniPipeline
from omnirt.pipelines.registry import DefaultDeployment, Family, all_families, family_for_engine, find_family
from omnirt.text.speech_cleanup import NO_PRONUNCIATIONS, Pronunciations

_CASCADE_ROLES = ("asr", "llm", "tts")  # in stage order; each is also a flag
_VLLM_HINT = "a chat model may run with --llm-engine vllm"


class ModelSources(Struct, frozen=True):
    """The models to serve: folders, hub ids or `ID@REVISION`. `model` takes the role that its family has."""

    model: str | None = None
    asr: str | None = None
    llm: str | None = None
    tts: str | None = None
    voice: str | None = None
    vllm: dict[int, dict[str, Any]] = {}  # engine arguments, by the id of each stage that vLLM runs
    pronunciations: dict[str, str] = {}

    def by_flag(self) -> dict[str, str]:
        return {flag: source for flag in (*_CASCADE_ROLES, "model") if (source := getattr(self, flag))}


class _NamedModel(NamedTuple):
    checkpoint: Checkpoint
    family: Family | None

    @property
    def role(self) -> str | None:
        return self.family.role if self.family else None

    def create(self, *args: object) -> Any:
        assert self.family is not None
        return self.family.create(self.checkpoint, *args)


def build_pipeline(sources: ModelSources) -> Pipeline:
    """Build the pipeline. This reads configs but no weights."""
    models = _find_models(sources)
    if sources.pronunciations and not any(model.role == "tts" for model in models.values()):
        raise ConfigError("pronunciations are set, but only a --tts model takes them")
    # vLLM may run an omni model as a cascade's chat model.
    if any(model.role == "omni" and (flag == "model" or not sources.vllm) for flag, model in models.items()):
        return _build_omni(models, sources)
    return _build_cascade(models, sources)


def pin_revisions(sources: ModelSources, revision: str | None = None) -> ModelSources:
    """Pin each hub model to a commit, so that every worker loads the same files even if a branch moves.

    `revision` applies to `model`, or else to the only model that is on the hub.
    """
    by_flag = sources.by_flag()
    if revision is not None:
        flags = ["model"] if sources.model else [flag for flag in by_flag if not Checkpoint(by_flag[flag]).folder]
        if len(flags) != 1:
            hint = "write each one's as --llm ID@REVISION" if flags else "a folder has none"
            raise ConfigError(f"--revision is for one model on the hub, and this cascade has {len(flags)}; {hint}")
        source = by_flag[flags[0]]
        if source != Checkpoint(source).source:
            raise ConfigError(f"{source} and --revision both give a revision; leave one out")
        by_flag[flags[0]] = f"{source}@{revision}"
    for flag, source in by_flag.items():
        checkpoint = Checkpoint(source)
        find_family(checkpoint)  # The commit is known once a file has been read.
        by_flag[flag] = checkpoint.pinned
    return replace(sources, **by_flag)


def default_deployment(sources: ModelSources) -> DefaultDeployment | None:
    """The family's deploy file, if one model is served alone. An omni model may have an ASR model beside it."""
    models = _find_models(sources)
    if "model" in models and models["model"].role == "omni":
        models.pop("asr", None)
    if len(models) != 1:
        return None
    ((flag, (checkpoint, family)),) = models.items()
    if family is None or flag not in ("model", family.role):
        return None
    return family.deployment(checkpoint) if callable(family.deployment) else family.deployment


def cascade_roles(sources: ModelSources) -> list[str]:
    """The roles that the cascade fills, in stage order. Only the last, `tts`, may have several stages."""
    return list(_assign_roles(_find_models(sources)))


def diffusion_stage_id(sources: ModelSources) -> int | None:
    """The id of the diffusion stage, which follows the cascade's stages, or None if there is none."""
    models = _find_models(sources)
    if not any(model.role == "diffusion" for model in models.values()):
        return None
    cascade = _assign_roles(models).values()
    return sum(len(model.create(NO_PRONUNCIATIONS).stages) if model.role == "tts" else 1 for model in cascade)


def _find_models(sources: ModelSources) -> dict[str, _NamedModel]:
    """Each model with its family, by the flag that named it."""
    models = {}
    for flag, source in sources.by_flag().items():
        checkpoint = Checkpoint(source)
        models[flag] = _NamedModel(checkpoint, find_family(checkpoint))
        if models[flag].role == "diffusion" and flag != "model":
            cause = "this model generates images or video; name it without a flag"
            raise ConfigError(f"--{flag} {checkpoint.source}: {cause}")
    return models


def _assign_roles(models: Mapping[str, _NamedModel]) -> dict[str, _NamedModel]:
    """The cascade's models by role, in stage order."""
    by_role: dict[str, _NamedModel] = {}
    for flag, model in models.items():
        role, source = model.role, model.checkpoint.source
        if role == "diffusion":
            continue
        if role not in _CASCADE_ROLES:  # It may still be a chat model that vLLM serves, if it has a config.
            model.checkpoint.file("config.json")
            role = "llm" if flag == "model" else flag
        if flag not in (role, "model"):
            raise ConfigError(f"--{flag} {source}: this model belongs under --{role}")
        if role in by_role:
            raise ConfigError(f"{source} and --{role} both give the {role} model; leave one out")
        by_role[role] = model
    return {role: by_role[role] for role in _CASCADE_ROLES if role in by_role}


def _build_cascade(models: Mapping[str, _NamedModel], sources: ModelSources) -> CascadePipeline:
    parts = {}
    for stage_id, (role, model) in enumerate(_assign_roles(models).items()):
        if role == "llm" and stage_id in sources.vllm:
            parts[role] = family_for_engine("vllm").create(model.checkpoint, sources.vllm[stage_id])
        elif model.role == "tts":
            parts[role] = model.create(Pronunciations(sources.pronunciations))
        else:
            _check_text_model(model)
            parts[role] = model.create()
    if "model" in models and models["model"].role == "diffusion":
        parts["diffusion"] = models["model"].create()
    cascade = CascadePipeline(voice=sources.voice, **parts)
    for stage_id, stage in enumerate(cascade.stages):
        if stage_id in sources.vllm and stage.engine != "vllm":
            raise ConfigError(
                f"stage {stage_id} ({stage.name}) has engine: vllm, which runs only chat models; "
                "set it on the llm stage alone, as --llm-engine vllm does"
            )
    return cascade


def _check_text_model(model: _NamedModel) -> None:
    config, source = model.checkpoint.json("config.json"), model.checkpoint.source
    if model.role not in _CASCADE_ROLES:
        served = ", ".join(family.name for family in all_families() if family.engine == "omnirt")
        raise ConfigError(
            f"{source} is a model of type {config.get('model_type')!r}; omnirt serves {served}; {_VLLM_HINT}"
        )
    if config.get("quantization_config"):
        raise ConfigError(f"{source} is quantised; serve its full-precision checkpoint; {_VLLM_HINT}")


def _build_omni(models: Mapping[str, _NamedModel], sources: ModelSources) -> OmniPipeline:
    flag, omni = next((flag, model) for flag, model in models.items() if model.role == "omni")
    source = omni.checkpoint.source
    if flag != "model" or models.keys() - {"model", "asr"} or sources.vllm:
        raise ConfigError(f"{source} is a whole pipeline; name it alone, or with --asr, and no vLLM")
    if omni.checkpoint.json("config.json").get("quantization_config"):
        raise ConfigError(f"{source} is quantised; serve its full-precision checkpoint")
    pipeline: OmniPipeline = omni.create(sources.voice)
    if asr := models.get("asr"):
        if asr.role != "asr":
            examples = " or ".join(family.example or family.name for family in all_families() if family.role == "asr")
            raise ConfigError(f"--asr {asr.checkpoint.source}: this is not a speech recognition model; try {examples}")
        pipeline.add_asr(asr.create())
    return pipeline
