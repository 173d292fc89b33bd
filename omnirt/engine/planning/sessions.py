"""How many realtime sessions a deployment admits, and what each may hold."""

from collections.abc import Sequence
from dataclasses import dataclass

from omnirt.config.schema import Deployment
from omnirt.core.scheduler import SchedulerConfig
from omnirt.device.platform import Platform
from omnirt.errors import ConfigError
from omnirt.pipelines.base import Pipeline

LEAST_SHARE = 2048  # tokens of the chat model's cache that a session counts on
_NATIVE_SHARE = 4096  # A natively duplex model keeps all that it hears.
_POLICIES = ("thinker_window_tokens", "talker_rollover")
_UNIT_ROOM = 256  # tokens; a window is exceeded by one unit before it slides


@dataclass(frozen=True, slots=True)
class SessionPlan:
    count: int
    context: int | None = None  # of a native call: its share of the first stage's cache, so that none takes another's
    possible: bool = True  # The pipeline can hear or answer.


class SessionsDoNotFit(ConfigError):
    pass


def session_stages(pipeline: Pipeline) -> range:
    """Those that a session can use."""
    if not {"chat", "transcription"} & pipeline.tasks.keys():
        return range(0)
    return range(len(pipeline.stages) - bool({"image", "video"} & pipeline.tasks.keys()))


def wanted_sessions(pipeline: Pipeline, deployment: Deployment, platform: Platform | None) -> int:
    """Before memory is considered: half as many as the narrowest stage runs at once, if the device has the time."""
    if deployment.max_sessions:
        return deployment.max_sessions
    count = min((slots(deployment, stage) // 2 for stage in session_stages(pipeline)), default=1)
    limit = platform.max_sessions() if platform and deployment.executor == "local" else None
    return max(1, min(count, limit or count))


def plan_sessions(
    pipeline: Pipeline,
    deployment: Deployment,
    scheduler_configs: Sequence[SchedulerConfig],
    reserved: int,
    block_size: int,
) -> SessionPlan:
    """The memory plan has found room for the slots of `reserved` sessions."""
    count = deployment.max_sessions or max(1, reserved)
    if (stage := pipeline.tasks.get("chat")) is None:
        return SessionPlan(count, possible=bool(session_stages(pipeline)))
    chat, replicas = scheduler_configs[stage], deployment.stage(stage).num_replicas
    window = deployment.duplex_session.thinker_window_tokens if pipeline.natively_duplex else None
    window = None if window == "auto" else window  # It fits itself to any context.
    needed = (window or 0) + _UNIT_ROOM
    if not deployment.max_sessions:
        share = min(chat.max_model_len, max(needed, _NATIVE_SHARE if pipeline.natively_duplex else LEAST_SHARE))
        count = max(1, min(count, chat.kv_blocks * block_size // share * replicas))
    if not pipeline.natively_duplex:
        return SessionPlan(count)
    for index, scheduler_config in enumerate(scheduler_configs):
        room = scheduler_config.slots * deployment.stage(index).num_replicas
        if count > room and index != pipeline.tasks.get("transcription"):  # Each transcript is a request of its own.
            raise SessionsDoNotFit(
                f"max_sessions is {count}, but each session holds a slot in stage {index} "
                f"({pipeline.stages[index].name}), and there is memory for {room}; lower it, or add replicas"
            )
    context = min(chat.max_model_len, chat.kv_blocks // -(-count // replicas) * block_size)
    if needed > context:
        lower = "max_sessions or thinker_window_tokens" if window else "max_sessions"
        raise SessionsDoNotFit(
            f"a duplex session needs {needed} tokens in stage {stage} ({pipeline.stages[stage].name}), and each of "
            f"{count} would have {context}; lower duplex_session.{lower}, or raise that stage's max_model_len or "
            "kv_cache_memory_bytes"
        )
    return SessionPlan(count, context)


def slots(deployment: Deployment, stage: int) -> int:
    settings = deployment.stage(stage)
    return settings.max_num_seqs * settings.num_replicas


def check_policies(pipeline: Pipeline, deployment: Deployment) -> None:
    for key in () if pipeline.natively_duplex else _POLICIES:
        if getattr(deployment.duplex_session, key) not in ("auto", None, False):
            raise ConfigError(f"duplex_session.{key}: only a natively duplex model has this policy; leave it out")
