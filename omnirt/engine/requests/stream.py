"""The life of a request: admit, open, retry, trace, count, end. A one-shot request is a session of one turn."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from msgspec import structs

from omnirt import logs
from omnirt.engine.observability.metrics import Metrics
from omnirt.engine.observability.trace import Trace, outcome_of
from omnirt.engine.outputs import Done, Events
from omnirt.engine.requests.admission import Admission, AdmissionController, AdmissionRequest, Planner, RequestPlan
from omnirt.engine.requests.validation import too_long
from omnirt.engine.workers.handle import RequestHandle
from omnirt.engine.workers.pool import ReplicaAffinity, WorkerPool
from omnirt.errors import EngineError, InvalidRequestError, OmnirtError, UnavailableError
from omnirt.protocol.stage import (
    Append,
    AudioChunk,
    EndReason,
    EndTurn,
    Finish,
    OutputItem,
    ReplacePrompt,
    RequestClass,
    StageRequest,
    Update,
)

# Never begun again: loading takes minutes, and the request may be what killed the worker.
_NOT_RETRIED = ("image", "video")


@dataclass(frozen=True, slots=True)
class RequestManager:
    """What all requests share."""

    admission: AdmissionController
    worker_pool: WorkerPool
    metrics: Metrics
    stage_names: Sequence[str]
    tasks: Mapping[str, int]  # the stage that answers each
    restart_wait_s: float

    def run(self, demand: AdmissionRequest, planner: Planner) -> Events:
        return RequestStream(self).run(demand, planner)


class RequestStream:
    """A route through the workers. A session's stays open: each turn replaces its prompt, and epochs fence the last."""

    def __init__(self, manager: RequestManager, home: ReplicaAffinity | None = None, recorded: bool = True) -> None:
        self._manager, self._recorded = manager, recorded
        self._home: ReplicaAffinity = {} if home is None else home
        self._handle: RequestHandle | None = None
        self._route: list[StageRequest] = []  # of a session, while it can take another turn
        self._epoch = 0
        self._trace: Trace | None = None  # of the turn under way
        self._held = ExitStack()  # for as long as the route is open

    @property
    def is_open(self) -> bool:
        return bool(self._route)

    async def run(self, demand: AdmissionRequest, planner: Planner, began: float | None = None) -> Events:
        """One request, or with the task "turn", one turn. `began` is when its client began to wait, if that is past.

        Unless it is streamed, its output is held until its end, so that it can begin again unseen.
        """
        manager, stays_open, seen = self._manager, demand.task == "turn", False
        trace, done = self.start_trace(demand.task, demand.playback_speed, began), None
        try:
            while done is None:
                held: list[OutputItem] = []
                stages, down = list[int](), manager.worker_pool.down()
                try:
                    # It is planned again for a retry: an hour of audio need not stay here too.
                    async with manager.admission.admit(demand, planner) as ticket:
                        if not any(hop.stage in down for hop in ticket.plan.stage_requests):
                            stages = [hop.stage for hop in ticket.plan.stage_requests]
                        trace.playback_speed, trace.queued_s = ticket.playback_speed, ticket.queued_s
                        reused = self._begin(ticket, stays_open)
                        async for event in self.turn():
                            if isinstance(event, Done):
                                done = event
                                continue
                            if isinstance(event, AudioChunk):
                                trace.audio(len(event.samples) / event.sample_rate)
                            if demand.streamed:
                                seen = True
                                yield event
                            else:
                                held.append(event)
                    if done is None and (seen or not reused):
                        raise EngineError("a stage ended the request before it had answered; try again")
                except UnavailableError:
                    if seen or demand.task in _NOT_RETRIED or not await self._may_retry(trace, stages):
                        raise
                    demand = replace(demand, accepted=True)
        except BaseException as error:
            if self._trace is trace:  # Else it was interrupted, and the next turn may have begun.
                self.end_trace(outcome_of(error), error)
                if stays_open:
                    self.feed(ReplacePrompt())
            raise
        finally:
            if not stays_open:
                self._drop()
        answering = manager.tasks.get(demand.task, min(done.stages))
        self.end_trace(done.reason, answering=answering)
        held.reverse()
        while held:
            yield held.pop()
        yield replace(done, usage=done.stages[answering].usage, input_audio_s=ticket.plan.audio_s)

    def answer(
        self, stage_requests: list[StageRequest], playback_speed: float | None = None, began: float | None = None
    ) -> Events:
        """A session's turn, from the route that the pipeline makes for a whole request. See also `interrupt`."""
        demand = AdmissionRequest("turn", live=True, streamed=True, playback_speed=playback_speed)
        return self.run(demand, _planned(stage_requests), began)

    async def prefill(self, stage_requests: list[StageRequest]) -> None:
        """Leave a prompt's KV in the prefix cache of this session's replicas, unrecorded. Nobody is waiting for it."""
        stream = RequestStream(self._manager, self._home, recorded=False)
        async for _ in stream.run(AdmissionRequest("chat", "short", accepted=True), _planned(stage_requests)):
            pass

    def interrupt(self) -> None:
        """Every stage drops what it has of this turn, and none of that is delivered any more."""
        if self._trace is not None:
            self.end_trace("aborted")
            self.feed(ReplacePrompt())

    def open(self, route: list[StageRequest], playback_speed: float | None) -> None:
        """For a session that feeds its route itself, and whose audio may begin at any time."""
        self._open(route, playback_speed, RequestClass.LIVE)
        self._route = route
        if playback_speed:
            self._held.enter_context(self._manager.admission.streams.hold(playback_speed))

    def feed(self, *updates: Update) -> None:
        for update in updates:
            self._epoch += isinstance(update, ReplacePrompt)
            if self._handle is not None:
                self._handle.feed(update)

    async def turn(self, passed: Callable[[int, Finish], Awaitable[None]] | None = None) -> Events:
        """The output up to the next `EndTurn` or the end. It lacks `Done` if the route ended before the turn began.

        `passed` is told of each stage that has got through the turn.
        """
        ends: dict[int, Finish] = {}
        handle = self._handle
        assert handle is not None
        try:
            while len(ends) < len(handle.replicas):
                stage, output = await handle.next(past=ends)
                if output.finish and (output.finish.failed or output.epoch >= self._epoch):
                    self._check(stage, output.finish)
                if output.epoch < self._epoch:
                    if output.finish:
                        self._drop()
                        return
                    continue
                for item in output.items:
                    yield item
                if end := output.turn or output.finish:
                    ends[stage] = end
                    if self._trace:
                        self._trace.visited(stage, self._manager.stage_names[stage], handle.replicas[stage].index, end)
                    if passed:
                        await passed(stage, end)
                if output.finish:  # A full context has ended a session's route; what was said is still being spoken.
                    self._route = []
        except OmnirtError:
            self._drop()
            raise
        reason: EndReason = "stop" if all(end.reason == "stop" for end in ends.values()) else "length"
        yield Done(reason, ends[min(ends)].usage, dict(sorted(ends.items())), 0)

    def start_trace(self, task: str, playback_speed: float | None, began: float | None = None) -> Trace:
        self.end_trace("aborted")
        self._trace = Trace(task, playback_speed, self._recorded, began)
        return self._trace

    def end_trace(self, outcome: str, error: BaseException | None = None, answering: int = 0) -> None:
        trace, self._trace = self._trace, None
        if trace and self._recorded:
            if outcome in ("stop", "length"):
                self._manager.metrics.succeeded(trace, outcome, answering)
            else:
                self._manager.metrics.failed(outcome, trace, error)

    def close(self) -> None:
        self.end_trace("aborted")
        self._drop()

    def _begin(self, ticket: Admission, stays_open: bool) -> bool:
        """True if it goes down a route that was open already, and so may have ended unnoticed."""
        stage_requests, ticket.plan.stage_requests, reused = ticket.plan.stage_requests, [], False
        if stays_open:
            prompt, route = (
                stage_requests[0].updates[0],
                [structs.replace(hop, updates=[], min_prompt_tokens=0) for hop in stage_requests],
            )
            assert isinstance(prompt, Append)
            reused = self._handle is not None and not self._handle.broken and route == self._route
            if not reused:
                self._open(route, ticket.playback_speed, ticket.request_class)
                self._route = route
            self.feed(ReplacePrompt(prompt.inputs, prompt.payload), EndTurn())
        else:
            self._open(stage_requests, ticket.playback_speed, ticket.request_class)
        handle, epoch = self._handle, self._epoch
        assert handle is not None
        handle.on_end, ticket.on_reclassify = ticket.leave_workers, handle.reclassify
        if ticket.permit:
            ticket.permit.made = lambda: not handle.sub_requests or (stays_open and handle.answered_epoch == epoch)
        return reused

    def _open(
        self, stage_requests: list[StageRequest], playback_speed: float | None, request_class: RequestClass
    ) -> None:
        self._drop()
        request_id = self._trace.request_id if self._trace else logs.request_id.get()
        self._handle = self._manager.worker_pool.open(
            stage_requests, playback_speed, request_class, request_id, self._home
        )
        self._epoch = 0

    def _drop(self) -> None:
        if self._handle is not None:
            self._handle.close()
        self._held.close()
        self._handle, self._route = None, []

    async def _may_retry(self, trace: Trace, stages: Sequence[int]) -> bool:
        """Wait for replicas in place of those that a request has lost. Once only: it may be what killed them."""
        manager = self._manager
        if trace.retries or not (stages and self._recorded):
            return False
        if not await manager.worker_pool.recovered(stages, manager.restart_wait_s):
            return False
        manager.metrics.retried(trace)
        return True

    def _check(self, stage: int, finish: Finish) -> None:
        if finish.reason == "invalid":
            raise InvalidRequestError(finish.message, finish.param)
        if finish.reason == "error":
            raise EngineError(f"stage {stage} ({self._manager.stage_names[stage]}) failed: {finish.message}")
        if finish.reason == "context_full" and not finish.usage.generated_tokens:
            raise too_long(finish.message)


def _planned(stage_requests: list[StageRequest]) -> Planner:
    async def planner(request_class: RequestClass) -> RequestPlan:
        return RequestPlan(stage_requests)

    return planner
