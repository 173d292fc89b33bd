"""What a stage takes as input: a request, and the updates that follow it."""

from enum import IntEnum

from msgspec import Struct

from omnirt.protocol.payload import Payload, Tensor
from omnirt.protocol.sampling import SamplingParams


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
