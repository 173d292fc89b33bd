"""Keeps one worker running: starts it, detects that it has died or stalled, and restarts it with back-off."""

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
from omnirt.protocol.worker import HEARTBEAT_S, Host, WorkerEvent, WorkerFailed, WorkerReady
from omnirt.scratch import Scratch

logger = logging.getLogger(__name__)

_FIRST_RETRY_S, _MAX_RETRY_S = 0.5, 30.0
_STABLE_S = 30.0  # A worker that has served this long resets its back-off.
_TICK_S = 0.25
_DISCONNECTED = "lost its connection"
_EXIT_WAIT_S = 0.75  # After a lost connection, wait this long for an exit status, which explains more.


@dataclass(frozen=True, slots=True)
class WorkerSpec:
    """What a supervisor launches."""

    index: int  # among the executor's workers
    title: str  # its stages, for messages
    processes: Sequence[ProcessSpec]
    init_timeout_s: float


class Supervisor:
    """Runs one worker, and restarts it whenever it fails after its first successful start.

    `on_event` gets each event with the index of its process. `on_change` is called when `problem` changes.
    """

    def __init__(
        self,
        executor: Executor,
        spec: WorkerSpec,
        on_event: Callable[[int, WorkerEvent], None],
        on_change: Callable[["Supervisor"], None],
    ) -> None:
        self.problem: str | None = "the worker has not started"  # None while it is up
        self.clients: list[WorkerClient] = []
        self.restarts = 0
        self.expected_ready_at = 0.0  # when a worker that is down should be up again, judging by its last load time
        self._executor, self._spec = executor, spec
        self._on_event, self._on_change = on_event, on_change
        self._load_s = self._ready_at = self._started_at = 0.0
        self._failure: str | None = None
        self._retry_s = _FIRST_RETRY_S
        self._task: asyncio.Task[None] | None = None
        self._first_ready = asyncio.Event()

    async def start(self) -> None:
        """Return once the worker is ready, or raise if its first start fails."""
        self._task = asyncio.create_task(self._supervise())
        self._task.add_done_callback(lambda _: self._first_ready.set())
        await self._first_ready.wait()
        if self._task.done():
            self._task.result()

    async def aclose(self) -> None:
        self._set_state("the engine is closed", float("inf"))
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _supervise(self) -> None:
        while True:
            try:
                await self._run_once()
            except Exception as error:
                if not self._first_ready.is_set():
                    raise
                self._handle_loss(f"could not be started ({error})")
            await asyncio.sleep(self._retry_s)
            self._retry_s = min(2 * self._retry_s, _MAX_RETRY_S)
            self.restarts += 1

    async def _run_once(self) -> None:
        self._started_at, self._failure = time.monotonic(), None
        async with contextlib.AsyncExitStack() as stack:
            host = Host(ip=self._executor.ip, folder=str(stack.enter_context(Scratch())))
            self.clients, specs = [], []
            for index, spec in enumerate(self._spec.processes):
                client = WorkerClient(host, f"events-{index}", spec.config.secret, partial(self._handle_event, index))
                stack.callback(client.close)
                self.clients.append(client)
                specs.append(replace(spec, config=structs.replace(spec.config, events_endpoint=client.endpoint)))
            running = asyncio.create_task(self._executor.run(self._spec.index, specs))
            stack.push_async_callback(_cancel, running)
            while not (cause := running.result() if running.done() else self._check_health()):
                await asyncio.wait([running], timeout=_TICK_S)
            if cause == _DISCONNECTED:
                await asyncio.wait([running], timeout=_EXIT_WAIT_S)
                cause = running.result() if running.done() else cause
            for client in self.clients:
                client.close()
            self._handle_loss(cause)

    def _check_health(self) -> str | None:
        """Return what is wrong, if anything. Silence is counted in ticks, so a pause of the server is no stall."""
        timeout_s = self._spec.init_timeout_s
        if self._failure:
            return f"failed to load: {self._failure}" if self.problem else f"stopped ({self._failure})"
        if any(client.disconnected for client in self.clients):
            return _DISCONNECTED
        if self.problem:
            late = time.monotonic() - self._started_at > timeout_s
            return f"took longer than {timeout_s:g} s to load; raise --init-timeout" if late else None
        for client, spec in zip(self.clients, self._spec.processes, strict=True):
            client.silent_ticks += 1
            config = spec.config
            limit_s = min(stage.stall_timeout_s for stage in config.stages if config.process in stage.processes)
            if client.silent_ticks * _TICK_S > limit_s + 2 * HEARTBEAT_S:
                return f"made no progress for {limit_s:g} s"
        return None

    def _handle_event(self, process: int, event: WorkerEvent) -> None:
        if isinstance(event, WorkerFailed):
            self._failure = self._failure or event.message
        elif not isinstance(event, WorkerReady):
            self._on_event(process, event)
        elif all(client.address for client in self.clients):
            if self._first_ready.is_set():
                logger.info("%s: the worker is back", self._spec.title)
            self._ready_at = time.monotonic()
            self._load_s = self._ready_at - self._started_at
            self._first_ready.set()
            self._set_state(None, 0)

    def _handle_loss(self, cause: str) -> None:
        if not self._first_ready.is_set():
            raise EngineError(f"{self._spec.title}: the worker {cause}")
        if not self.problem and time.monotonic() - self._ready_at > _STABLE_S:
            self._retry_s = _FIRST_RETRY_S
        logger.error("%s: the worker %s; restarting it in %g s", self._spec.title, cause, self._retry_s)
        self._set_state(f"the worker {cause} and is being restarted", time.monotonic() + self._retry_s + self._load_s)

    def _set_state(self, problem: str | None, back_by: float) -> None:
        self.problem, self.expected_ready_at = problem, back_by
        self._on_change(self)


async def _cancel(task: asyncio.Task[str]) -> None:
    task.cancel()
    await asyncio.wait([task])
