"""Carries each leg through the stages of one process and on to the next, and says which stage goes next."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from operator import attrgetter

from msgspec.structs import replace

from omnirt.core.deadline import SchedulingState, StreamTracker
from omnirt.core.policy import SchedulingPolicy
from omnirt.errors import EngineError
from omnirt.protocol.stage import (
    Append,
    AudioChunk,
    Finish,
    HiddenStates,
    Payload,
    ReplacePrompt,
    RequestClass,
    StageMetadata,
    StageOutput,
    Update,
    Usage,
)
from omnirt.protocol.worker import Ack, AddRequest, Address, StageChunk, StepReport, Transfer
from omnirt.runner.execute import failure_of
from omnirt.runner.input_processor import StageFeeder
from omnirt.runner.stage import Stage
from omnirt.worker.connector import Receiver, Sender, size_of

logger = logging.getLogger(__name__)

Send = Callable[[Address, list[StageChunk | Ack]], None]

_FOR_EDGES = frozenset({HiddenStates, StageMetadata})
_OWN_RANK = attrgetter("scheduling.own_rank")


@dataclass(slots=True)
class _Leg:
    start: AddRequest
    scheduling: SchedulingState
    inlet: Receiver | None
    outlet: Sender | None
    unfinished: set[int]
    emitting: set[int]
    last: int  # stage
    prepared: object = None  # only kept alive
    epochs: dict[int, int] = field(default_factory=dict)  # by stage, of its latest output
    links: dict[int, tuple[StageFeeder, int]] = field(
        default_factory=dict
    )  # from a stage: its link, and the next stage
    held: list[Update | StageOutput] | None = field(default_factory=list)  # input that came before the leg began


class Router:
    def __init__(self, stages: Mapping[int, Stage], link_to: Callable[[int, Payload], StageFeeder], send: Send) -> None:
        self.stages = stages
        self.carried = 0  # outputs so far
        self._link_to, self._send = link_to, send
        self._sub_requests: dict[str, _Leg] = {}
        self._fed: dict[str, _Leg] = {}  # by another process
        self._requests = self._serial = 0
        self._audience, self._policy = StreamTracker(), SchedulingPolicy()
        self._early: list[StageChunk] = []  # for legs whose `AddRequest` is still on its way from the engine
        self._outputs: list[tuple[int, StageOutput]] = []
        self._ended: list[str] = []
        self._parcels: dict[Address, list[StageChunk | Ack]] = defaultdict(list)
        self._sizes: dict[tuple[Address, int], int] = defaultdict(int)

    def __len__(self) -> int:
        return len(self._sub_requests)

    def expect(self, start: AddRequest) -> None:
        """Note a leg, so that it can be fed and aborted while it is being prepared."""
        audience = self._audience if start.playback_speed else None
        scheduling = SchedulingState(audience, start.playback_speed or 1, start.request_class, self._policy)
        inlet = Receiver(start.source, scheduling) if start.source else None
        outlet = Sender(start.sink, start.serial, scheduling) if start.sink else None
        stages, emitting = (
            {hop.stage for hop in start.stage_requests},
            {hop.stage for hop in start.stage_requests if hop.emits},
        )
        leg = self._sub_requests[start.sub_request_id] = _Leg(
            start, scheduling, inlet, outlet, stages, emitting, start.stage_requests[-1].stage
        )
        self._requests += outlet is None
        if inlet:
            self._fed[start.sub_request_id] = leg
        early, self._early, self._serial = self._early, [], start.serial
        for carry in early:
            self.receive(carry)

    def begin(self, name: str, prepared: object = None) -> None:
        if (leg := self._sub_requests.get(name)) is None:
            return
        leg.prepared = prepared
        stage_requests = leg.start.stage_requests
        for before, hop in zip([leg.start.source, *stage_requests], stage_requests, strict=False):
            try:
                if before is not None and hop.processor_options is not None:
                    leg.links[before.stage] = self._link_to(hop.stage, hop.processor_options), hop.stage
                self.stages[hop.stage].submit(name, hop.sampling, leg.scheduling, hop.hidden_from)
                for update in hop.updates:
                    self.stages[hop.stage].update(name, update)
            except Exception as error:
                self.fail(name, hop.stage, error)
                return
        leg.start = replace(
            leg.start, stage_requests=[replace(hop, updates=[], processor_options=None) for hop in stage_requests]
        )
        held, leg.held = leg.held or [], None
        for given in held:
            self.feed(name, given)

    def feed(self, name: str, given: Update | StageOutput) -> None:
        """An update from the engine, or the output of the leg before."""
        if (leg := self._sub_requests.get(name)) is None:
            return
        if leg.held is not None:
            leg.held.append(given)
        elif isinstance(given, StageOutput):
            assert leg.inlet is not None
            self._cross(leg, leg.inlet.source.stage, given)
        else:
            if isinstance(given, ReplacePrompt) or (isinstance(given, Append) and given.interrupts):
                leg.scheduling.interrupted(time.monotonic())
            self.stages[leg.start.stage_requests[0].stage].update(name, given)

    def receive(self, message: StageChunk | Ack) -> None:
        leg = self._sub_requests.get(message.sub_request_id)
        if isinstance(message, Ack):
            if leg and leg.outlet:
                leg.outlet.note(message)
                if leg.outlet.delivered and leg.last not in leg.unfinished:
                    self.conclude(message.sub_request_id)
        elif leg and leg.inlet:
            try:
                leg.inlet.receive(message)
            except EngineError as error:
                self.fail(message.sub_request_id, leg.start.stage_requests[0].stage, error)
            self.feed(message.sub_request_id, message.output)
        elif message.serial >= self._serial:
            self._early.append(message)

    def conclude(self, name: str) -> None:
        if leg := self._sub_requests.get(name):
            self._cut_off(leg, leg.unfinished)
            self.abort(name)
            self._ended.append(name)

    def reclassify(self, name: str, request_class: RequestClass) -> None:
        if leg := self._sub_requests.get(name):
            leg.scheduling.reclassify(request_class)

    def abort(self, name: str) -> None:
        if leg := self._sub_requests.pop(name, None):
            self._fed.pop(name, None)
            leg.scheduling.ended()
            self._requests -= leg.outlet is None
            for hop in leg.start.stage_requests:
                self.stages[hop.stage].abort(name)

    def fail(self, name: str, stage: int, error: Exception) -> None:
        if leg := self._sub_requests.get(name):
            self._carry(leg, stage, StageOutput(name, leg.epochs.get(stage, 0), finish=failure_of(error)))

    def check_edges(self, timeout_s: float) -> None:
        for name, outlet in [(name, leg.outlet) for name, leg in self._sub_requests.items() if leg.outlet]:
            try:
                outlet.check(timeout_s)
            except EngineError as error:
                self.fail(name, outlet.sink.stage, error)

    def by_urgency(self) -> list[int]:
        """The stages that have work, in the order of service."""
        priorities = {index: priority for index, stage in self.stages.items() if (priority := stage.priority())}
        return self._policy.order(priorities)

    def collect(self, step: tuple[int, float] | None = None) -> StepReport:
        """Pass all new output down its edges, and return what the engine should see of it."""
        for index, stage in self.stages.items():
            try:
                polled = stage.poll()
            except EngineError as error:
                raise EngineError(f"stage {index}: {error}") from error
            self.carried += len(polled)
            for output in polled:
                if leg := self._sub_requests.get(output.request_id):
                    self._carry(leg, index, output)
        transfers = self._post() if self._fed or self._parcels else []
        outputs, ended, self._outputs, self._ended = self._outputs, self._ended, [], []
        loads = {index: stage.load() for index, stage in self.stages.items()}
        if step:
            self._policy.charge(*step, set(map(_OWN_RANK, self._sub_requests.values())))
        stream_cost = self._audience.review(step and step[1])
        return StepReport(outputs, self._requests, loads, step, ended, transfers, stream_cost)

    def _post(self) -> list[Transfer]:
        for name, leg in self._fed.items():
            assert leg.inlet is not None
            # A leg that is itself held up takes nothing more, so that the wait reaches the first stage.
            backlog = sum(self.stages[hop.stage].backlog(name) for hop in leg.start.stage_requests)
            if receipt := leg.inlet.receipt(backlog + len(leg.held or ()) + leg.scheduling.paused):
                self._parcels[leg.inlet.source.address].append(receipt)
        seconds = {}
        while self._parcels:
            began, (address, messages) = time.monotonic(), self._parcels.popitem()
            self._send(address, messages)
            seconds[address] = time.monotonic() - began
        transfers = [Transfer(stage, size, seconds[address]) for (address, stage), size in self._sizes.items()]
        self._sizes.clear()
        return transfers

    def _carry(self, leg: _Leg, stage: int, output: StageOutput) -> None:
        if output.epoch:
            leg.epochs[stage] = output.epoch
        if finish := output.finish:
            self._note_finish(leg, stage, finish)
        if stage in leg.emitting:
            shown = output
            for item in output.items:
                if type(item) in _FOR_EDGES:
                    shown = replace(output, items=[item for item in output.items if type(item) not in _FOR_EDGES])
                    break
            self._outputs.append((stage, shown))
        elif finish or output.turn:
            self._outputs.append((stage, replace(output, items=[])))
        if finish and finish.failed:
            self.abort(leg.start.sub_request_id)
        elif stage != leg.last:
            self._cross(leg, stage, output)
        elif leg.outlet:
            address, size = leg.outlet.sink.address, size_of(output)
            self._parcels[address].append(leg.outlet.send(output, size))
            self._sizes[address, stage] += size
        elif finish:
            self.conclude(leg.start.sub_request_id)
        if leg.start.playback_speed:
            self._keep_pace(leg, stage, output)
        if (output.turn and stage == leg.last) or (finish and leg.start.sub_request_id not in self._sub_requests):
            leg.scheduling.ended()

    def _note_finish(self, leg: _Leg, stage: int, finish: Finish) -> None:
        leg.unfinished.discard(stage)
        if finish.reason == "error":
            about = {"fields": {"request_id": leg.start.request_id, "stage": stage}}
            logger.error("stage %d failed a request: %s", stage, finish.traceback or finish.message, extra=about)
        elif not finish.failed and stage == leg.last:
            self._cut_off(leg, leg.unfinished)

    def _keep_pace(self, leg: _Leg, stage: int, output: StageOutput) -> None:
        for item in output.items:
            if isinstance(item, AudioChunk):
                leg.scheduling.heard(len(item.samples) / item.sample_rate, time.monotonic())
        if not leg.outlet:
            leg.scheduling.queued(
                self.stages[leg.last].backlog(leg.start.sub_request_id), stage == leg.last and bool(output.end)
            )

    def _cross(self, leg: _Leg, stage: int, output: StageOutput) -> None:
        if stage in leg.links:
            link, consumer = leg.links[stage]
            try:
                for update in link.carry(output):
                    self.stages[consumer].update(leg.start.sub_request_id, update)
            except Exception as error:
                self.fail(leg.start.sub_request_id, consumer, error)

    def _cut_off(self, leg: _Leg, stages: set[int]) -> None:
        for stage in sorted(stages):
            usage = self.stages[stage].abort(leg.start.sub_request_id) or Usage()
            finish = Finish("length", usage=usage)
            self._outputs.append(
                (stage, StageOutput(leg.start.sub_request_id, leg.epochs.get(stage, 0), finish=finish))
            )
        stages.clear()
