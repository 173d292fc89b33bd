"""Keeps a worker running: starts it, hands each request its outputs, and replaces the worker if it dies."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from omnirt.engine.process import WorkerProcess
from omnirt.errors import EngineError, UnavailableError
from omnirt.runtime.messages import StageOutput, Update
from omnirt.worker.protocol import Abort, Broken, Feed, Launch, Loaded, LoadFailed, Notice, Report

logger = logging.getLogger(__name__)

Mailbox = asyncio.Queue[tuple[int, StageOutput] | EngineError]

_FIRST_RETRY_S, _LAST_RETRY_S = 0.5, 30.0


class Supervisor:
    def __init__(
        self,
        launch: Launch,
        environment: Mapping[str, str],
        init_timeout_s: float,
        on_loaded: Callable[[Loaded], None],
        on_report: Callable[[Report], None],
    ) -> None:
        self.problem: str | None = "the worker has not started"
        self._launch = launch
        self._environment = environment
        self._init_timeout_s = init_timeout_s
        self._on_loaded = on_loaded
        self._on_report = on_report
        self._mailboxes: dict[str, Mailbox] = {}
        self._worker: WorkerProcess | None = None
        self._watcher: asyncio.Task[None] | None = None

    @property
    def pid(self) -> int | None:
        return self._worker.pid if self._worker else None

    async def start(self) -> None:
        await self._spawn()
        self._watcher = asyncio.create_task(self._watch())

    async def aclose(self) -> None:
        if self._watcher is not None:
            self._watcher.cancel()
            await asyncio.wait([self._watcher])
        await self._discard("the engine is closed")

    @contextmanager
    def request(self, request_id: str, encoded_start: bytes) -> Iterator[Mailbox]:
        """Start a request. However the block is left, nothing of the request stays in the worker."""
        worker = self._worker
        if self.problem or worker is None:
            raise UnavailableError(self.problem)
        mailbox = self._mailboxes[request_id] = Mailbox()
        worker.send(encoded_start)
        try:
            yield mailbox
        finally:
            if self._mailboxes.pop(request_id, None) is not None:
                worker.command(Abort(request_id))

    def feed(self, request_id: str, update: Update) -> None:
        """More input for an open request. If its worker has gone, its mailbox says so."""
        if self._worker is not None and request_id in self._mailboxes:
            self._worker.command(Feed(request_id, update))

    async def _spawn(self) -> None:
        loaded = asyncio.get_running_loop().create_future()

        def receive(notice: Notice) -> None:
            if isinstance(notice, Report):
                self._on_report(notice)
                for stage, output in notice.outputs:
                    if (mailbox := self._mailboxes.get(output.request_id)) is not None:
                        mailbox.put_nowait((stage, output))
            elif isinstance(notice, Broken):
                worker.stop(notice.message)
            elif isinstance(notice, LoadFailed):
                loaded.set_result(f"loading failed: {notice.message}")
            elif isinstance(notice, Loaded):
                self._on_loaded(notice)
            else:
                loaded.set_result(None)

        worker = self._worker = WorkerProcess(self._environment, receive)
        worker.command(self._launch)
        exited = asyncio.create_task(worker.exited())
        problem: str | None = "start-up was interrupted"
        try:
            await asyncio.wait([loaded, exited], timeout=self._init_timeout_s, return_when=asyncio.FIRST_COMPLETED)
            if exited.done():
                problem = f"the worker {exited.result()} while loading"
            elif loaded.done():
                problem = loaded.result()
            else:
                problem = f"loading took longer than {self._init_timeout_s:g} s; raise --init-timeout"
        finally:
            exited.cancel()
            if problem:
                await self._discard(problem)
        if problem:
            raise EngineError(problem)
        self.problem = None

    async def _watch(self) -> None:
        while self._worker is not None:
            problem = f"the worker {await self._worker.exited()} and is being restarted"
            logger.error(problem)
            await self._discard(problem)
            delay = _FIRST_RETRY_S
            while self.problem:
                await asyncio.sleep(delay)
                delay = min(2 * delay, _LAST_RETRY_S)
                try:
                    await self._spawn()
                except (EngineError, OSError) as error:
                    logger.error("%s; trying again in %g s", error, delay)

    async def _discard(self, problem: str) -> None:
        self.problem = problem
        worker, self._worker = self._worker, None
        while self._mailboxes:
            self._mailboxes.popitem()[1].put_nowait(UnavailableError(problem))
        self._on_report(Report([], 0, []))
        if worker is not None:
            await worker.aclose()
