"""The state of one request in one stage, and its share of a step."""

import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import msgspec
from torch import Tensor

from omnirt.runtime.history import History
from omnirt.runtime.messages import EndReason, Media, Payload, SamplingParams, Update, Usage
from omnirt.runtime.model import Decision, Input
from omnirt.runtime.pace import Pace


@dataclass(eq=False, slots=True)
class Lease:
    """Everything scarce that an admitted request holds: a slot, KV blocks and encoder outputs."""

    blocks: list[int]
    computed: int
    encoded: dict[Media, Tensor] = field(default_factory=dict)
    in_flight: bool = False
    ahead: tuple[Tensor, int] | None = None  # the pass that ran its one pending row ahead, and which row that was


@dataclass(eq=False, slots=True)
class Request:
    id: str
    sampling: SamplingParams
    pace: Pace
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
    input: Input[Any] | None = None  # the update that a stepwise model is working on
    stepping: bool = False
    ended: EndReason | None = "stop"  # how the last answer ended; None in the middle of one

    history: History = field(default_factory=History)
    hidden_sent: int = 0
    lease: Lease | None = None
    settled: int = 0  # rows that were computed when the lease was lost
    replayed: bool = False

    @property
    def pending(self) -> int:
        """Rows that are not computed. A stepwise update counts as one."""
        return self.stepping + len(self.history.token_ids) - (self.lease.computed if self.lease else self.settled)

    def hidden_owed(self, start: int, end: int) -> list[tuple[int, int]]:
        """The runs of rows from `start` to `end` whose hidden states a later stage has yet to get."""
        start = max(start, self.hidden_sent)
        if self.hidden_from is not None:
            runs = [(self.hidden_from, end)]
        else:
            runs = [(m.offset, m.offset + m.length) for m in self.history.media_in(start, end) if m.tapped]
        return [(max(start, first), min(end, last)) for first, last in runs if max(start, first) < min(end, last)]


class Work(msgspec.Struct, eq=False, gc=False):
    """All that a step needs of one request, so that the request may change or go while the step runs."""

    request: Request
    lease: Lease
    state: Any
    input: Input[Any] | None
    start: int
    end: int
    token_ids: list[int]
    media: list[Media]  # with no length: the context
    decides: bool

    runs_ahead: bool = False
    decision: Decision = msgspec.field(default_factory=Decision)
    hidden: Tensor | None = None  # of its whole pass: a slice for each request costs more than the rest of its step
    row: int = 0  # its first in `hidden`

    @property
    def unencoded(self) -> list[Media]:
        return [media for media in self.media if not media.encoded and media not in self.lease.encoded]
