"""Keeps one worker running: starts it, notices when it is gone or stuck, and replaces it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from msgspec import structs

from omnirt.engine.workers.client import WorkerClient
from omnirt.engine.workers.executor import Executor
from omnirt.engine.workers.process import ProcessSpec
from omnirt.errors import EngineError
from omnirt.protocol.worker import PULSE_S, Host, WorkerEvent, WorkerFailed, WorkerReady
from omnirt.scratch import Scratch

logger = logging.getLogger(__name__)

_FIRST_RETRY_S, _LAST_RETRY_S = 0.5, 30.0
_STEADY_S = 30.0  # A worker that has served this long starts its back-off afresh.
_TICK_S = 0.25
_CUT = "lost its connection"
_EXIT_S = 0.75  # how long after that its exit, which is the better explanation, is waited for


@dataclass(frozen=True, slots=True)
class WorkerSpec:
    index: int  # among the executor's workers
    title: str  # its stages, for messages
    jobs: Sequence[ProcessSpec]
    init_timeout_s: float


class Supervisor:
    def __init__(
        self,
        executor: Executor,
        assignment: WorkerSpec,
        hear: Callable[[int, WorkerEvent], None],
        changed: Callable[["Supervisor"], None],
    ) -> None:
        """`hear` gets each notice with the index of its process. `changed` is called when `problem` has."""
        self.problem: str | None = "the worker has not started"
        self.clients: list[WorkerClient] = []
        self.restarts = 0
        self.back_by = 0.0  # when a worker that is down should serve again, by how long it last took to load
        self._executor, self._assignment = executor, assignment
        self._hear, self._changed = hear, changed
        self._load_s = self._ready_at = self._began = 0.0
        self._broken: str | None = None
        self._delay = _FIRST_RETRY_S
        self._keeper: asyncio.Task[None] | None = None
        self._started = asyncio.Event()

    async def start(self) -> None:
        self._keeper = asyncio.create_task(self._keep())
        self._keeper.add_done_callback(lambda _: self._started.set())
        await self._started.wait()
        if self._keeper.done():
            self._keeper.result()

    async def aclose(self) -> None:
        self._note("the engine is closed", float("inf"))
        if self._keeper is not None:
            self._keeper.cancel()
            await asyncio.wait([self._keeper])

    async def _keep(self) -> None:
        while True:
            try:
                await self._run_once()
            except Exception as error:
                if not self._started.is_set():
                    raise
                self._lost(f"could not be started ({error})")
            await asyncio.sleep(self._delay)
            self._delay = min(2 * self._delay, _LAST_RETRY_S)
            self.restarts += 1

    async def _run_once(self) -> None:
        self._began, self._broken = time.monotonic(), None
        async with contextlib.AsyncExitStack() as stack:
            host = Host(ip=self._executor.ip, folder=str(stack.enter_context(Scratch())))
            self.clients, jobs = [], []
            for process, job in enumerate(self._assignment.jobs):
                self.clients.append(
                    WorkerClient(host, f"notices-{process}", job.launch.secret, partial(self._notice, process))
                )
                stack.callback(self.clients[-1].close)
                jobs.append(replace(job, launch=structs.replace(job.launch, notices=self.clients[-1].endpoint)))
            running = asyncio.create_task(self._executor.run(self._assignment.index, jobs))
            stack.push_async_callback(_cancel, running)
            while not (cause := running.result() if running.done() else self._trouble()):
                await asyncio.wait([running], timeout=_TICK_S)
            if cause == _CUT and (await asyncio.wait([running], timeout=_EXIT_S))[0]:
                cause = running.result()
            for line in self.clients:
                line.close()
            self._lost(cause)

    def _trouble(self) -> str | None:
        """Asked at each tick. Silence is counted in ticks, so that a pause of this process is not held against it."""
        timeout_s = self._assignment.init_timeout_s
        if self._broken:
            return f"failed to load: {self._broken}" if self.problem else f"stopped ({self._broken})"
        if any(line.cut for line in self.clients):
            return _CUT
        if self.problem:
            late = time.monotonic() - self._began > timeout_s
            return f"took longer than {timeout_s:g} s to load; raise --init-timeout" if late else None
        for line, job in zip(self.clients, self._assignment.jobs, strict=True):
            line.silent_ticks += 1
            limit_s = min(stage.stall_timeout_s for stage in job.launch.stages if job.launch.process in stage.processes)
            if line.silent_ticks * _TICK_S > limit_s + 2 * PULSE_S:
                return f"made no progress for {limit_s:g} s"
        return None

    def _notice(self, process: int, notice: WorkerEvent) -> None:
        if isinstance(notice, WorkerFailed):
            self._broken = self._broken or notice.message
        elif not isinstance(notice, WorkerReady):
            self._hear(process, notice)
        elif all(line.address for line in self.clients):
            if self._started.is_set():
                logger.info("%s: the worker is back", self._assignment.title)
            self._ready_at = time.monotonic()
            self._load_s = self._ready_at - self._began
            self._started.set()
            self._note(None, 0)

    def _lost(self, cause: str) -> None:
        if not self._started.is_set():
            raise EngineError(f"{self._assignment.title}: the worker {cause}")
        if not self.problem and time.monotonic() - self._ready_at > _STEADY_S:
            self._delay = _FIRST_RETRY_S
        logger.error("%s: the worker %s; restarting it in %g s", self._assignment.title, cause, self._delay)
        self._note(f"the worker {cause} and is being restarted", time.monotonic() + self._delay + self._load_s)

    def _note(self, problem: str | None, back_by: float) -> None:
        self.problem, self.back_by = problem, back_by
        self._changed(self)


async def _cancel(task: asyncio.Task[str]) -> None:
    task.cancel()
    await asyncio.wait([task])
