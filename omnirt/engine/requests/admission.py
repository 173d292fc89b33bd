"""Who gets in, in which class, and who waits: sessions, requests and audio streams."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from typing import Literal

from omnirt.config.schema import Limits
from omnirt.engine.observability.metrics import Metrics
from omnirt.engine.requests.stream_admission import StreamPermit
from omnirt.engine.workers.pool import WorkerPool
from omnirt.errors import OverloadedError, UnavailableError
from omnirt.protocol.stage import RequestClass, StageRequest

logger = logging.getLogger(__name__)

SHORT_AUDIO_S = 15.0
_ALIKE = 4  # More open requests of about one size are a bulk job.
_LEAST_IN_WORKERS = 16

Size = Literal["short", "unknown", "long"]


@dataclass(frozen=True, slots=True)
class AdmissionRequest:
    """What is known of a request before its media is read."""

    task: str
    size: Size = "long"
    live: bool = False  # a session's
    streamed: bool = False  # Its output is sent as it is made, so it cannot begin again once there is some.
    playback_speed: float | None = None  # set when the client plays the audio as it comes
    continues: bool = False  # That client is in the middle of an utterance.
    may_queue: bool = False  # With no room to play it in time it becomes batch work, and is not refused.
    accepted: bool = False  # It is made for a request, job or session that has been admitted already.
    amount: int | None = None  # in the task's own unit: `max_tokens`, characters or bytes

    def is_like(self, other: "AdmissionRequest") -> bool:
        if (self.task, self.streamed) != (other.task, other.streamed):
            return False
        if self.amount is None or other.amount is None:
            return self.amount is other.amount
        return max(self.amount, other.amount) < 2 * min(self.amount, other.amount)


@dataclass(slots=True)
class RequestPlan:
    stage_requests: list[StageRequest]
    audio_s: float = 0.0  # of its input


Planner = Callable[[RequestClass], Awaitable[RequestPlan]]


@dataclass(eq=False, slots=True)
class Admission:
    """An admitted request."""

    demand: AdmissionRequest
    request_class: RequestClass
    playback_speed: float | None
    plan: RequestPlan = field(default_factory=lambda: RequestPlan([]))
    permit: StreamPermit | None = None
    queued_s: float = 0.0
    place: asyncio.Semaphore | None = None  # among the requests of its class and task that are in the workers
    on_reclassify: Callable[[RequestClass], None] = lambda request_class: None

    @property
    def is_small(self) -> bool:
        """Whether it is, or may yet turn out, a short request."""
        return self.demand.size != "long" and not self.playback_speed and self.plan.audio_s <= SHORT_AUDIO_S

    def leave_workers(self) -> None:
        """Its output may still wait for a slow reader, who must not keep the next request out."""
        place, self.place = self.place, None
        if place is not None:
            place.release()


def _among_many(demand: AdmissionRequest) -> RequestClass:
    return RequestClass.STANDARD if demand.streamed or demand.size == "short" else RequestClass.BATCH


class AdmissionController:
    def __init__(
        self, limits: Limits, max_sessions: int, slots: dict[str, int], worker_pool: WorkerPool, metrics: Metrics
    ) -> None:
        """`slots` has, for each task, those of the stage that answers it."""
        self.max_sessions, self.sessions = max_sessions, 0
        self.streams = worker_pool.streams
        self._limits, self._slots, self._fleet, self._metrics = limits, slots, worker_pool, metrics
        self._tickets: set[Admission] = set()  # but for sessions'
        # A worker looks at all its requests for each step, so it gets only enough of them to keep its slots full.
        self._places: dict[tuple[str, RequestClass], asyncio.Semaphore] = {
            (task, request_class): asyncio.Semaphore(max(_LEAST_IN_WORKERS, 2 * count))
            for task, count in slots.items()
            for request_class in RequestClass
            if request_class is not RequestClass.LIVE
        }

    def open_session(self) -> None:
        if self.sessions >= self.max_sessions:
            held = f"all {self.max_sessions} realtime sessions are" if self.max_sessions > 1 else "the one session is"
            cause = f"{held} in use; try again when a call has ended, or raise --max-sessions"
            logger.warning("realtime session refused: %s", cause)
            self._metrics.session_refused()
            raise OverloadedError(f"{cause}; duplex_session_capacity_exhausted: limit={self.max_sessions}")
        self.sessions += 1
        self._metrics.sessions_open.set(self.sessions)

    def close_session(self) -> None:
        self.sessions -= 1
        self._metrics.sessions_open.set(self.sessions)

    def check_room(self) -> None:
        """Refuse now, before its body is read, a request that would be refused whatever its class."""
        try:
            self._check_room(RequestClass.INTERACTIVE)
        except (UnavailableError, OverloadedError) as error:
            self._metrics.failed("overloaded" if isinstance(error, OverloadedError) else "error")
            raise

    @property
    def holds_audio(self) -> bool:
        return any(ticket.plan.audio_s for ticket in self._tickets)

    def check_audio_room(self, seconds: float) -> None:
        """Short recordings need no room: `max_queued_requests` bounds them."""
        held, limit = sum(ticket.plan.audio_s for ticket in self._tickets), self._limits.max_queued_audio_seconds
        if held and seconds > min(SHORT_AUDIO_S, limit / 8) and held + seconds > limit:
            raise OverloadedError(f"the server already holds {held:.0f} s of audio, of {limit:g} s; try again shortly")

    @asynccontextmanager
    async def admit(self, demand: AdmissionRequest, planner: Planner) -> AsyncIterator[Admission]:
        """Waits until the request may go to the workers. Batch work waits before it is planned, holding no media."""
        ticket = Admission(demand, self._classify(demand), demand.playback_speed)
        async with AsyncExitStack() as stack:
            if not demand.live:
                if not demand.accepted:
                    self._check_room(ticket.request_class)
                self._tickets.add(ticket)
                stack.callback(self._tickets.remove, ticket)
                stack.callback(ticket.leave_workers)
            if ticket.request_class > RequestClass.INTERACTIVE:
                await self._queue(ticket)
            plan = await planner(ticket.request_class)
            if plan.audio_s and not demand.live:
                self.check_audio_room(plan.audio_s)
                if plan.audio_s > SHORT_AUDIO_S and not demand.playback_speed:
                    ticket.request_class = RequestClass.BATCH
            ticket.plan = plan
            if demand.playback_speed:
                await self._admit_stream(ticket, demand.playback_speed, stack)
            if not (demand.live or ticket.permit or ticket.place):
                await self._queue(ticket)
            yield ticket

    def _classify(self, demand: AdmissionRequest) -> RequestClass:
        if demand.live:
            return RequestClass.LIVE
        if demand.playback_speed:
            return RequestClass.INTERACTIVE
        if demand.size == "long":
            return RequestClass.BATCH
        # Were a whole bulk job to go first, nothing would.
        others = [ticket for ticket in self._tickets if ticket.is_small]
        ahead = [ticket for ticket in others if ticket.request_class is RequestClass.INTERACTIVE]
        if len(alike := [ticket for ticket in others if ticket.demand.is_like(demand)]) >= _ALIKE:
            for ticket in set(ahead).intersection(alike):  # Its first few would have the steps to themselves.
                ticket.request_class = _among_many(ticket.demand)
                ticket.on_reclassify(ticket.request_class)
            return _among_many(demand)
        # Chats that turn out long keep their slots, so they may not have them all.
        unknown = sum(ticket.demand.size == "unknown" for ticket in ahead)
        if demand.size == "unknown" and unknown > self._slots.get(demand.task, 0) // 2:
            return _among_many(demand)
        return RequestClass.INTERACTIVE

    def _check_room(self, request_class: RequestClass) -> None:
        if self._fleet.all_down:
            raise UnavailableError(self._fleet.problem)
        limit = self._limits.max_queued_requests
        if request_class > RequestClass.INTERACTIVE:
            limit -= limit // 8  # It leaves room for interactive requests.
        if len(self._tickets) >= limit:
            raise OverloadedError(f"the server already holds its limit of {limit} requests; try again shortly")

    async def _queue(self, ticket: Admission) -> None:
        if (place := self._places.get((ticket.demand.task, ticket.request_class))) is None:
            return  # No stage does this task, as planning will say.
        began = time.monotonic()
        self._metrics.queued += 1
        try:
            await place.acquire()
        finally:
            self._metrics.queued -= 1
        ticket.place, ticket.queued_s = place, time.monotonic() - began

    async def _admit_stream(self, ticket: Admission, speed: float, stack: AsyncExitStack) -> None:
        demand = ticket.demand
        patience_s = None if demand.live or demand.continues else self._limits.max_speech_wait_s
        try:
            ticket.permit = await stack.enter_async_context(self.streams.admit(speed, patience_s))
        except OverloadedError:
            if not demand.may_queue:
                raise
            ticket.request_class, ticket.playback_speed = RequestClass.BATCH, None
