"""Carries each request along its route through the stages of one worker, and says which stage goes next."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from omnirt.runtime.edge import Link
from omnirt.runtime.failure import failure_of
from omnirt.runtime.messages import Audio, Finish, Payload, ReplacePrompt, StageOutput, Update
from omnirt.runtime.pace import Pace
from omnirt.runtime.stage import Stage
from omnirt.worker.protocol import Start


@dataclass(slots=True)
class _Route:
    start: Start
    pace: Pace = field(default_factory=Pace)
    prepared: object = None  # only kept alive
    links: dict[int, tuple[Link, int]] = field(default_factory=dict)  # from a stage: its link, and the next stage
    held: list[Update] | None = field(default_factory=list)  # input that came before the route began


class Router:
    def __init__(self, stages: Sequence[Stage], link_to: Callable[[int, Payload], Link]) -> None:
        self.stages = stages
        self.carried = 0  # outputs so far
        self._link_to = link_to
        self._routes: dict[str, _Route] = {}
        self._outputs: list[tuple[int, StageOutput]] = []

    def __len__(self) -> int:
        return len(self._routes)

    def expect(self, start: Start) -> None:
        """Note a request, so that it can be aborted while it is being prepared."""
        self._routes[start.request_id] = _Route(start)

    def begin(self, request_id: str, prepared: object = None) -> None:
        if (route := self._routes.get(request_id)) is None:
            return
        route.prepared = prepared
        hops = route.start.route
        for before, hop in zip([None, *hops], hops, strict=False):
            try:
                if before is not None and hop.edge is not None:
                    route.links[before.stage] = self._link_to(hop.stage, hop.edge), hop.stage
                self.stages[hop.stage].submit(request_id, hop.sampling, route.pace, hop.hidden_from)
                for update in hop.updates:
                    self.stages[hop.stage].update(request_id, update)
            except Exception as error:
                self.fail(request_id, hop.stage, error)
                return
        route.start = replace(route.start, route=[replace(hop, updates=[], edge=None) for hop in hops])
        held, route.held = route.held or [], None
        for update in held:
            self.feed(request_id, update)

    def feed(self, request_id: str, update: Update) -> None:
        if (route := self._routes.get(request_id)) is None:
            return
        if route.held is not None:
            route.held.append(update)
            return
        if isinstance(update, ReplacePrompt):
            route.pace.interrupted(time.monotonic())
        self.stages[route.start.route[0].stage].update(request_id, update)

    def abort(self, request_id: str) -> None:
        if route := self._routes.pop(request_id, None):
            for hop in route.start.route:
                self.stages[hop.stage].abort(request_id)

    def fail(self, request_id: str, stage: int, error: Exception) -> None:
        self._outputs.append((stage, StageOutput(request_id, 0, finish=failure_of(error))))
        self.abort(request_id)

    def by_urgency(self) -> list[int]:
        """The stages that have work. Among equals the later one goes first, being nearer to the listener."""
        due = [(at, -index) for index, stage in enumerate(self.stages) if (at := stage.deadline()) is not None]
        return [-index for _, index in sorted(due)]

    def collect(self) -> list[tuple[int, StageOutput]]:
        """Pass all new output down its edges, and return what the engine should see of it."""
        for index, stage in enumerate(self.stages):
            for output in stage.poll():
                if route := self._routes.get(output.request_id):
                    self._carry(route, index, output)
                    self.carried += 1
        outputs, self._outputs = self._outputs, []
        return outputs

    def _carry(self, route: _Route, stage: int, output: StageOutput) -> None:
        request_id, hops, finish = output.request_id, route.start.route, output.finish
        if finish and not finish.failed and stage == hops[-1].stage:
            for hop in hops[:-1]:  # Any still running are cut off.
                if usage := self.stages[hop.stage].abort(request_id):
                    self._outputs.append((hop.stage, StageOutput(request_id, 0, finish=Finish("length", usage=usage))))
        if any(hop.emits for hop in hops if hop.stage == stage):
            self._outputs.append((stage, output))
        elif finish or output.turn:
            self._outputs.append((stage, replace(output, items=[])))
        if speed := route.start.playback_speed:
            for item in output.items:
                if isinstance(item, Audio):
                    route.pace.heard(len(item.samples) / item.sample_rate / speed, time.monotonic())
        if finish and (finish.failed or stage == hops[-1].stage):
            self.abort(request_id)
        elif stage in route.links:
            link, consumer = route.links[stage]
            try:
                for update in link.carry(output):
                    self.stages[consumer].update(request_id, update)
            except Exception as error:
                self.fail(request_id, consumer, error)
