"""A route that stays open from turn to turn. Each turn replaces its prompt, and the epochs fence what came before."""

import uuid
from contextlib import ExitStack

from msgspec.structs import replace

from omnirt.engine.core import Done, Engine, Events
from omnirt.engine.metrics import Metrics
from omnirt.engine.supervisor import Mailbox
from omnirt.engine.trace import Trace
from omnirt.errors import EngineError, OmnirtError
from omnirt.models.base import Hop
from omnirt.runtime import wire
from omnirt.runtime.messages import Append, Audio, EndReason, EndTurn, Finish, ReplacePrompt, Update
from omnirt.worker.protocol import Start


class Channel:
    def __init__(self, engine: Engine, counted: bool = True) -> None:
        """`counted` says whether its turns show in the metrics."""
        self._engine = engine
        self._metrics = engine.metrics if counted else Metrics("", 0, lambda: None)
        self._open = ExitStack()
        self._route: list[Hop] = []
        self._id, self._mailbox, self._epoch = "", Mailbox(), 0
        self._trace: Trace | None = None  # of the turn under way

    @property
    def is_open(self) -> bool:
        return bool(self._route)

    async def answer(self, hops: list[Hop], playback_speed: float | None = None) -> Events:
        """One turn, from the route that the pipeline makes for a whole request. To leave it early, `interrupt`."""
        prompt = hops[0].updates[0]
        assert isinstance(prompt, Append)
        route = [replace(hop, updates=[], least_rows=0) for hop in hops]
        self._trace = trace = Trace("turn", playback_speed)
        try:
            while True:
                if not self._usable() or route != self._route:
                    self.open(route, playback_speed)
                self.feed(ReplacePrompt(prompt.rows, prompt.payload), EndTurn())
                async for event in self.turn():
                    if isinstance(event, Audio):
                        trace.audio(len(event.samples) / event.sample_rate)
                    elif isinstance(event, Done):
                        self._trace, ends = None, list(event.stages.values())
                        self._metrics.succeeded(trace, event.reason, ends, ends[0])
                    yield event
                    if isinstance(event, Done):
                        return
        except OmnirtError as error:
            self._trace = None
            self._metrics.failed("error", trace, error)
            raise

    def interrupt(self) -> None:
        """Every stage drops what it has of this turn, and none of that is delivered any more."""
        if self._trace is not None:
            self._abandon()
            self.feed(ReplacePrompt())

    def open(self, route: list[Hop], playback_speed: float | None) -> None:
        self._drop()
        self._id, self._epoch = uuid.uuid4().hex, 0
        start = wire.encode(Start(self._id, route, playback_speed))
        self._mailbox = self._open.enter_context(self._engine.supervisor.request(self._id, start))
        self._route = route

    def feed(self, *updates: Update) -> None:
        for update in updates:
            self._epoch += isinstance(update, ReplacePrompt)
            self._engine.supervisor.feed(self._id, update)

    async def turn(self) -> Events:
        """The output up to the next `EndTurn`. It lacks `Done` if the route had ended before the turn reached it."""
        ends: dict[int, Finish] = {}
        last = self._route[-1].stage
        try:
            while last not in ends:
                if isinstance(mail := await self._mailbox.get(), EngineError):
                    raise mail
                stage, output = mail
                if output.finish and (output.finish.failed or output.epoch >= self._epoch):
                    self._engine.checked(stage, output.finish)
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
                        self._trace.visited(stage, self._engine.plan.stages[stage].name, 0, end)
                if output.finish:  # A full context has ended the route; what was said is still being spoken.
                    self._route = []
        except OmnirtError:
            self._drop()
            raise
        reason: EndReason = "stop" if all(end.reason == "stop" for end in ends.values()) else "length"
        yield Done(reason, next(iter(ends.values())).usage, ends, 0)

    def close(self) -> None:
        self._abandon()
        self._drop()

    def _usable(self) -> bool:
        """Whether the route has outlived the time between two turns. Its old output is thrown away."""
        old = [self._mailbox.get_nowait() for _ in range(self._mailbox.qsize())]
        return not any(isinstance(mail, EngineError) or mail[1].finish for mail in old)

    def _abandon(self) -> None:
        if self._trace is not None:
            self._metrics.failed("aborted", self._trace)
            self._trace = None

    def _drop(self) -> None:
        self._open.close()
        self._route = []
