"""The life of a request, from admission to its last output."""

from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, closing, contextmanager
from dataclasses import dataclass

from omnirt.config.schema import Deployment
from omnirt.engine.fleet import Fleet
from omnirt.engine.metrics import Metrics
from omnirt.engine.plan import Plan
from omnirt.engine.seats import Seat
from omnirt.engine.sessions import slots
from omnirt.engine.trace import Trace, outcome_of
from omnirt.errors import EngineError, InvalidRequestError, OverloadedError, UnavailableError
from omnirt.models.base import Hop, Task
from omnirt.runtime.messages import Audio, EndReason, Finish, Item, Usage

_DEAR = ("image", "video")  # Never begun again: loading takes minutes, and the request may be what killed the worker.


@dataclass(frozen=True, slots=True)
class Done:
    reason: EndReason
    usage: Usage  # of the stage that answers
    stages: Mapping[int, Finish]
    heard_s: float  # the length of the request's audio


Events = AsyncGenerator[Item | Done, None]
"""A request starts at the first `anext`, ends with `Done` or an exception, and is aborted by `aclose`."""

Route = Callable[[], Awaitable[tuple[list[Hop], float]]]  # with the seconds of audio in it


class Traffic:
    def __init__(
        self, deployment: Deployment, plan: Plan, tasks: Mapping[Task, int], fleet: Fleet, metrics: Metrics
    ) -> None:
        self._deployment, self._plan, self._tasks, self._fleet, self._metrics = deployment, plan, tasks, fleet, metrics
        self._admitted: dict[Trace, float] = {}  # the seconds of audio that each request holds
        self.standing = Counter[int]()  # by stage: sessions' open routes
        self._passing = Counter[int]()  # and other requests

    def check_room(self) -> None:
        limit = self._deployment.limits.max_queued_requests
        if len(self._fleet.down()) == len(self._plan.stages):
            self._metrics.failed("error")
            raise UnavailableError(self._fleet.problem)
        if len(self._admitted) >= limit:
            self._metrics.failed("overloaded")
            raise OverloadedError(f"the server already holds its limit of {limit} requests; try again shortly")

    async def run(
        self,
        task: Task,
        route: Route,
        live: bool,
        playback_speed: float | None,
        admitted: bool = False,
        continues: bool = False,
    ) -> Events:
        """Unless it is `live`, a request's output is held until its end, so that it can begin again unseen."""
        if not admitted:
            self.check_room()
        trace, seen = Trace(task, playback_speed), False
        try:
            while True:
                held: list[Item] = []
                stages: list[int] = []
                try:
                    async with aclosing(self._attempt(route, trace, stages, continues)) as items:
                        async for item in items:
                            seen = live
                            if live:
                                yield item
                            else:
                                held.append(item)
                    break
                except UnavailableError:
                    if seen or task in _DEAR or not await self.may_retry(trace, stages):
                        raise
        except BaseException as error:
            self._metrics.failed(outcome_of(error), trace, error)
            raise
        finally:
            heard_s = self._admitted.pop(trace)
        finishes = dict(sorted((visit.stage, visit.finish) for visit in trace.visits))
        ended: EndReason = "stop" if all(finish.reason == "stop" for finish in finishes.values()) else "length"
        answer = finishes[self._tasks[task]]
        self._metrics.succeeded(trace, ended, list(finishes.values()), answer)
        held.reverse()
        while held:
            yield held.pop()
        yield Done(ended, answer.usage, finishes, heard_s)

    async def _attempt(
        self, route: Route, trace: Trace, stages: list[int], continues: bool
    ) -> AsyncGenerator[Item, None]:
        """It lists the route's stages in `stages`, unless one of them was down already when the request came."""
        self._admitted[trace], down = 0, self._fleet.down()
        hops, heard_s = await route()  # Made again for a retry: an hour of audio need not stay here too.
        self.check_audio_room(heard_s)
        self._admitted[trace] = heard_s
        if not any(hop.stage in down for hop in hops):
            stages += (hop.stage for hop in hops)
        async with self.seat(trace.playback_speed, continues) as seat:
            with (
                self._beside_calls([hop.stage for hop in hops]),
                closing(self._fleet.open(hops, trace.playback_speed, trace.request_id, {})) as journey,
            ):
                del hops
                seat.made = lambda: not journey.legs
                while len(trace.visits) < len(journey.replicas):
                    stage, output = await journey.next()
                    for item in output.items:
                        if isinstance(item, Audio):
                            trace.audio(len(item.samples) / item.sample_rate)
                        yield item
                    if output.finish:
                        trace.visited(
                            stage, self._plan.stages[stage].name, journey.replicas[stage].index, output.finish
                        )
                        self.checked(stage, output.finish)

    def seat(self, playback_speed: float | None, continues: bool = False) -> AbstractAsyncContextManager[Seat]:
        return self._fleet.seats.take(playback_speed, self._deployment.limits.max_speech_wait_s, continues)

    async def may_retry(self, trace: Trace, stages: Sequence[int]) -> bool:
        """Wait for replicas in place of those that a request has lost. Once only: it may be what killed them."""
        if trace.retries or not stages or not await self._fleet.recovered(stages, self._deployment.restart_wait_s):
            return False
        self._metrics.retried(trace)
        return True

    @property
    def holds_audio(self) -> bool:
        return any(self._admitted.values())

    def check_audio_room(self, seconds: float) -> None:
        held, limit = sum(self._admitted.values()), self._deployment.limits.max_queued_audio_seconds
        if held and seconds and held + seconds > limit:
            raise OverloadedError(f"the server already holds {held:.0f} s of audio, of {limit:g} s; try again shortly")

    @contextmanager
    def _beside_calls(self, stages: Sequence[int]) -> Iterator[None]:
        """A call cannot wait for a slot, nor afford to lose one. While any is open, others get only the spare ones."""
        for stage in stages if self._plan.sessions else ():
            held, room = self.standing[stage], slots(self._deployment, stage)
            if held and held + self._passing[stage] >= room:
                name = self._plan.stages[stage].name
                raise OverloadedError(f"sessions hold {held} of the {room} slots of stage {stage} ({name}); try later")
        self._passing.update(stages)
        try:
            yield
        finally:
            self._passing.subtract(stages)

    def checked(self, stage: int, finish: Finish) -> Finish:
        if finish.reason == "invalid":
            raise InvalidRequestError(finish.message, finish.param)
        if finish.reason == "error":
            raise EngineError(f"stage {stage} ({self._plan.stages[stage].name}) failed: {finish.message}")
        if finish.reason == "context_full" and not finish.usage.generated_tokens:
            raise too_long(finish.message)
        return finish


def too_long(cause: str) -> InvalidRequestError:
    return InvalidRequestError(f"{cause}; shorten the conversation", "messages", "context_length_exceeded")


def check_length(text: str, limit: int, param: str) -> None:
    if len(text) > limit:
        raise InvalidRequestError(f"{len(text)} characters exceed the limit of {limit}", param, "limit_exceeded")
