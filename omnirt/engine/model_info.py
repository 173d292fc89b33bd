"""What the served model can do, for code outside the engine."""

from collections.abc import Mapping
from dataclasses import dataclass

from omnirt.engine.planning.memory import MemoryPlan
from omnirt.engine.planning.sessions import MIN_SESSION_TOKENS
from omnirt.pipelines.base import Pipeline
from omnirt.protocol.inputs import Modality, Task


@dataclass(frozen=True, slots=True)
class StageInfo:
    name: str
    model: str
    max_model_len: int


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """The capabilities of a pipeline as it is deployed."""

    name: str
    stages: tuple[StageInfo, ...]
    tasks: Mapping[Task, int]  # the index of each task's main stage
    inputs: frozenset[Modality]
    input_sample_rate: int  # the sample rate of audio input
    end_to_end: bool  # The chat model takes audio itself, where a cascade's reads a transcript.
    natively_duplex: bool
    can_reason: bool
    # Speech
    speech_is_autoregressive: bool  # Speech is autoregressive, so `max_tokens` applies to it.
    clones_voices: bool
    needs_transcript: bool  # Cloning needs the recording's words.
    takes_instructions: bool
    normalizes_text: bool
    # Realtime sessions
    max_sessions: int
    session_context: int  # the longest prompt that all the stages which read it can take; 0 without a chat model
    session_kv_tokens: int  # one session's share of those stages' KV cache


def describe_model(name: str, pipeline: Pipeline, plan: MemoryPlan) -> ModelInfo:
    prompt_tasks = ("chat", "speech") if pipeline.talker_reads_prompt else ("chat",)
    prompt_stages = [plan.stages[stage] for task, stage in pipeline.tasks.items() if task in prompt_tasks]
    prompt_stages = [stage for stage in prompt_stages if stage.scheduler_config.max_model_len]
    kv_tokens = min((stage.kv_tokens for stage in prompt_stages), default=0)
    speech_stage = pipeline.tasks.get("speech")
    return ModelInfo(
        name=name,
        stages=tuple(StageInfo(stage.name, stage.model, stage.scheduler_config.max_model_len) for stage in plan.stages),
        tasks=pipeline.tasks,
        inputs=pipeline.inputs,
        input_sample_rate=pipeline.input_sample_rate,
        end_to_end=pipeline.end_to_end,
        natively_duplex=pipeline.natively_duplex,
        can_reason=any(spec.can_reason() for spec in pipeline.stages),
        speech_is_autoregressive=speech_stage is not None and pipeline.stages[speech_stage].kv_shape is not None,
        clones_voices=bool(pipeline.reference_sample_rate),
        needs_transcript=pipeline.needs_transcript,
        takes_instructions=pipeline.takes_instructions,
        normalizes_text=pipeline.normalizes_text,
        max_sessions=plan.sessions.count,
        session_context=min((stage.scheduler_config.max_model_len for stage in prompt_stages), default=0),
        session_kv_tokens=max(MIN_SESSION_TOKENS, kv_tokens // plan.sessions.count),
    )
