"""The messages of a stage. Every type here is serializable and names no device."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Literal, TypeVar

from msgspec import Struct, convert, field
from msgspec.structs import asdict, astuple

from omnirt.protocol.payload import Tensor

THINK = "<think>"
END_THINK = "</think>"

Payload = Mapping[str, object]  # a struct in transit: write it with `to_payload` and read it with `from_payload`
StructT = TypeVar("StructT", bound=Struct)


def to_payload(value: Struct) -> Payload:
    return asdict(value)


def from_payload(payload: Payload, kind: type[StructT]) -> StructT:
    return convert(payload, kind)


class Constraint(Struct, frozen=True):
    """The grammar that each answer must match."""

    grammar: str  # llguidance's Lark
    calls: bool = True  # the answer may contain tool calls
    json: bool = False  # the text outside tool calls is one JSON value
    refused: tuple[str, ...] = ()  # a call to one of these functions is dropped, and ends the answer


class ReasoningFormat(Struct, frozen=True):
    """The tags around a model's reasoning."""

    start: str = THINK
    end: str = END_THINK
    # "open": the prompt has opened the block. "none": it has closed one, or the model is not known to reason.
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
    special_tags: dict[int, str] = {}  # tool call and reasoning tags that are special tokens, which decoding omits


class MultiModalItem(Struct, frozen=True, eq=False):
    """Input that is not a token: features for the model to encode, or finished embeddings."""

    data: Tensor
    key: bytes | None = None  # a hash of the content; without it, the prefix cache stops at this item
    offset: int = 0  # the item replaces `length` tokens from this position on
    length: int = 0
    encoded: bool = False  # `data` is embeddings already
    export_hidden: bool = False  # a later stage needs the hidden states of these positions
    metadata: Payload = {}  # anything else that the model needs; `key` must cover it too


class TokenInputs(Struct, frozen=True):
    """Token ids, and the media that replace some of them, in order."""

    token_ids: list[int] = []
    media: list[MultiModalItem] = []
    context: MultiModalItem | None = None  # for cross-attention; allowed only with a prompt's first tokens


class Append(Struct, frozen=True, tag=True):
    """More input: its tokens are appended and its payload is merged."""

    inputs: TokenInputs = TokenInputs()
    payload: Payload = {}
    interrupts: bool = False  # start a new epoch now, which resets the next stage's input; this stage drops nothing


class Snapshot(Struct, frozen=True, tag=True):
    """A whole payload. It replaces the last one if the model takes snapshots, and is merged otherwise."""

    payload: Payload = {}


class ReplacePrompt(Struct, frozen=True, tag=True):
    """Restart from these tokens now, dropping queued input and unsent output. The payload acts as a `Snapshot`."""

    inputs: TokenInputs = TokenInputs()
    payload: Payload = {}
    keeps_turns: bool = False  # earlier `EndTurn`s are still reported, for a caller that counts them


class EndTurn(Struct, frozen=True, tag=True):
    """Report when all earlier input is answered, and stay open. It passes through every stage, unseen by models."""


class EndInput(Struct, frozen=True, tag=True):
    """No more input follows: the request finishes once its queued input is processed."""


Update = Append | Snapshot | ReplacePrompt | EndTurn | EndInput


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


class StageRequest(Struct, frozen=True):
    """What a request asks of one stage."""

    stage: int
    sampling: SamplingParams
    updates: list[Update] = []
    processor_options: Payload | None = None  # for the input processor that feeds it from the previous stage
    prepare: Payload | None = None  # for the model's `prepare`
    emits: bool = False  # its output goes to the caller
    min_prompt_tokens: int = 0  # the part of the prompt that is known already, so that a long one is rejected early
    hidden_from: int | None = None  # the next stage needs the hidden states from this position on


class RequestClass(IntEnum):
    """Set when a request is admitted. A request can preempt those of a lower class, which are listed later."""

    LIVE = 0  # a turn of a session
    INTERACTIVE = 1  # a request that is probably short, or an audio stream
    STANDARD = 2  # one of many similar short or streamed requests
    BATCH = 3
