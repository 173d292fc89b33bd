"""Runs videos in their turn, and takes a stored job through lost workers and I/O errors to its end."""

import asyncio
import errno
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from omnirt.engine.observability.metrics import Metrics
from omnirt.engine.observability.trace import describe_error
from omnirt.errors import EngineError, InvalidRequestError, StorageError, UnavailableError
from omnirt.pipelines.diffusion import ValidatedRequest
from omnirt.services.diffusion import DiffusionService
from omnirt.services.storage import EXHAUSTED, NO_SPACE, DamagedError, errno_of, io_errors
from omnirt.services.videos.encode import encode_video
from omnirt.services.videos.record import MAX_ATTEMPTS, Failure, Job
from omnirt.services.videos.request import load_request
from omnirt.services.videos.reservation import JobReservation
from omnirt.services.videos.slots import SlotQueue
from omnirt.services.videos.store import JobStore
from omnirt.shielding import run_shielded, to_thread_shielded

logger = logging.getLogger(__name__)

_PAUSE_S = (0.5, 10.0)  # the shortest and the longest, after an I/O error
_MAX_IO_RERUNS = 10
_EXPIRY_LAG_S = 120.0  # by which time the results that expired have left the disk


class _DeletedError(Exception):
    """Its folder has gone from under a job."""


class _ReleasedError(Exception):
    """This server cannot run the job now. Another may."""


@dataclass
class JobRun:
    """A job that this server owns."""

    job: Job
    store: JobStore
    place: JobReservation
    resumed: bool  # Another server accepted it.
    begun: bool = False  # An attempt is under way, and is counted in `job.attempts`.
    outcome: str | None = None
    io_reruns: int = 0
    io_errors_since: float | None = None

    def end_attempt(self, counts: bool) -> None:
        self.job = replace(self.job, attempts=self.job.attempts - (self.begun and not counts))
        self.begun = False


class VideoRunner:
    def __init__(self, diffusion: DiffusionService, worker_up: Callable[[], Awaitable[bool]], metrics: Metrics) -> None:
        self.queue = SlotQueue(diffusion.slots)
        self.declined: set[str] = set()  # resumed jobs that this server's flags or limits do not allow
        self.draining = False
        self._diffusion, self._worker_up, self._metrics = diffusion, worker_up, metrics
        self._pause: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def turn(self, id: str, alone: bool = False) -> AsyncIterator[None]:
        """Use it inside `queue.queued`, and while the video is counted as waiting."""
        async with self.queue.running(id, alone):
            await self._worker_up()  # If it is not back in time, the caller finds out.
            self._metrics.videos_waiting.dec()
            try:
                with self._metrics.videos_running.track_inprogress():
                    yield
            finally:
                self._metrics.videos_waiting.inc()

    async def run(self, run: JobRun) -> None:
        """A cancel leaves the job to the next server, and costs it no attempt."""
        try:
            with self._metrics.videos_waiting.track_inprogress():
                while not run.outcome:
                    with self.queue.queued(run.job.id):
                        await asyncio.sleep(0)  # Jobs that come back together are all queued before one starts.
                        while not run.outcome and await self._try(run):
                            pass
                    if not run.outcome:  # Out of the queue, so that one unreadable folder holds up no other video.
                        await self._wait_for_disk(run)
        except _ReleasedError as error:
            logger.warning("The job %s is left to another server, or for later: %s", run.job.id, error)
        finally:
            run.end_attempt(counts=False)
            await run_shielded(self._leave(run))

    async def _leave(self, run: JobRun) -> None:
        if not await asyncio.to_thread(run.store.release, run.job):
            run.outcome = "deleted"
        if run.outcome:
            self._metrics.record_video_job(run.outcome)

    async def _try(self, run: JobRun) -> bool:
        """False if it must leave the queue for a while. The next video begins once this one's record is written."""
        # The last attempt has the worker to itself, so that a job which kills it takes no other down for good.
        async with self.turn(run.job.id, alone=run.job.attempts >= MAX_ATTEMPTS - 1):
            try:
                with io_errors("the video cannot be made"):
                    await self._attempt(run)
            except _ReleasedError:
                raise
            except _DeletedError:
                run.outcome = "deleted"
            except Exception as error:
                return await self._recover(run, error)
        return True

    async def _attempt(self, run: JobRun) -> None:
        async def report(progress: int) -> None:
            run.job = replace(run.job, status="in_progress", progress=progress)
            try:
                if not await to_thread_shielded(store.update, run.job):
                    raise _DeletedError
            except StorageError:
                if not progress:  # Later, an hour's work is not given up: there may be room again by its end.
                    raise

        store = run.store
        run.place.hold()
        if not await to_thread_shielded(store.check_references, run.job):
            raise _DeletedError
        await to_thread_shielded(store.check_room)
        commission = await self._commission(run)
        if not await self._worker_up():
            raise _ReleasedError("the worker is down")
        before, run.job, run.begun = run.job, replace(run.job, attempts=run.job.attempts + 1), True
        try:
            await report(0)
        except StorageError:
            run.job, run.begun = before, False
            raise
        run.io_errors_since = None
        events = self._diffusion.generate(commission, run.job.seed, admitted=True)
        await encode_video(
            events,
            commission.output_spec,
            store.video(run.job.id),
            partial(store.file_store.failing, "written"),
            report,
        )
        run.place.leave()  # Whoever sees that it has ended finds its place free.
        await self._complete(run)

    async def _commission(self, run: JobRun) -> ValidatedRequest:
        job, brief = run.job, load_request(run.job, run.store.reference)
        try:
            commission = await self._diffusion.validate("video", brief)
            output_spec = commission.output_spec
            made = f"{output_spec.width}x{output_spec.height}", output_spec.frames, output_spec.fps, output_spec.steps
            if made != (job.size, job.num_frames, job.fps, job.num_inference_steps):
                raise InvalidRequestError("this server would give the video another size, length or number of steps")
        except InvalidRequestError as error:
            if not run.resumed:
                raise
            self.declined.add(job.id)
            raise _ReleasedError(describe_error(error)) from None
        return commission

    async def _complete(self, run: JobRun) -> None:
        async def complete() -> None:
            run.outcome = "completed" if await asyncio.to_thread(run.store.complete, run.job) else "deleted"

        while not run.outcome:
            try:
                await run_shielded(complete())
            except StorageError as error:
                # After a failed write, a second fsync may succeed though the bytes never reached the disk.
                if errno_of(error) in NO_SPACE | {errno.EIO} or not _note_io_error(run, error):
                    raise
                await self._wait_for_disk(run)

    async def _recover(self, run: JobRun, error: Exception) -> bool:
        io = isinstance(error, StorageError) or (isinstance(error, EngineError) and errno_of(error) is not None)
        again = False
        if io:
            run.io_reruns += run.begun
            run.end_attempt(counts=errno_of(error) in NO_SPACE)  # A video that does not fit may never fit.
            again = _note_io_error(run, error) and run.io_reruns <= _MAX_IO_RERUNS
        elif isinstance(error, UnavailableError):
            if self.draining:  # A service manager signals the worker along with the server.
                raise _ReleasedError(describe_error(error))
            run.end_attempt(counts=True)
            logger.warning("The job %s lost attempt %d of %d: %s", run.job.id, run.job.attempts, MAX_ATTEMPTS, error)
            again = True
        if again and run.job.attempts < MAX_ATTEMPTS:
            if not await to_thread_shielded(run.store.requeue, run.job):
                run.outcome = "deleted"
            elif io and errno_of(error) in EXHAUSTED:  # No other video could run either, so it keeps its turn.
                await self._wait_for_disk(run)
                return True
            return not io
        await run_shielded(_fail(run, _failure(error, io, run.job.attempts)))
        return True

    async def _wait_for_disk(self, run: JobRun) -> None:
        """All jobs wait for the same moment, so that they come back in their order."""
        if self._pause is None or self._pause.done():
            lasted_s = time.monotonic() - (run.io_errors_since or 0.0)
            self._pause = asyncio.create_task(asyncio.sleep(min(max(_PAUSE_S[0], lasted_s / 4), _PAUSE_S[1])))
        await asyncio.shield(self._pause)


def _note_io_error(run: JobRun, error: Exception) -> bool:
    """False once they have lasted so long that even the results which filled the disk have expired."""
    assert run.job.request is not None
    if run.io_errors_since is None:
        run.io_errors_since = time.monotonic()
        logger.warning("The job %s waits: %s", run.job.id, describe_error(error))
    return time.monotonic() - run.io_errors_since <= run.job.request.ttl_s + _EXPIRY_LAG_S


async def _fail(run: JobRun, failure: Failure) -> None:
    run.place.leave()
    run.outcome = "failed" if await asyncio.to_thread(run.store.fail, run.job, failure) else "deleted"
    if run.outcome == "failed":
        logger.warning("The job %s failed: %r", run.job.id, failure.message)


def _failure(error: Exception, io: bool, attempts: int) -> Failure:
    if isinstance(error, InvalidRequestError):
        return (
            Failure("damaged", error.cause)
            if isinstance(error, DamagedError)
            else Failure(error.code, describe_error(error))
        )
    if isinstance(error, EngineError):
        tried = f" (the job was begun {attempts} times)" if attempts > 1 else ""
        return Failure("storage_error" if io else "engine_error", describe_error(error) + tried)
    logger.error("a video job failed", exc_info=error)
    return Failure("internal_error", "an internal error; see the server's log")
