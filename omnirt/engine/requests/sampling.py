"""Resolves sampling parameters: the request's override the deploy file's, which override the model's defaults."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import ConfigDict, Field

from omnirt.config.schema import SamplingDefaults, StageSettings
from omnirt.errors import InvalidRequestError
from omnirt.pipelines.base import StageSpec
from omnirt.protocol.sampling import SamplingParams

MAX_LOGPROBS = 20
_MAX_STOP_STRINGS, _MAX_STOP_LENGTH = 16, 256
_MAX_INTEGER = 2**63 - 1  # the largest that a worker message can carry


class Sampling(SamplingDefaults):
    """Sampling parameters. A field that is left as None comes from the deploy file, or else from the model."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None  # alternatives to report for each token


def resolve_sampling(
    specs: Sequence[StageSpec],
    settings: Sequence[StageSettings],
    main_stage: int,
    params: Mapping[str, Any],
    stage_params: Sequence[Mapping[str, Any]] = (),
    model_defaults: Sequence[Mapping[str, Any]] = (),
) -> list[SamplingParams]:
    """Return the checked parameters of every stage.

    `params` apply to `main_stage`, except that the seed applies to all. `stage_params` override them stage by stage,
    and `model_defaults` replace each spec's own. Both lists may be shorter than the pipeline.
    """
    if len(stage_params) > len(specs):
        raise InvalidRequestError(f"this pipeline has {len(specs)} stages", "sampling_params_list")
    resolved = []
    for stage, spec in enumerate(specs):
        merged = dict(model_defaults[stage] if stage < len(model_defaults) else spec.default_sampling())
        merged |= settings[stage].default_sampling_params.explicit_values()
        merged |= {name: value for name, value in params.items() if stage == main_stage or name == "seed"}
        if stage < len(stage_params):
            merged |= stage_params[stage]
        resolved.append(_to_sampling_params(merged, spec))
    return resolved


def _to_sampling_params(params: dict[str, Any], spec: StageSpec) -> SamplingParams:
    for name in ("stop", "stop_token_ids"):
        params[name] = tuple(params.get(name, ()))
    if len(params["stop"]) > _MAX_STOP_STRINGS or any(len(text) > _MAX_STOP_LENGTH for text in params["stop"]):
        raise InvalidRequestError(f"give at most {_MAX_STOP_STRINGS} of {_MAX_STOP_LENGTH} characters", "stop")
    for name in ("logit_bias", "stop_token_ids"):
        for token in params.get(name, ()):
            if not 0 <= token < spec.vocab_size:
                raise InvalidRequestError(f"token {token} is outside the vocabulary of {spec.vocab_size}", name)
    max_tokens = min(params.get("max_tokens", spec.max_context), spec.max_context)
    if spec.kv_shape and params.get("min_tokens", 0) > max_tokens:
        raise InvalidRequestError("it is larger than max_tokens or the model's context", "min_tokens")
    if not 1e-3 <= params.get("repetition_penalty", 1) <= 1e3:
        raise InvalidRequestError("it must be between 0.001 and 1000", "repetition_penalty")
    if params.get("temperature", 1) > 100:
        raise InvalidRequestError("it must be at most 100", "temperature")
    for name in ("max_tokens", "min_tokens", "top_k"):
        if name in params:
            params[name] = min(params[name], _MAX_INTEGER)
    if "seed" in params:
        params["seed"] %= 2**64
    return SamplingParams(**params)
