from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


Modality = Literal["text", "audio", "image", "video"]
Task = Literal["chat", "speech", "transcription", "image", "video"]


@dataclass(frozen=True, slots=True)
class AudioInput:
    samples: NDArray[np.float32]  # mono, at the pipeline's `input_rate`
    soundtrack: bool = False  # of the video whose frames come just before it


@dataclass(frozen=True, slots=True)
class ImageInput:
    pixels: NDArray[np.uint8]  # [height, width, 3]
    detailed: bool = False
    time: float | None = None  # of a video's frame, in seconds; the first is at 0


@dataclass(frozen=True, slots=True)
class ReferenceAudio:
    """A recording of a voice to clone."""

    samples: NDArray[np.float32]  # mono, at the pipeline's `reference_rate`
    transcript: str | None = None


@dataclass(frozen=True, slots=True)
class SpeechInput:
    text: str
    voice: str | ReferenceAudio
    instructions: str | None = None  # how to say it; only for a pipeline that `takes_instructions`
    normalize: bool = True


@dataclass(frozen=True, slots=True)
class Function:
    name: str
    description: str = ""
    parameters: Mapping[str, Any] | None = None  # a JSON schema


@dataclass(frozen=True, slots=True)
class Tools:
    functions: Sequence[Function]
    choice: Literal["auto", "required", "none"] = "auto"
    only: str | None = None  # the function that must be called
    parallel: bool = True


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON


@dataclass(frozen=True, slots=True)
class ChatMessage:
    role: str
    parts: list[str | AudioInput | ImageInput]
    tool_calls: Sequence[ToolCall] = ()  # an assistant's
    tool_call_id: str | None = None  # the call that a turn of the role `tool` answers
    reasoning: str | None = None  # an assistant's, before its calls or its text


@dataclass(frozen=True, slots=True)
class ChatInput:
    messages: list[ChatMessage]
    voice: str | ReferenceAudio | None = None  # None asks for text alone
    language: str | None = None
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    tools: Tools | None = None
    json_schema: Mapping[str, Any] | None = None  # of the answer's text
    reasoning_effort: ReasoningEffort | None = None
    normalize: bool = True  # the text that is spoken


class TranscriptionParams(Struct, frozen=True):
    language: str | None = None
    prompt: str | None = None
    translate: bool = False
    timestamps: Literal["none", "segment", "word", "cue"] = "none"  # "cue": word times, if the model has them
    languages: tuple[str, ...] = ()  # those that may be spoken; empty for any


@dataclass(frozen=True, slots=True)
class DuplexConfig:
    """What a duplex session is fixed to from its first unit on."""

    instructions: str
    voice: str | ReferenceAudio | None  # None asks for text alone
    context: int  # of the first stage
    listens: int = 0  # to this many units, before it may speak
    window: int | Literal["auto"] | None = None  # the first stage drops its oldest units beyond this many tokens
    rollover: bool = False  # a turn may outlast the context of the stage that speaks
