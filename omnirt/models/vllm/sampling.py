"""omnirt's sampling parameters in vLLM's terms."""

from collections.abc import Collection
from typing import Any

from omnirt.errors import InvalidRequestError
from omnirt.protocol.stage import SamplingParams

# One of vLLM's samplers has tables of fixed size, and a request that overfills one ends the engine for everybody.
_MOST_BIASES, _MOST_END_TOKENS = 1024, 120
_LARGEST_TOP_K = 2**31 - 1


def sampling_arguments(params: SamplingParams, end_tokens: Collection[int], context: int, drawn: int) -> dict[str, Any]:
    """For one answer, after `drawn` tokens of earlier ones. The stage finds stop strings itself."""
    if len(params.logit_bias) > _MOST_BIASES:
        raise InvalidRequestError(f"vLLM takes at most {_MOST_BIASES} entries", "logit_bias")
    if len(end_tokens) > _MOST_END_TOKENS:
        raise InvalidRequestError(f"vLLM takes at most {_MOST_END_TOKENS}, the model's own included", "stop_token_ids")
    max_tokens = min(params.max_tokens or context, context)
    return {
        "temperature": params.temperature if params.temperature >= 1e-5 else 0.0,
        "top_k": min(max(params.top_k, 0), _LARGEST_TOP_K),
        "top_p": params.top_p,
        "min_p": params.min_p,
        "presence_penalty": params.presence_penalty,
        "frequency_penalty": params.frequency_penalty,
        "repetition_penalty": params.repetition_penalty,
        "logit_bias": params.logit_bias or None,
        "seed": None if params.seed is None else (params.seed + drawn) % 2**63,
        "max_tokens": max_tokens,
        "min_tokens": min(params.min_tokens, max_tokens),
        "stop_token_ids": sorted(end_tokens),
        "ignore_eos": True,  # `end_tokens` has the model's own, unless they are to be ignored.
        "logprobs": params.logprobs,
        "detokenize": False,
        "structured_outputs": {"grammar": params.constraint.grammar} if params.constraint else None,
    }
