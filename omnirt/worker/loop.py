"""The step loop. One thread runs steps, and commands from another take effect while it does."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from omnirt.errors import EngineError
from omnirt.runtime.messages import StageLoad
from omnirt.worker.loading import return_free_memory
from omnirt.worker.protocol import Abort, Broken, Feed, Notice, Report, Start
from omnirt.worker.router import Router

_PREPARERS = 2


class StepLoop:
    def __init__(self, router: Router, send: Callable[[Notice], None]) -> None:
        self._router = router
        self._send = send
        self._changed = threading.Condition()  # guards the router, the stages and `send`
        self._preparers = ThreadPoolExecutor(_PREPARERS, "prepare")
        self._reported: tuple[int, list[StageLoad]] = (0, [])

    def handle(self, command: Start | Feed | Abort) -> None:
        with self._changed:
            if isinstance(command, Abort):
                self._router.abort(command.request_id)
            elif isinstance(command, Feed):
                self._router.feed(command.request_id, command.update)
            else:
                self._router.expect(command)
                stages = self._router.stages
                ready = [stages[hop.stage].prepared(hop.prepare) for hop in command.route if hop.prepare is not None]
                if all(result is not None for result in ready):
                    self._router.begin(command.request_id, ready)
                else:
                    self._preparers.submit(self._prepare, command)
            self._report()
            self._changed.notify()

    def run(self) -> None:
        while True:
            with self._changed:
                index, step = self._next_step()
            stage, began = self._router.stages[index], time.monotonic()
            stage.run_step(step)
            with self._changed:
                stage.finish_step(step)
                self._report((index, time.monotonic() - began))
            del step  # An idle worker keeps nothing of its last requests.

    def relay(self, woken: threading.Event) -> None:
        """Pass on the output of stages that work elsewhere, without waiting for a step of another stage to end."""
        while woken.wait():
            woken.clear()
            with self._changed:
                self._report()
                self._changed.notify()

    def _next_step(self) -> tuple[int, object]:
        while True:
            for index in self._router.by_urgency():
                if (step := self._router.stages[index].start_step()) is not None:
                    self._report()
                    return index, step
            # Taking an update can finish a request without a step, and so give the next stage work.
            carried = self._router.carried
            self._report()
            if self._router.carried == carried:
                self._changed.wait()

    def _prepare(self, start: Start) -> None:
        ready = []
        for hop in start.route:
            try:
                if hop.prepare is not None:
                    ready.append(self._router.stages[hop.stage].prepare(hop.prepare))
            except Exception as error:
                with self._changed:
                    self._router.fail(start.request_id, hop.stage, error)
        with self._changed:
            self._router.begin(start.request_id, ready)
            self._report()
            self._changed.notify()
        return_free_memory()

    def _report(self, step: tuple[int, float] | None = None) -> None:
        try:
            outputs = self._router.collect()
        except EngineError as error:
            self._send(Broken(str(error)))
            return
        state = len(self._router), [stage.load() for stage in self._router.stages]
        if outputs or step or state != self._reported:
            self._reported = state
            self._send(Report(outputs, *state, step))
