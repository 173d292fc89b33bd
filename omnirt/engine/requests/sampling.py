"""A request's sampling parameters, over the deploy file's, over the model's own."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import ConfigDict, Field

from omnirt.config.schema import SamplingDefaults, StageSettings
from omnirt.errors import InvalidRequestError
from omnirt.pipelines.base import StageSpec
from omnirt.protocol.stage import SamplingParams

MOST_ALTERNATIVES = 20
_MOST_STOP_STRINGS, _LONGEST_STOP_STRING = 16, 256
_LARGEST_INTEGER = 2**63 - 1  # that a message can carry


class Sampling(SamplingDefaults):
    """How to draw tokens. What is left as None comes from the deploy file, or else from the model."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    logprobs: Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)] | None = None  # alternatives beside each token


def resolve_sampling(
    spec: StageSpec, settings: StageSettings, given: dict[str, Any], own: Mapping[str, Any] | None = None
) -> SamplingParams:
    """`own` takes the place of the model's defaults."""
    merged = dict(spec.default_sampling() if own is None else own) | settings.default_sampling_params.given() | given
    for name in ("stop", "stop_token_ids"):
        merged[name] = tuple(merged.get(name, ()))
    if len(merged["stop"]) > _MOST_STOP_STRINGS or any(len(text) > _LONGEST_STOP_STRING for text in merged["stop"]):
        raise InvalidRequestError(f"give at most {_MOST_STOP_STRINGS} of {_LONGEST_STOP_STRING} characters", "stop")
    for name in ("logit_bias", "stop_token_ids"):
        for token in merged.get(name, ()):
            if not 0 <= token < spec.vocab_size:
                raise InvalidRequestError(f"token {token} is outside the vocabulary of {spec.vocab_size}", name)
    if spec.kv_shape and merged.get("min_tokens", 0) > min(
        merged.get("max_tokens", spec.max_context), spec.max_context
    ):
        raise InvalidRequestError("it is larger than max_tokens or the model's context", "min_tokens")
    if not 1e-3 <= merged.get("repetition_penalty", 1) <= 1e3:
        raise InvalidRequestError("it must be between 0.001 and 1000", "repetition_penalty")
    if merged.get("temperature", 1) > 100:
        raise InvalidRequestError("it must be at most 100", "temperature")
    for name in ("max_tokens", "min_tokens", "top_k"):
        if name in merged:
            merged[name] = min(merged[name], _LARGEST_INTEGER)
    if "seed" in merged:
        merged["seed"] %= 2**64
    return SamplingParams(**merged)
