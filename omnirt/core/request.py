"""The state of one request in one stage, and its share of a step."""

import time
from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from torch import Tensor

from omnirt.core.deadline import SchedulingState
from omnirt.core.token_history import TokenHistory
from omnirt.protocol.stage import EndReason, MultiModalItem, Payload, SamplingParams, Update, Usage
from omnirt.runner.interfaces import EncoderSteps, StageInput, StepOutput


@dataclass(eq=False, slots=True)
class KVAllocation:
    """Everything scarce that an admitted request holds: a slot, KV blocks and encoder outputs."""

    blocks: "array[int]"  # int32, so that a step copies its table whole
    encoded: dict[MultiModalItem, Tensor] = field(default_factory=dict)
    encoding: EncoderSteps | None = None  # of the next of its media, if that is under way
    live: bool = False
    in_flight: bool = False
    ahead: tuple[Tensor, int] | None = None  # the pass that ran its one pending row ahead, and which row that was

    def unencoded(self, media: Sequence[MultiModalItem]) -> list[MultiModalItem]:
        return [item for item in media if not item.encoded and item not in self.encoded]


@dataclass(eq=False, slots=True)
class Request:
    id: str
    sampling: SamplingParams
    scheduling: SchedulingState
    hidden_from: int | None  # a later stage needs the hidden states from this row on
    arrived_at: float = field(default_factory=time.monotonic)
    admitted_at: float | None = None
    usage: Usage = field(default_factory=Usage)
    usage_before_turn: Usage = field(default_factory=Usage)

    epoch: int = 0
    inbox: deque[Update] = field(default_factory=deque)
    closed: bool = False  # `EndInput` has arrived, though it may still be in the inbox
    payload: Payload = field(default_factory=dict)
    state: Any = None
    input: StageInput[Any] | None = None  # the update that a stepwise model is working on
    stepping: bool = False
    ended: EndReason | None = "stop"  # how the last answer ended; None in the middle of one

    history: TokenHistory = field(default_factory=TokenHistory)
    computed: int = 0  # of its rows. The next lease starts again from what the prefix cache has.
    pending: int = 0  # the other rows, and one for a stepwise update. Kept, since every pass over requests reads it.
    hidden_sent: int = 0
    allocation: KVAllocation | None = None
    replayed: bool = False

    def count_pending(self) -> None:
        self.pending = self.stepping + len(self.history.token_ids) - self.computed

    def final_usage(self) -> Usage:
        """A session has been told the counts of its earlier turns."""
        return self.usage - self.usage_before_turn if self.scheduling.live else self.usage

    def hidden_owed(self, start: int, end: int) -> list[tuple[int, int]]:
        """The runs of rows from `start` to `end` whose hidden states a later stage has yet to get."""
        start = max(start, self.hidden_sent)
        if self.hidden_from is not None:
            runs = [(self.hidden_from, end)]
        else:
            runs = [(m.offset, m.offset + m.length) for m in self.history.media_in(start, end) if m.export_hidden]
        return [(max(start, first), min(end, last)) for first, last in runs if max(start, first) < min(end, last)]


class ScheduledRequest(msgspec.Struct, eq=False, gc=False):
    """All that a step needs of one request, so that the request may change or go while the step runs."""

    request: Request
    allocation: KVAllocation
    state: Any
    input: StageInput[Any] | None
    start: int
    end: int
    token_ids: list[int]
    media: Sequence[MultiModalItem]  # with no length: the context
    samples: bool
    output: StepOutput

    overlap: bool = False  # the same for all of a step
    encodes_for_s: float = 0.0  # if set, the step does nothing but go on encoding its one media item
    hidden: Tensor | None = None  # of its whole pass: a slice for each request costs more than the rest of its step
    last: int = 0  # its last row in `hidden`
