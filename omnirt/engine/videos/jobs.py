"""Videos in the order of their requests: as jobs that are kept on disk, or for a caller who waits."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cached_property, partial
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from omnirt.config.schema import Limits
from omnirt.engine.metrics import Metrics
from omnirt.engine.painting import Easel
from omnirt.engine.results import Video
from omnirt.engine.shelf import default_data_dir
from omnirt.engine.trace import cause_of
from omnirt.engine.videos.filming import film
from omnirt.engine.videos.place import Place, temporary_files
from omnirt.engine.videos.store import VERSION, Failure, Job, JobStore, new_id
from omnirt.errors import EngineError, InvalidRequestError, StorageError
from omnirt.media.fetch import UrlPolicy
from omnirt.models.diffusion.base import Brief, Commission
from omnirt.unbroken import in_thread, unbroken

logger = logging.getLogger(__name__)

_SWEEP_S = 60.0
_SHUT_DOWN = Failure("interrupted", "the server was shut down before this job had ended; send it again")


class _DeletedError(Exception):
    """Its folder has gone from under a job."""


class Videos:
    def __init__(
        self,
        easel: Easel,
        worker_up: Callable[[], Awaitable[bool]],
        name: str,
        limits: Limits,
        policy: UrlPolicy,
        data_dir: Path | None,
        metrics: Metrics,
    ) -> None:
        """`worker_up` waits, for a bounded time, while the easel's worker restarts."""
        self._easel, self._worker_up, self._name, self._metrics = easel, worker_up, name, metrics
        self._limits, self._policy, self._data_dir = limits, policy, data_dir
        self._places: set[Place] = set()
        self._slots = asyncio.Semaphore(easel.slots)  # It serves its waiters in order.
        self._submitting = asyncio.Lock()
        self._jobs: dict[str, asyncio.Task[None]] = {}
        self._sweeper: asyncio.Task[None] | None = None

    def start_sweeping(self) -> None:
        if self._easel.medium == "video":
            self._sweeper = asyncio.create_task(self._sweep())

    async def idle(self) -> None:
        if self._jobs:
            logger.info("Waiting for video jobs (%d)", len(self._jobs))
            await asyncio.wait(self._jobs.values())

    async def aclose(self) -> None:
        """Jobs that have not ended fail."""
        await _cancel(*self._jobs.values(), self._sweeper)

    def place(self) -> Place:
        self._easel.check_medium("video")
        return Place(self._places, self._limits, self._policy)

    async def make(self, place: Place, brief: Brief, seed: int | None) -> Video:
        """Nothing of it is kept."""
        commission, seed = await self._easel.commission("video", brief), self._easel.seed(seed)
        outline, path = commission.outline, place.new_path()
        async with self._turn():
            await film(self._easel.paint(commission, seed, admitted=True), outline, path, temporary_files)
        return Video(await in_thread(path.read_bytes), outline.width, outline.height, outline.frames, outline.fps, seed)

    async def submit(self, place: Place, brief: Brief, seed: int | None) -> Job:
        """The job stays in `place` until it has ended. Once this returns, its record outlasts a power cut."""

        async def begin() -> Job:
            async with self._submitting, AsyncExitStack() as held:
                job = Job(VERSION, new_id(), int(time.time()), self._name, brief.prompt, self._easel.seed(seed), *made)
                await held.enter_async_context(place)
                await asyncio.to_thread(self._store.create, job)
                self._jobs[job.id] = task = asyncio.create_task(self._run(job, commission, held.pop_all()))
                task.add_done_callback(lambda _: self._jobs.pop(job.id))
                return job

        commission = await self._easel.commission("video", brief)
        outline = commission.outline
        asked_s = brief.seconds if brief.num_frames is None else None  # OpenAI's clients expect theirs back.
        seconds = f"{asked_s or round(outline.frames / outline.fps, 3):g}"
        made = f"{outline.width}x{outline.height}", seconds, outline.frames, float(outline.fps), outline.steps
        return await unbroken(begin())

    async def find(self, id: str) -> Job:
        if job := await asyncio.to_thread(self._store.find, id):
            return job
        raise no_such_video(id)

    async def listing(self, after: str | None, newest_first: bool, most: int) -> list[Job]:
        return await asyncio.to_thread(list, islice(self._store.listing(after, newest_first), most))

    async def content(self, id: str) -> Path:
        job = await self.find(id)
        if job.error:
            raise InvalidRequestError(f"the job failed: {job.error.message}", code="video_failed")
        if job.status != "completed":
            raise InvalidRequestError(f"the job is {job.status}; wait until it is completed", code="video_not_ready")
        return self._store.video(id)

    async def delete(self, id: str) -> None:
        async def remove() -> None:
            if not await asyncio.to_thread(self._store.delete, id):
                raise no_such_video(id)
            await _cancel(self._jobs.get(id))

        await unbroken(remove())

    @cached_property
    def _store(self) -> JobStore:
        self._easel.check_medium("video")
        return JobStore(self._data_dir or default_data_dir(), self._limits)

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as held:
            with self._metrics.videos_waiting.track_inprogress():
                await held.enter_async_context(self._slots)
                await self._worker_up()  # If it is not back in time, painting says why.
            with self._metrics.videos_running.track_inprogress():
                yield

    async def _run(self, job: Job, commission: Commission, place: AsyncExitStack) -> None:
        async def report(progress: int) -> None:
            nonlocal job
            job = replace(job, status="in_progress", progress=progress)
            try:
                if not await in_thread(store.update, job):
                    raise _DeletedError
            except StorageError:
                if not progress:  # Later, an hour's work is not given up: there may be room again by its end.
                    raise

        store, outcome = self._store, "deleted"
        async with AsyncExitStack() as turn:  # The next job begins only once this one's record says that it has ended.
            try:
                async with place:
                    await turn.enter_async_context(self._turn())
                    await report(0)
                    await in_thread(store.check_room)
                    events = self._easel.paint(commission, job.seed, admitted=True)
                    writing = partial(store.shelf.failing, "written")
                    await film(events, commission.outline, store.video(job.id), writing, report)
                if not await in_thread(store.complete, job):
                    raise _DeletedError
                outcome = "completed"
            except (Exception, asyncio.CancelledError) as error:
                if await in_thread(store.fail, job, failure := _failure(error)):
                    outcome = "failed"
                    logger.warning("The job %s failed: %r", job.id, failure.message)
            finally:
                self._metrics.video_job(outcome)

    async def _sweep(self) -> None:
        told = None
        while True:
            try:
                await in_thread(lambda: self._store.sweep())
                told = None
            except Exception as error:
                if cause_of(error) != told:
                    logger.warning("Old video jobs are not being removed: %s", told := cause_of(error))
            await asyncio.sleep(min(_SWEEP_S, max(1, self._limits.stored_video_ttl_s)))


def no_such_video(id: str) -> InvalidRequestError:
    return InvalidRequestError(f"there is no video {id[:64]!r}; it may have expired", "video_id", "not_found")


def _failure(error: BaseException) -> Failure:
    if isinstance(error, InvalidRequestError):
        return Failure(error.code, cause_of(error))
    if isinstance(error, EngineError):
        return Failure("storage_error" if isinstance(error, StorageError) else "engine_error", cause_of(error))
    if isinstance(error, asyncio.CancelledError | _DeletedError):  # A deleted job has no record to say this in.
        return _SHUT_DOWN
    logger.error("a video job failed", exc_info=error)
    return Failure("internal_error", "an internal error; see the server's log")


async def _cancel(*tasks: asyncio.Task[None] | None) -> None:
    if running := [task for task in tasks if task and task.cancel()]:
        await asyncio.wait(running)
