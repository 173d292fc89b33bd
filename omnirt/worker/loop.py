"""The step loop. One thread runs steps, and commands from another take effect while it does."""

import gc
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import psutil

from omnirt.errors import EngineError
from omnirt.protocol.worker import (
    PULSE_S,
    AbortRequest,
    AddRequest,
    ChunkBatch,
    FinishRequest,
    Heartbeat,
    ReclassifyRequest,
    UpdateRequest,
    WorkerCommand,
    WorkerEvent,
    WorkerFailed,
)
from omnirt.worker.loading import return_free_memory
from omnirt.worker.router import Router

IDLE_S = 3.0  # without a request; then the memory that steps have freed goes back to the system
_PREPARERS = 2
_COLLECT_AFTER, _OBJECTS_PER_ROW = gc.get_threshold()[0], 32


class StepLoop:
    def __init__(self, router: Router, send: Callable[[WorkerEvent], None]) -> None:
        self.device = threading.Lock()  # held for a step; a rank of another process's stage takes turns with it
        self._router = router
        self._send = send
        self._lock = threading.RLock()  # guards the router, the stages, `send` and what follows
        self._changed = threading.Condition(self._lock)
        self._preparers = ThreadPoolExecutor(_PREPARERS, "prepare")
        self._preparing: dict[str, tuple[int, float]] = {}  # by leg: the stage, and since when
        self._stepping: tuple[int, float] | None = None
        self._reported: object = None

    def handle(self, command: WorkerCommand) -> None:
        with self._lock:
            if isinstance(command, ChunkBatch):
                for message in command.messages:
                    self._router.receive(message)
            elif isinstance(command, AbortRequest):
                self._router.abort(command.sub_request_id)
            elif isinstance(command, FinishRequest):
                self._router.conclude(command.sub_request_id)
            elif isinstance(command, ReclassifyRequest):
                self._router.reclassify(command.sub_request_id, command.request_class)
            elif isinstance(command, UpdateRequest):
                self._router.feed(command.sub_request_id, command.update)
            else:
                self._router.expect(command)
                # A step's own objects go with it. Counted as growth, they would have each large step walk all requests.
                gc.set_threshold(_COLLECT_AFTER + _OBJECTS_PER_ROW * len(self._router))
                stages = self._router.stages
                ready = [
                    stages[hop.stage].prepared(hop.prepare) for hop in command.stage_requests if hop.prepare is not None
                ]
                if all(result is not None for result in ready):
                    self._router.begin(command.sub_request_id, ready)
                else:
                    self._preparers.submit(self._prepare, command)
            self._report()
            self._changed.notify()

    def run(self) -> None:
        while True:
            with self._lock:
                index, step = self._next_step()
                stage, began = self._router.stages[index], time.monotonic()
            with self.device:
                self._stepping = index, time.monotonic()
                stage.run_step(step)
                self._stepping = None
            with self._lock:
                stage.finish_step(step)
                self._report((index, time.monotonic() - began))
            del step  # An idle worker keeps nothing of its last requests.

    def relay(self, woken: threading.Event) -> None:
        """Pass on the output of stages that work elsewhere, without waiting for a step of another stage to end."""
        while woken.wait():
            woken.clear()
            with self._lock:
                self._report()
                self._changed.notify()

    def watch(self, stall_timeouts_s: Mapping[int, float], edge_timeout_s: float) -> None:
        """Hold every wait to its deadline. Where this thread is stuck too, the engine misses its pulse."""
        process, carried, idle_pulses = psutil.Process(), 0, 0
        while True:
            time.sleep(PULSE_S)
            with self._lock:
                idle_pulses = 0 if len(self._router) or carried != self._router.carried else idle_pulses + 1
                carried = self._router.carried
                self._check_stalls(stall_timeouts_s)
                self._router.check_edges(edge_timeout_s)
                self._report()
                self._send(Heartbeat(process.memory_info().rss))
                self._changed.notify()
            if idle_pulses * PULSE_S == IDLE_S:
                return_free_memory()

    def give_up(self, cause: str) -> None:
        """It never returns. A step that ended would let the next request in, before the engine has ended the worker."""
        with self._lock:
            self._send(WorkerFailed(cause))
        threading.Event().wait()

    def _check_stalls(self, timeouts_s: Mapping[int, float]) -> None:
        now, step = time.monotonic(), self._stepping
        late = {leg: stage for leg, (stage, since) in self._preparing.items() if now - since > timeouts_s[stage]}
        for leg, stage in late.items():
            self._router.fail(leg, stage, EngineError(f"it was not ready for the request in {timeouts_s[stage]:g} s"))
        if len(late) == _PREPARERS:  # None is left for other requests.
            stuck = max(late.values())
        elif step and now - step[1] > timeouts_s[step[0]]:
            stuck = step[0]
        else:
            return
        self._send(WorkerFailed(f"stage {stuck} made no progress for {timeouts_s[stuck]:g} s"))

    def _next_step(self) -> tuple[int, object]:
        stages = self._router.stages
        while True:
            # Finding the priorities takes a pass over all requests, and a lone stage has nobody to give way to.
            for index in self._router.by_urgency() if len(stages) > 1 else stages:
                if (step := stages[index].start_step()) is not None:
                    self._report()
                    return index, step
            # Taking an update can finish a request without a step, and so give the next stage work.
            carried = self._router.carried
            self._report()
            if self._router.carried == carried:
                self._changed.wait()

    def _prepare(self, start: AddRequest) -> None:
        ready = []
        for hop in start.stage_requests:
            try:
                if hop.prepare is not None:
                    with self._lock:
                        self._preparing[start.sub_request_id] = hop.stage, time.monotonic()
                    ready.append(self._router.stages[hop.stage].prepare(hop.prepare))
            except Exception as error:
                with self._lock:
                    self._router.fail(start.sub_request_id, hop.stage, error)
        with self._lock:
            del self._preparing[start.sub_request_id]
            self._router.begin(start.sub_request_id, ready)
            self._report()
            self._changed.notify()
        return_free_memory()

    def _report(self, step: tuple[int, float] | None = None) -> None:
        try:
            report = self._router.collect(step)
        except EngineError as error:
            self._send(WorkerFailed(str(error)))
            return
        # A block that was taken for a step is told with that step: a message of its own would wake the front end.
        state = report.requests, [(load.running, load.waiting) for load in report.loads.values()]
        if report.outputs or report.ended or report.transfers or step or state != self._reported:
            self._reported = state
            self._send(report)
