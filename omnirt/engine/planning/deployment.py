"""From what a user names (models, a deploy file, flags) to one deployment."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from omnirt.compat.vllm_omni import needs_own_model
from omnirt.config.ignored_keys import Kind
from omnirt.config.loader import bundled, load_deployment
from omnirt.config.schema import DIFFUSION_DEFAULTS, Deployment
from omnirt.errors import ConfigError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.pipelines.registry import (
    Sources,
    cascade_length,
    cascade_parts,
    is_diffusion,
    own_deployment,
    pin,
)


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
) -> tuple[Deployment, Sources | None]:
    """If nothing names a model: the starter cascade, or for a file that was written for some other model, no sources.

    `diffusion` holds the flags for the stage that makes pictures or video.
    """
    # Which keys a stage takes depends on its engine, and that flag finds its stage only once the models are known.
    early: tuple[Kind, ...] = () if llm_engine else ("unknown",)
    load = partial(
        load_deployment, device=device, every_stage=every_stage, stage_overrides=stage_overrides, refuse=early
    )
    deployment = load(deploy_config, overrides=overrides)
    cascade = deployment.cascade
    if not (model or cascade.asr or cascade.llm or cascade.tts):
        if deploy_config is None:
            deploy_config = bundled("starter")
        elif not needs_own_model(load_deployment(deploy_config, device=device, refuse=()).resolved()):
            models = load_deployment(bundled("starter")).cascade.model_dump(exclude={"voice"})
            overrides = {**overrides, "cascade": models | {"voice": cascade.voice}}
        elif llm_engine or diffusion or revision is not None:
            raise ConfigError(f"{deploy_config} names no model, and these flags depend on it; name the model")
        else:
            return deployment, None
        deployment = load(deploy_config, overrides=overrides)
        cascade = deployment.cascade
    sources = pin(Sources(model, cascade.asr, cascade.llm, cascade.tts, cascade.voice), revision)
    paints = sources.model is not None and is_diffusion(Checkpoint(sources.model))
    if diffusion and not paints:
        raise ConfigError(f"{', '.join(diffusion)}: the flag is for a model that makes pictures or video; name one")
    if deploy_config is None and (own := own_deployment(sources)):
        deploy_config = bundled(own.name)
        load = load if own.full_size else partial(load, device="")
        deployment = load(deploy_config, overrides=overrides)
    _check_pipeline(deployment, sources)
    by_stage: dict[int, dict[str, object]] = {}
    if llm_engine or "vllm" in (deployment.stage_defaults.get("engine"), *(s.engine for s in deployment.stages)):
        roles = list(cascade_parts(sources))
        if llm_engine and "llm" not in roles:
            raise ConfigError("--llm-engine is set, but there is no chat model; add --llm")
        # Every stage is listed, since what is honoured now differs between them.
        by_stage = {n: {"engine": llm_engine} if llm_engine and role == "llm" else {} for n, role in enumerate(roles)}
    if paints:
        last = cascade_length(sources)
        given = deployment.stage(last).model_fields_set
        by_stage[last] = {k: v for k, v in DIFFUSION_DEFAULTS.items() if k not in given} | dict(diffusion or {})
    deployment = load(deploy_config, overrides=overrides, by_stage=by_stage, refuse=("unknown", "unsupported"))
    vllm = {stage.stage_id: stage.engine_arguments for stage in deployment.stages if stage.engine == "vllm"}
    return deployment, replace(sources, vllm=vllm, pronunciations=deployment.pronunciations)


def sources_required(deployment: Deployment, sources: Sources | None) -> Sources:
    if sources is None:
        which = f"the pipeline {deployment.pipeline}" if deployment.pipeline else "a model that it does not name"
        raise ConfigError(f"the deploy file is for {which}; name the model to serve")
    return sources


def _check_pipeline(deployment: Deployment, sources: Sources) -> None:
    """The stage ids of a file that was written for another pipeline would mean other stages."""
    if deployment.pipeline in (None, "cascade"):
        return
    own = own_deployment(sources)
    if own is None or own.name != deployment.pipeline:
        raise ConfigError(
            f"pipeline: the deploy file is for {deployment.pipeline}, and that is not how omnirt serves these models; "
            "name the model that the file was written for, or remove the key"
        )
