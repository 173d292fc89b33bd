"""Resolves what a user named (models, a deploy file, flags) into one deployment and its models."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from omnirt.compat.vllm_omni import needs_own_model
from omnirt.config.loader import bundled, load_deployment
from omnirt.config.schema import DIFFUSION_DEFAULTS, Deployment
from omnirt.errors import ConfigError
from omnirt.pipelines.builder import ModelSources, cascade_roles, default_deployment, diffusion_stage_id, pin_revisions

_StageFlags = dict[int, dict[str, object]]  # by stage id


def resolve_deployment(
    model: str | None,
    deploy_config: str | Path | None,
    device: str,
    overrides: Mapping[str, object],
    every_stage: Mapping[str, object] | None = None,
    stage_overrides: str | None = None,
    llm_engine: str | None = None,
    diffusion: Mapping[str, object] | None = None,
    revision: str | None = None,
) -> tuple[Deployment, ModelSources | None]:
    """Return the deployment and its models. `diffusion` holds the flags for the diffusion stage.

    If nothing names a model, the starter cascade's models are used. The exception is a deploy file that was written
    for some other model: then the sources are None.
    """
    load = partial(load_deployment, device=device, every_stage=every_stage, stage_overrides=stage_overrides)

    # 1. Load a draft, to find the models. Which stage a flag applies to is known only after that, and so are the
    # valid keys of the stage that gets `llm_engine`.
    draft = load(deploy_config, overrides=overrides, refuse=() if llm_engine else ("unknown",))
    cascade = draft.cascade
    if not (model or cascade.asr or cascade.llm or cascade.tts):
        if deploy_config is None:
            deploy_config = bundled("starter")
        elif needs_own_model(load_deployment(deploy_config, device=device, refuse=()).resolved()):  # without flags
            if llm_engine or diffusion or revision is not None:
                raise ConfigError(f"{deploy_config} names no model, and these flags depend on it; name the model")
            return draft, None
        cascade = load_deployment(bundled("starter")).cascade.model_copy(update={"voice": cascade.voice})
        overrides = {**overrides, "cascade": cascade.model_dump()}
    sources = pin_revisions(ModelSources(model, cascade.asr, cascade.llm, cascade.tts, cascade.voice), revision)

    # 2. Without a deploy file, use the family's.
    if deploy_config is None and (default := default_deployment(sources)):
        deploy_config = default.path
        if not default.use_platform_sections:
            load = partial(load, device="")
        draft = load(deploy_config, overrides=overrides, refuse=())
    _check_pipeline_name(draft, sources)

    # 3. Load the deployment with each flag on its stage.
    by_stage = _engine_flags(draft, sources, llm_engine) | _diffusion_flags(draft, sources, diffusion or {})
    deployment = load(deploy_config, overrides=overrides, by_stage=by_stage, refuse=("unknown", "unsupported"))
    vllm = {stage.stage_id: stage.engine_arguments for stage in deployment.stages if stage.engine == "vllm"}
    return deployment, replace(sources, vllm=vllm, pronunciations=deployment.pronunciations)


def require_sources(deployment: Deployment, sources: ModelSources | None) -> ModelSources:
    """Return `sources`, or refuse a deployment that has no models to serve."""
    if sources is None:
        target = f"the pipeline {deployment.pipeline}" if deployment.pipeline else "a model that it does not name"
        raise ConfigError(f"the deploy file is for {target}; name the model to serve")
    return sources


def _check_pipeline_name(draft: Deployment, sources: ModelSources) -> None:
    """Refuse a file that was written for another pipeline, since its stage ids would mean other stages."""
    if draft.pipeline in (None, "cascade"):
        return
    default = default_deployment(sources)
    if default is None or default.path.stem != draft.pipeline:
        raise ConfigError(
            f"pipeline: the deploy file is for {draft.pipeline}, and that is not how omnirt serves these models; "
            "name the model that the file was written for, or remove the key"
        )


def _engine_flags(draft: Deployment, sources: ModelSources, llm_engine: str | None) -> _StageFlags:
    engines = [draft.stage_defaults.get("engine"), *(stage.engine for stage in draft.stages)]
    if not llm_engine and "vllm" not in engines:
        return {}
    roles = cascade_roles(sources)
    # Every stage is listed, because the keys that are ignored differ between engines.
    flags: _StageFlags = {stage_id: {} for stage_id in range(len(roles))}
    if llm_engine:
        if "llm" not in roles:
            raise ConfigError("--llm-engine is set, but there is no chat model; add --llm")
        flags[roles.index("llm")] = {"engine": llm_engine}
    return flags


def _diffusion_flags(draft: Deployment, sources: ModelSources, flags: Mapping[str, object]) -> _StageFlags:
    stage_id = diffusion_stage_id(sources)
    if stage_id is None:
        if flags:
            raise ConfigError(f"{', '.join(flags)}: the flag is for a model that generates images or video; name one")
        return {}
    explicit_keys = draft.stage(stage_id).model_fields_set
    defaults = {key: value for key, value in DIFFUSION_DEFAULTS.items() if key not in explicit_keys}
    return {stage_id: {**defaults, **flags}}
