"""What goes into a stage and what comes out. Every type here is serialisable and names no device."""

from enum import IntEnum
from typing import Any, Literal, TypeVar

from msgspec import Struct, convert, field
from msgspec.structs import asdict, astuple
from torch import Tensor

THINK, END_THINK = "<think>", "</think>"

Payload = dict[str, Any]
"""A struct's fields on their way to a stage. Write one with `to_payload` and read it with `from_payload`."""
StructT = TypeVar("StructT", bound=Struct)


def to_payload(value: Struct) -> Payload:
    return asdict(value)


def from_payload(payload: Payload, kind: type[StructT]) -> StructT:
    return convert(payload, kind)


class Constraint(Struct, frozen=True):
    """The form that each answer must have."""

    grammar: str  # llguidance's Lark
    calls: bool = True  # it may hold calls
    json: bool = False  # what is not a call is one JSON value
    refused: tuple[str, ...] = ()  # A call of one of these functions is dropped, and ends the answer.


class ReasoningFormat(Struct, frozen=True):
    start: str = THINK
    end: str = END_THINK
    # "open": the prompt has begun the block. "none": it has closed one, or the model is not known to write any.
    state: Literal["none", "optional", "open"] = "none"


class SamplingParams(Struct, frozen=True, omit_defaults=True):
    temperature: float = 1.0
    top_k: int = 0  # 0 or less keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # how many alternatives to report beside each token
    constraint: Constraint | None = None
    reasoning: ReasoningFormat | None = None
    special_tags: dict[
        int, str
    ] = {}  # the tags of calls and reasoning that are special tokens, which decoding leaves out


class MultiModalItem(Struct, frozen=True, eq=False):
    """Input that is not a token: features that the model encodes, or embeddings that are ready."""

    data: Tensor
    key: bytes | None = None  # identifies the content; without it, no KV from here on is shared
    offset: int = 0
    length: int = 0
    encoded: bool = False
    export_hidden: bool = False  # a later stage needs the hidden states of its rows
    metadata: Payload = {}  # what else the model needs of it; `key` must cover that too


class TokenInputs(Struct, frozen=True):
    """Replayable input. Each of `media`, in order, stands in for the rows that it covers."""

    token_ids: list[int] = []
    media: list[MultiModalItem] = []
    context: MultiModalItem | None = None  # what every row cross-attends to; only a prompt's first rows may bring it


class Append(Struct, frozen=True, tag=True):
    """More input: the rows are appended and the payload is merged."""

    inputs: TokenInputs = TokenInputs()
    payload: Payload = {}
    interrupts: bool = False  # A new epoch begins at once, which resets the next edge. This stage drops nothing.


class Snapshot(Struct, frozen=True, tag=True):
    """A whole payload. It replaces the last one if the model takes snapshots, and is merged if not."""

    payload: Payload = {}


class ReplacePrompt(Struct, frozen=True, tag=True):
    """Start again from these rows, at once, dropping input not yet run and output not yet sent.

    The payload is taken as a `Snapshot`'s is.
    """

    inputs: TokenInputs = TokenInputs()
    payload: Payload = {}
    keeps_turns: bool = False  # Each `EndTurn` that came before is still reported, for a caller who counts them.


class EndTurn(Struct, frozen=True, tag=True):
    """Report once all input before this has been answered, and stay open. No model sees it, and edges pass it on."""


class EndInput(Struct, frozen=True, tag=True):
    """Nothing follows: the request finishes when it has worked through what it has."""


Update = Append | Snapshot | ReplacePrompt | EndTurn | EndInput


class Logprob(Struct, frozen=True, array_like=True):
    token_id: int
    logprob: float
    alternatives: list[tuple[int, float]] = []


class TextDelta(Struct, frozen=True, tag=True, gc=False):
    """Whole characters; empty while a token's bytes or a possible stop string are held back."""

    text: str
    token_id: int | None
    logprob: Logprob | None = None


class ToolCallDelta(Struct, frozen=True, tag=True):
    """A piece of a function call. Its tokens also come, as `TextDelta` without text."""

    index: int  # among the calls of one answer
    name: str | None  # in a call's first piece only
    arguments: str


class ReasoningDelta(Struct, frozen=True, tag=True):
    """It follows each token of the model's reasoning, which comes as `TextDelta` without text. It is never spoken."""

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
    states: Tensor  # [rows, width]


class Frames(Struct, frozen=True, tag=True):
    """Codec frames, latents or pictures."""

    data: Tensor  # [frames, ...]


class Soundtrack(Struct, frozen=True, tag=True):
    """All the sound of a video."""

    samples: Tensor  # [channels, samples] float32
    sample_rate: int


class Progress(Struct, frozen=True, tag=True):
    done: int
    total: int


class StageMetadata(Struct, frozen=True, tag=True):
    """What a stage tells the next edge beside its answer. Like `HiddenStates`, it never reaches the caller."""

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
    cached_tokens: int = 0  # of the prompt, found in the prefix cache
    computed_tokens: int = 0  # rows run through the model, replays after preemption included
    generated_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    def __sub__(self, earlier: "Usage") -> "Usage":
        return Usage(*(now - then for now, then in zip(astuple(self), astuple(earlier), strict=True)))


class Finish(Struct, frozen=True):
    reason: FinishReason
    message: str = ""
    param: str | None = None
    usage: Usage = field(default_factory=Usage)
    queue_s: float = 0.0
    busy_s: float | None = None  # since it first got a slot; unknown for a turn
    traceback: str = ""  # for the log, never for the caller

    @property
    def failed(self) -> bool:
        return self.reason in ("invalid", "error")


class StageOutput(Struct, frozen=True, array_like=True, gc=False):
    request_id: str
    epoch: int
    items: list[OutputItem] = []
    end: EndReason | None = None  # the model has finished its answer to the input so far
    finish: Finish | None = None  # the request is gone
    turn: Finish | None = None  # it has reached an `EndTurn`; the counts are those since the last, or since its prompt


class StageLoad(Struct, frozen=True, array_like=True):
    running: int = 0
    waiting: int = 0
    blocks_used: int = 0
    preemptions: int = 0


class StageRequest(Struct, frozen=True):
    """One stage on a request's route."""

    stage: int
    sampling: SamplingParams
    updates: list[Update] = []
    processor_options: Payload | None = None  # options of the edge that feeds it from the hop before
    prepare: Payload | None = None
    emits: bool = False  # its items go to the caller
    min_prompt_tokens: int = 0  # how much of its prompt is known already, so that one too long is refused early
    hidden_from: int | None = None


class RequestClass(IntEnum):
    """Set when a request is admitted. A request takes slots and KV from those of a later class."""

    LIVE = 0  # a turn of a session
    INTERACTIVE = 1  # short, or likely to be; and audio streams
    STANDARD = 2  # one of many like requests that are short or streamed
    BATCH = 3
