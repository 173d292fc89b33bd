"""From what a user names (models, a deploy file, flags) to one deployment."""

from collections.abc import Mapping
from pathlib import Path

from omnirt.config.loader import bundled, load_deployment
from omnirt.config.schema import Deployment
from omnirt.errors import ConfigError
from omnirt.models.registry import Sources


def resolve(
    model: str | None,
    deploy_config: str | Path | None,
    device: str,
    overrides: Mapping[str, object],
    every_stage: Mapping[str, object] | None = None,
    stage_overrides: str | None = None,
    starter: bool = True,
) -> tuple[Deployment, Sources | None]:
    """If nothing names a model: the starter cascade, or with `starter` off, no sources."""

    def load(path: str | Path | None, flags: Mapping[str, object]) -> Deployment:
        return load_deployment(
            path, device=device, overrides=flags, every_stage=every_stage, stage_overrides=stage_overrides
        )

    deployment = load(deploy_config, overrides)
    cascade = deployment.cascade
    if not (model or cascade.asr or cascade.llm or cascade.tts):
        if deploy_config is None:
            deployment = load(bundled("starter"), overrides)
        elif starter and deployment.pipeline in (None, "cascade"):
            models = load(bundled("starter"), {}).cascade.model_dump(exclude={"voice"})
            deployment = load(deploy_config, {**overrides, "cascade": models | {"voice": cascade.voice}})
        else:
            return deployment, None
        cascade = deployment.cascade
    return deployment, Sources(model, cascade.asr, cascade.llm, cascade.tts, cascade.voice)


def sources_required(deployment: Deployment, sources: Sources | None) -> Sources:
    if sources is None:
        raise ConfigError(f"the deploy file is for the pipeline {deployment.pipeline}; name the model to serve")
    return sources
