"""A route that stays open from turn to turn. Each turn replaces its prompt, and the epochs fence what came before."""

from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from omnirt import logs
from omnirt.engine.core import Engine
from omnirt.engine.fleet import Home
from omnirt.engine.journey import Journey
from omnirt.engine.metrics import Metrics
from omnirt.engine.trace import Trace, outcome_of
from omnirt.engine.traffic import Done, Events
from omnirt.errors import OmnirtError, UnavailableError
from omnirt.models.base import Hop
from omnirt.runtime.messages import Append, Audio, EndReason, EndTurn, Finish, ReplacePrompt, Update


class Channel:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._metrics: Metrics | None = engine.metrics
        self._home: Home = {}
        self._journey: Journey | None = None
        self._route: list[Hop] = []
        self._epoch = 0
        self._trace: Trace | None = None  # of the turn under way

    @property
    def is_open(self) -> bool:
        return bool(self._route)

    def uncounted(self) -> "Channel":
        """Another channel to the same replicas, whose turns are neither recorded nor retried."""
        twin = Channel(self._engine)
        twin._metrics, twin._home = None, self._home
        return twin

    async def answer(self, hops: list[Hop], playback_speed: float | None = None) -> Events:
        """One turn, from the route that the pipeline makes for a whole request. To leave it early, `interrupt`."""
        prompt = hops[0].updates[0]
        assert isinstance(prompt, Append)
        route = [replace(hop, updates=[], least_rows=0) for hop in hops]
        self._trace = trace = Trace("turn", playback_speed, recorded=self._metrics is not None)
        seen = False
        try:
            async with self._engine.traffic.seat(playback_speed) as seat:
                while True:
                    if self._journey is None or self._journey.broken or route != self._route:
                        self.open(route, playback_speed)
                    self.feed(ReplacePrompt(prompt.rows, prompt.payload), EndTurn())
                    seat.made = self._has_answered
                    try:
                        async for event in self.turn():
                            seen = True
                            self._record(trace, event)
                            yield event
                            if isinstance(event, Done):
                                return
                    except UnavailableError:
                        stages = [hop.stage for hop in route]
                        if seen or not (self._metrics and await self._engine.traffic.may_retry(trace, stages)):
                            raise
        except OmnirtError as error:
            self._end(outcome_of(error), error)
            raise

    def interrupt(self) -> None:
        """Every stage drops what it has of this turn, and none of that is delivered any more."""
        if self._trace is not None:
            self._end("aborted")
            self.feed(ReplacePrompt())

    def open(self, route: list[Hop], playback_speed: float | None) -> None:
        self._drop()
        self._journey = self._engine.fleet.open(route, playback_speed, logs.request_id.get(), self._home)
        self._route, self._epoch = route, 0
        self._engine.traffic.standing.update(hop.stage for hop in route)

    def feed(self, *updates: Update) -> None:
        for update in updates:
            self._epoch += isinstance(update, ReplacePrompt)
            if self._journey is not None:
                self._journey.feed(update)

    async def turn(self, passed: Callable[[int, Finish], Awaitable[None]] | None = None) -> Events:
        """The output up to the next `EndTurn`. It lacks `Done` if the route had ended before the turn reached it.

        `passed` is told of each stage that has got through the turn.
        """
        ends: dict[int, Finish] = {}
        journey = self._journey
        assert journey is not None
        try:
            while len(ends) < len(journey.replicas):
                stage, output = await journey.next(past=ends)
                if output.finish and (output.finish.failed or output.epoch >= self._epoch):
                    self._engine.traffic.checked(stage, output.finish)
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
                        name, replica = self._engine.plan.stages[stage].name, journey.replicas[stage].index
                        self._trace.visited(stage, name, replica, end)
                    if passed:
                        await passed(stage, end)
                if output.finish:  # A full context has ended the route; what was said is still being spoken.
                    self._route = []
        except OmnirtError:
            self._drop()
            raise
        reason: EndReason = "stop" if all(end.reason == "stop" for end in ends.values()) else "length"
        yield Done(reason, ends[min(ends)].usage, dict(sorted(ends.items())), 0)

    def close(self) -> None:
        self._end("aborted")
        self._drop()

    def _has_answered(self) -> bool:
        return self._journey is not None and self._journey.answered_epoch == self._epoch

    def _record(self, trace: Trace, event: object) -> None:
        if isinstance(event, Audio):
            trace.audio(len(event.samples) / event.sample_rate)
        elif isinstance(event, Done):
            self._trace, ends = None, list(event.stages.values())
            if self._metrics:
                self._metrics.succeeded(trace, event.reason, ends, ends[0])

    def _end(self, reason: str, error: Exception | None = None) -> None:
        trace, self._trace = self._trace, None
        if trace and self._metrics:
            self._metrics.failed(reason, trace, error)

    def _drop(self) -> None:
        if self._journey is not None:
            self._journey.close()
            self._engine.traffic.standing.subtract(self._journey.replicas.keys())
        self._journey, self._route = None, []
