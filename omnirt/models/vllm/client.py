"""Runs vLLM's `AsyncLLM` on a thread of its own. This is the only module that uses vLLM's API."""

import asyncio
import dataclasses
import os
import re
import threading
import uuid
from collections import deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from PIL import Image
from torch import Tensor

from omnirt.device.platform import Platform
from omnirt.errors import ConfigError, EngineError, InvalidRequestError
from omnirt.protocol.outputs import Finish, Logprob
from omnirt.protocol.sampling import SamplingParams
from omnirt.runner.execute import error_to_finish

# One of vLLM's samplers has fixed-size tables, and a request that overflows one crashes the engine.
_MAX_BIASES, _MAX_END_TOKENS = 1024, 120
_MAX_TOP_K = 2**31 - 1
_HEALTH_INTERVAL_S = 0.2
_TOO_LONG = re.compile("maximum (model|context) length")  # vLLM has no exception type for this


@dataclass(frozen=True, slots=True)
class GeneratedTokens:
    """The tokens that vLLM has generated since its last output for a request."""

    token_ids: list[int]
    logprobs: list[Logprob]  # empty unless requested
    prompt_tokens: int  # including image tokens
    cached_tokens: int


GenerationEvent = GeneratedTokens | Finish
"""A generation's last event is a `Finish`: `length` or `stop` if it completed, and otherwise the failure."""


class VllmClient:
    """Submits requests to vLLM and queues their events for the worker's loop, which `wake` notifies."""

    def __init__(
        self,
        arguments: dict[str, Any],
        platform: Platform,
        wake: Callable[[], None],
        check_prompt: Callable[[list[int], list[int]], None],
    ) -> None:
        """Start and warm up the engine. `check_prompt` may reject vLLM's expansion of a prompt with images."""
        os.environ.pop("VLLM_CPU_KVCACHE_SPACE", None)  # It would overrule the memory plan.
        self._vllm = _import_vllm(platform)
        self._wake, self._check_prompt = wake, check_prompt
        self._events: deque[tuple[object, GenerationEvent]] = deque()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="vllm", daemon=True).start()
        known = [field.name for field in dataclasses.fields(self._vllm.AsyncEngineArgs)]
        if name := next((name for name in arguments if name not in known), None):
            hint = "".join(f"; did you mean {near}?" for near in get_close_matches(name, known, n=1))
            raise ConfigError(f"{name} is neither a stage setting nor an engine argument of vLLM{hint}")
        try:
            asyncio.run_coroutine_threadsafe(self._start(arguments), self._loop).result()
        except Exception as error:
            raise ConfigError(f"vLLM did not start: {_one_line(error)}") from error

    def generate(
        self, owner: object, token_ids: list[int], images: Sequence[Tensor], sampling: dict[str, Any], priority: int
    ) -> Future[None]:
        """Start generating; the events will carry `owner`. Cancel the future to abort. Lower `priority` goes first."""
        return asyncio.run_coroutine_threadsafe(
            self._generate(owner, token_ids, images, sampling, int(priority)), self._loop
        )

    def events(self) -> list[tuple[object, GenerationEvent]]:
        events = [self._events.popleft() for _ in range(len(self._events))]
        if self._llm.errored:
            raise EngineError("vLLM's engine process died")
        return events

    async def _start(self, arguments: dict[str, Any]) -> None:
        from vllm.config import StructuredOutputsConfig

        if isinstance(structured := arguments.get("structured_outputs_config"), dict):
            arguments = arguments | {"structured_outputs_config": StructuredOutputsConfig(**structured)}
        self._llm = self._vllm.AsyncLLMEngine.from_engine_args(self._vllm.AsyncEngineArgs(**arguments))
        await self._warm_up(None)
        # The first grammar makes the engine index its vocabulary, which stalls all requests.
        with suppress(Exception):  # If this fails, requests without a grammar still work.
            await self._warm_up({"grammar": "start: /[a-z]+/"})
        self._watcher = asyncio.create_task(self._watch_health())

    async def _warm_up(self, structured: dict[str, str] | None) -> None:
        params = self._make_params({"max_tokens": 2, "ignore_eos": True, "structured_outputs": structured})
        async for _ in self._llm.generate({"prompt_token_ids": [0]}, params, uuid.uuid4().hex):
            pass

    def _make_params(self, sampling: dict[str, Any]) -> Any:
        from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

        if structured := sampling["structured_outputs"]:
            sampling = sampling | {"structured_outputs": StructuredOutputsParams(**structured)}
        return self._vllm.SamplingParams(**sampling, output_kind=RequestOutputKind.DELTA)

    async def _watch_health(self) -> None:
        while not self._llm.errored:  # noqa: ASYNC110 (vLLM has nothing to wait on)
            await asyncio.sleep(_HEALTH_INTERVAL_S)
        self._wake()

    async def _generate(
        self, owner: object, token_ids: list[int], images: Sequence[Tensor], sampling: dict[str, Any], priority: int
    ) -> None:
        name, reason, unchecked = uuid.uuid4().hex, None, bool(images)
        try:
            prompt: dict[str, Any] = {"prompt_token_ids": token_ids}
            if images:
                prompt["multi_modal_data"] = {"image": [Image.fromarray(pixels.numpy()) for pixels in images]}
            async for output in self._llm.generate(prompt, self._make_params(sampling), name, priority=priority):
                if unchecked:
                    self._check_prompt(token_ids, output.prompt_token_ids)
                    unchecked = False
                reason = output.outputs[0].finish_reason
                self._emit(owner, _convert_output(output, sampling["logprobs"]))
            if reason not in ("stop", "length", "repetition"):
                raise EngineError(f"vLLM ended the request with the reason {reason!r}")
            self._emit(owner, Finish("length" if reason == "length" else "stop"))
        except asyncio.CancelledError:
            await self._llm.abort(name)  # `generate` does not, if it is cancelled while it adds the request.
            raise
        except InvalidRequestError as error:
            await self._llm.abort(name)
            self._emit(owner, error_to_finish(error))
        except Exception as error:
            self._emit(owner, _convert_error(error))

    def _emit(self, owner: object, event: GenerationEvent) -> None:
        self._events.append((owner, event))
        self._wake()


def sampling_arguments(
    params: SamplingParams, end_tokens: Collection[int], context: int, num_sampled: int
) -> dict[str, Any]:
    """Translate `params` for vLLM, except stop strings, which the stage finds itself.

    `num_sampled` counts the tokens of the request's earlier answers, so that each answer gets its own seed.
    """
    if len(params.logit_bias) > _MAX_BIASES:
        raise InvalidRequestError(f"vLLM takes at most {_MAX_BIASES} entries", "logit_bias")
    if len(end_tokens) > _MAX_END_TOKENS:
        raise InvalidRequestError(f"vLLM takes at most {_MAX_END_TOKENS}, the model's own included", "stop_token_ids")
    max_tokens = min(params.max_tokens or context, context)
    return {
        "temperature": params.temperature if params.temperature >= 1e-5 else 0.0,
        "top_k": min(max(params.top_k, 0), _MAX_TOP_K),
        "top_p": params.top_p,
        "min_p": params.min_p,
        "presence_penalty": params.presence_penalty,
        "frequency_penalty": params.frequency_penalty,
        "repetition_penalty": params.repetition_penalty,
        "logit_bias": params.logit_bias or None,
        "seed": None if params.seed is None else (params.seed + num_sampled) % 2**63,
        "max_tokens": max_tokens,
        "min_tokens": min(params.min_tokens, max_tokens),
        "stop_token_ids": sorted(end_tokens),
        "ignore_eos": True,  # `end_tokens` has the model's own, unless they are to be ignored.
        "logprobs": params.logprobs,
        "detokenize": False,
        "structured_outputs": {"grammar": params.constraint.grammar} if params.constraint else None,
    }


def _import_vllm(platform: Platform) -> Any:
    try:
        import vllm
        from vllm import AsyncLLMEngine  # noqa: F401 (`AsyncLLM` by its public name; the package loads it lazily)
        from vllm.platforms import current_platform
    except Exception as error:
        raise ConfigError(
            f"vllm cannot be imported ({_one_line(error)}); reinstall its build for {platform.name} and this torch"
        ) from error
    if (found := current_platform.device_type) != platform.device.type:
        runs = f"runs on {found}" if found else "finds no device that it was built for"
        raise ConfigError(f"the installed vLLM {runs}; install its build for {platform.name}, or change --device")
    return vllm


def _convert_output(output: Any, alternatives: int | None) -> GeneratedTokens:
    delta, logprobs = output.outputs[0], []
    if alternatives is not None and delta.token_ids:
        for token, table in zip(delta.token_ids, delta.logprobs, strict=True):
            ranked = sorted(((other, entry.logprob) for other, entry in table.items()), key=lambda pair: -pair[1])
            logprobs.append(Logprob(token, table[token].logprob, ranked[:alternatives]))
    return GeneratedTokens(list(delta.token_ids), logprobs, len(output.prompt_token_ids), output.num_cached_tokens or 0)


def _convert_error(error: Exception) -> Finish:
    from vllm.exceptions import VLLMValidationError

    cause = error
    if not str(error) and isinstance(error.__cause__, Exception):  # `generate` wraps what it does not know.
        cause = error.__cause__
    if not isinstance(cause, ValueError | VLLMValidationError):
        return error_to_finish(EngineError(_one_line(cause)))
    if _TOO_LONG.search(str(cause)):
        return Finish("context_full")
    return error_to_finish(
        InvalidRequestError(f"vLLM refused it: {_one_line(cause)}", getattr(cause, "parameter", None))
    )


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:600] or type(error).__name__
