"""What a stage outputs: text, audio and other items, and how a request finished."""

from typing import Literal

from msgspec import Struct, field
from msgspec.structs import astuple

from omnirt.protocol.payload import Payload, Tensor


class Logprob(Struct, frozen=True, array_like=True):
    token_id: int
    logprob: float
    alternatives: list[tuple[int, float]] = []


class TextDelta(Struct, frozen=True, tag=True, gc=False):
    """Generated text in whole characters. It is empty while a partial character or stop string is held back."""

    text: str
    token_id: int | None
    logprob: Logprob | None = None


class ToolCallDelta(Struct, frozen=True, tag=True):
    """A piece of a tool call. Its tokens also arrive, as `TextDelta`s without text."""

    index: int  # among the tool calls of one answer
    name: str | None  # only in a tool call's first piece
    arguments: str


class ReasoningDelta(Struct, frozen=True, tag=True):
    """Reasoning text, which is never spoken. It follows its token, which arrives as a `TextDelta` without text."""

    text: str


class Word(Struct, frozen=True):
    word: str
    start: float
    end: float


class Segment(Struct, frozen=True, tag=True):
    """A timed piece of a transcript."""

    text: str
    start: float
    end: float
    language: str
    seek: int
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float
    words: list[Word] = []
    language_code: str = ""
    logprobs: list[tuple[bytes, float]] = []  # of each token of the text, with its bytes


class AudioChunk(Struct, frozen=True, tag=True):
    samples: Tensor  # [samples] float32
    sample_rate: int
    text_end: int | None = None  # how many characters of the answer have been spoken by its end


class HiddenStates(Struct, frozen=True, tag=True):
    start: int
    states: Tensor  # [tokens, width]


class Frames(Struct, frozen=True, tag=True):
    """Codec frames, latents or images."""

    data: Tensor  # [frames, ...]


class Soundtrack(Struct, frozen=True, tag=True):
    """The whole audio track of a video."""

    samples: Tensor  # [channels, samples] float32
    sample_rate: int


class Progress(Struct, frozen=True, tag=True):
    done: int
    total: int


class StageMetadata(Struct, frozen=True, tag=True):
    """Side data for the next stage's input processor. Like `HiddenStates`, it never reaches the caller."""

    payload: Payload


OutputItem = (
    TextDelta
    | ReasoningDelta
    | ToolCallDelta
    | Segment
    | AudioChunk
    | HiddenStates
    | Frames
    | Soundtrack
    | Progress
    | StageMetadata
)
EndReason = Literal["stop", "length"]
FinishReason = Literal["stop", "length", "context_full", "invalid", "error"]


class Usage(Struct, gc=False):
    prompt_tokens: int = 0
    cached_tokens: int = 0  # prompt tokens found in the prefix cache
    computed_tokens: int = 0  # tokens run through the model, including recomputation after preemption
    generated_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    def __sub__(self, earlier: "Usage") -> "Usage":
        return Usage(*(now - then for now, then in zip(astuple(self), astuple(earlier), strict=True)))


class Finish(Struct, frozen=True):
    """How a request or a turn ended in one stage."""

    reason: FinishReason
    message: str = ""
    param: str | None = None
    usage: Usage = field(default_factory=Usage)
    queue_s: float = 0.0
    busy_s: float | None = None  # since it first got a slot; None for a turn
    traceback: str = ""  # for the log, never for the caller

    @property
    def failed(self) -> bool:
        return self.reason in ("invalid", "error")


class StageOutput(Struct, frozen=True, array_like=True, gc=False):
    """New output of one request in one stage."""

    request_id: str
    epoch: int
    items: list[OutputItem] = []
    end: EndReason | None = None  # the model has finished its answer to the input so far
    finish: Finish | None = None  # the request has left the stage
    turn: Finish | None = None  # it reached an `EndTurn`; usage counts from the previous one, or from the prompt


class StageLoad(Struct, frozen=True, array_like=True):
    running: int = 0
    waiting: int = 0
    blocks_used: int = 0
    preemptions: int = 0
