"""What the runtime asks of a model. The kind of a stage belongs to its model, never to the platform.

A model keeps nothing about a request on itself: it all lives in the state that `open` returns. A call that takes
several requests and raises is tried again with each alone, so it must change their states only once it cannot fail.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, Generic, Protocol, TypeVar

from msgspec import Struct
from torch import Tensor

from omnirt.device.platform import KvShape
from omnirt.kernels.operands import KvLayer, PagedBatch
from omnirt.protocol.stage import (
    EndReason,
    Finish,
    HiddenStates,
    MultiModalItem,
    OutputItem,
    Payload,
    SamplingParams,
    TokenInputs,
)
from omnirt.runner.sampler import SamplerOutput

PayloadT = TypeVar("PayloadT")
StateT = TypeVar("StateT")


EncoderSteps = Generator[None, None, Tensor]
"""A computation that yields wherever other requests' steps may come between, and returns its result."""


def run_to_end(parts: EncoderSteps) -> Tensor:
    try:
        while True:
            next(parts)
    except StopIteration as end:
        result: Tensor = end.value
        return result


class NoPayload(Struct):
    pass


@dataclass(frozen=True, slots=True)
class StageInput(Generic[PayloadT]):
    """One update, as the model sees it."""

    inputs: TokenInputs
    payload: PayloadT


class StepOutput(Struct, gc=False):
    """What a model makes of one request's step.

    Autoregressive: with nothing to feed or restart from, the request parks until its next update.
    Stepwise: without `end`, the model gets the same input again in a later step.
    """

    items: list[OutputItem] = []
    generated: int = 0
    taken: int = 0  # stepwise: the tokens or frames of input that the step has worked through
    token: int | None = None  # a drawn token to feed, and nothing else
    feed: TokenInputs | None = None  # or any rows
    restart: TokenInputs | None = None  # a declared policy: drop the history and go on from these rows
    resumes: bool = False  # from `receive`: the rows go on with an answer that had waited, and are no prompt
    end: EndReason | None = None
    failure: Finish | None = None


class AsyncStepOutput(Struct, frozen=True):
    """Decisions that wait for a draw, and whose `token` is likely to be the one drawn.

    An asynchronous device starts on those rows at once; so `forward` must not depend on what `conclude` changes.
    """

    sampled: SamplerOutput
    resolve: Callable[[list[int]], list[StepOutput]]


class RequestSlice(Struct, frozen=True, gc=False):
    """One request's part of a `ForwardBatch`."""

    state: Any
    tokens: slice
    start: int  # the position of its first row
    context: Tensor | None


class ForwardBatch(Struct, frozen=True, dict=True):
    token_ids: Tensor  # [rows]
    positions: Tensor  # [rows]
    embeddings: list[tuple[int, Tensor]]  # from this row on, these [n, hidden] stand in for the tokens
    states: list[Any]  # of each request
    contexts: dict[int, Tensor]  # by the first row of their request
    attention: PagedBatch
    cache: Sequence[KvLayer]

    @cached_property
    def slices(self) -> list[RequestSlice]:
        layout = self.attention.host  # A graph's padding follows the requests.
        return [
            RequestSlice(state, slice(first, end), length - (end - first), self.contexts.get(first))
            for state, (first, end), length in zip(
                self.states, pairwise(layout.query_starts), layout.context_lengths, strict=False
            )
        ]


class Backbone(Protocol):
    """Layers that read nothing but their arguments, so that a device can replay them from a graph.

    Positions may be integers or float32. A step with M-RoPE's [axes, rows], or with rows wider than `width`, is run
    without a graph.
    """

    width: int
    heads: int

    def __call__(self, hidden: Tensor, positions: Tensor, cache: Sequence[KvLayer], batch: PagedBatch) -> Tensor: ...


class _Model(ABC, Generic[PayloadT, StateT]):
    payload_type: type[PayloadT]
    takes_snapshots = False

    @abstractmethod
    def open(self, sampling: SamplingParams) -> StateT:
        """The state of a new request, or of one whose prompt was replaced."""

    def close(self, state: StateT) -> None:
        """Let go of what the state holds elsewhere. A step with it may be under way, and must not be waited for."""

    def prepare(self, payload: Payload) -> object:
        """Slow host work that a request needs first, such as loading a voice. It runs beside the step loop, and its
        result is kept alive until the request ends."""
        return payload

    def prepared(self, payload: Payload) -> object | None:
        """What `prepare` would give, if that is at hand; then the request need not queue behind others' slow work."""
        return payload


class AutoregressiveModel(_Model[PayloadT, StateT]):
    """Paged KV, and a token or frame a step."""

    kv_shape: KvShape
    backbone: Backbone | None = None  # A model has either this and `embed`, or its own `forward`.
    encode_batch = 1  # how many media one step may encode
    has_encode_stepwise = False

    def add_input(self, state: StateT, update: StageInput[PayloadT] | None) -> StepOutput:
        """Take the next update, or None at the end of input. Called only once every row so far is computed."""
        return StepOutput(feed=update.inputs if update else None)

    def encode(self, media: Sequence[MultiModalItem]) -> list[Tensor]:
        raise NotImplementedError(f"{type(self).__name__} takes no media")

    def encode_stepwise(self, media: MultiModalItem) -> EncoderSteps:
        """`encode` for one item, where steps are bounded in time."""
        raise NotImplementedError(f"{type(self).__name__} encodes its media whole")

    def embed(self, batch: ForwardBatch) -> Tensor:
        """What `backbone` takes, [rows, width]."""
        raise NotImplementedError(f"{type(self).__name__} needs a trunk and `embed`, or its own `forward`")

    def get_positions(self, batch: ForwardBatch) -> Tensor:
        """The positions that `backbone` takes."""
        return batch.positions

    def forward(self, batch: ForwardBatch) -> Tensor:
        """Hidden states, [rows, width]. The same rows may come again after a preemption."""
        hidden = self.embed(batch)
        assert self.backbone is not None
        return self.backbone(hidden, self.get_positions(batch), batch.cache, batch.attention)

    @abstractmethod
    def sample(self, hidden: Tensor, states: Sequence[StateT]) -> list[StepOutput] | AsyncStepOutput:
        """The decode policy, given the hidden state of each request's last row, which it leaves unchanged."""

    def note_hidden(self, state: StateT, hidden: HiddenStates) -> None:
        """These go to a later stage. A model that keeps them need not tap the same media again."""

    def capture(self, sizes: Sequence[int], can_capture: Callable[[Backbone, KvShape], bool]) -> None:
        """Steps of these sizes are replayed from graphs; so may an inner loop of `decide` be, by `Platform.graphed`."""

    def slide(self, state: StateT, history: TokenInputs) -> TokenInputs | None:
        """The rows to keep when `history` no longer fits. With None, the request ends."""
        return None

    def flush(self, state: StateT) -> list[OutputItem]:
        """What the policy was holding back when a full context ended the request."""
        return []


class StepwiseModel(_Model[PayloadT, StateT]):
    """No KV. A chunked model ends each update in a step or a few; a denoising one takes a step per noise level."""

    batch_size = 1
    # A slot stands for the state that `step` builds up. With little or none, a request gives way after each step.
    keeps_slot = True

    @abstractmethod
    def step(self, jobs: Sequence[tuple[StateT, StageInput[PayloadT] | None]]) -> list[StepOutput]:
        """Work on each request's current update, or flush where it is None, at the end of input."""


StageModel = AutoregressiveModel[Any, Any] | StepwiseModel[Any, Any]
