"""The flags that describe a deployment, which `serve` and `plan` share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

if TYPE_CHECKING:
    from omnirt.config.schema import Deployment
    from omnirt.models.registry import Sources


def _flag(text: str, *names: str, panel: str = "Deployment") -> Any:
    return Option(*names, help=text, rich_help_panel=panel, show_default=False)


_EVERY_STAGE = ("max_num_seqs", "max_num_batched_tokens", "max_model_len", "gpu_memory_utilization")
_NO_EFFECT = "Accepted, and named at start-up when not honoured"


@dataclass(frozen=True)
class DeploymentFlags:
    model: Annotated[str | None, Argument(help="A hub id or a folder.", show_default="the starter cascade")] = None
    asr: Annotated[str | None, _flag("The cascade's speech-to-text model.")] = None
    llm: Annotated[str | None, _flag("The cascade's chat model.")] = None
    llm_engine: Annotated[str | None, _flag("What runs the chat model: omnirt (the default) or vllm.")] = None
    tts: Annotated[str | None, _flag("The cascade's voices.")] = None
    voice: Annotated[str | None, _flag("The default voice.")] = None
    device: Annotated[str, _flag("auto (the default), cpu, cuda, npu, or a platform that a package adds.")] = "auto"
    dtype: Annotated[str | None, _flag("auto, float32, bfloat16 or float16.")] = None
    deploy_config: Annotated[Path | None, _flag("A deploy file. Flags win over it.")] = None
    stage_overrides: Annotated[str | None, _flag('Settings by stage id: \'{"1": {"max_num_seqs": 4}}\'.')] = None
    max_num_seqs: Annotated[int | None, _flag("Requests that each stage runs at once.")] = None
    max_num_batched_tokens: Annotated[int | None, _flag("Tokens in one step.")] = None
    max_model_len: Annotated[int | None, _flag("The longest context, in tokens.")] = None
    gpu_memory_utilization: Annotated[float | None, _flag("A cap on each stage's share of the device.")] = None
    enable_prefix_caching: Annotated[bool | None, _flag("Reuse the KV of prompts seen before.")] = None
    async_chunk: Annotated[bool | None, _flag("Stream between stages.")] = None
    enforce_eager: Annotated[bool, _flag("Capture no graphs.", "--enforce-eager")] = False
    tensor_parallel_size: Annotated[int | None, _flag("Devices that the chat model is split over.")] = None
    executor: Annotated[str | None, _flag("Where workers run: local (the default), or ray for a cluster.")] = None
    trust_remote_code: Annotated[
        bool, _flag("A checkpoint's Python is never run.", "--trust-remote-code", panel=_NO_EFFECT)
    ] = False

    def resolve(self, device: str, starter: bool) -> "tuple[Deployment, Sources | None]":
        from omnirt.engine.setup import resolve

        overrides = {
            "cascade": {"asr": self.asr, "llm": self.llm, "tts": self.tts, "voice": self.voice},
            "dtype": self.dtype,
            "executor": self.executor,
            "enable_prefix_caching": self.enable_prefix_caching,
            "async_chunk": self.async_chunk,
            "trust_remote_code": self.trust_remote_code or None,
        }
        every_stage = {name: getattr(self, name) for name in (*_EVERY_STAGE, "tensor_parallel_size")}
        every_stage["enforce_eager"] = self.enforce_eager or None
        return resolve(
            self.model,
            self.deploy_config,
            device,
            overrides,
            every_stage,
            self.stage_overrides,
            starter,
            self.llm_engine,
        )


def with_deployment_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of `DeploymentFlags` in place of the command's first parameter."""
    shared = inspect.signature(DeploymentFlags).parameters
    parameters = [*shared.values(), *list(inspect.signature(command).parameters.values())[1:]]

    @functools.wraps(command)
    def expanded(**given: Any) -> None:
        command(DeploymentFlags(**{name: given.pop(name) for name in shared}), **given)

    vars(expanded)["__signature__"] = inspect.Signature(parameters)
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded
