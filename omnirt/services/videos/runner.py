"""Runs video jobs in order, retries them after a lost worker or an I/O error, and encodes their results."""

import asyncio
import errno
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, aclosing, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from omnirt.engine.observability.metrics import Metrics
from omnirt.engine.observability.trace import describe_error
from omnirt.engine.outputs import Events
from omnirt.errors import EngineError, InvalidRequestError, StorageError, UnavailableError
from omnirt.media.mp4 import Mp4Writer
from omnirt.pipelines.diffusion import ValidatedRequest
from omnirt.protocol.diffusion import OutputSpec
from omnirt.protocol.outputs import Frames, Progress, Soundtrack
from omnirt.services.diffusion import DiffusionService
from omnirt.services.storage import EXHAUSTED, NO_SPACE, DamagedError, errno_of, io_errors
from omnirt.services.videos.job import MAX_ATTEMPTS, JobFailure, VideoJob, load_request
from omnirt.services.videos.queue import JobReservation, SlotQueue
from omnirt.services.videos.store import JobStore
from omnirt.shielding import run_shielded, to_thread_shielded

logger = logging.getLogger(__name__)

_FRAMES_PER_WRITE = 8  # A cancellation waits for the write in progress.
_BACKOFF_S = (0.5, 10.0)  # the shortest and the longest wait after an I/O error
_MAX_IO_RERUNS = 10
_EXPIRY_LAG_S = 120.0  # Expired results are removed from the disk within this time.


class _DeletedError(Exception):
    """The job was deleted while it ran."""


class _ReleasedError(Exception):
    """This server cannot run the job at present, and leaves it to any other."""


@dataclass
class JobRun:
    """The state of a job that this server owns."""

    job: VideoJob
    store: JobStore
    reservation: JobReservation
    resumed: bool  # Another server accepted it.
    in_attempt: bool = False  # An attempt is in progress, and is counted in `job.attempts`.
    outcome: str | None = None
    io_reruns: int = 0
    io_errors_since: float | None = None

    def end_attempt(self, counts: bool) -> None:
        if self.in_attempt and not counts:
            self.job = replace(self.job, attempts=self.job.attempts - 1)
        self.in_attempt = False


class VideoRunner:
    def __init__(self, diffusion: DiffusionService, metrics: Metrics) -> None:
        self.queue = SlotQueue(diffusion.slots)
        self.declined: set[str] = set()  # resumed jobs that this server's flags or limits do not allow
        self.draining = False
        self._diffusion, self._metrics = diffusion, metrics
        self._backoff: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def slot(self, id: str, exclusive: bool = False) -> AsyncIterator[None]:
        """Wait for a slot and for the worker. Call it inside `queue.queued`, while the video is counted as waiting."""
        async with self.queue.running(id, exclusive):
            await self._diffusion.wait_for_worker()  # If the worker is still down, the caller finds out.
            self._metrics.videos_waiting.dec()
            try:
                with self._metrics.videos_running.track_inprogress():
                    yield
            finally:
                self._metrics.videos_waiting.inc()

    async def run(self, run: JobRun) -> None:
        """Run a job to its end. Cancellation leaves the job to the next server, and costs it no attempt."""
        try:
            with self._metrics.videos_waiting.track_inprogress():
                while not run.outcome:
                    with self.queue.queued(run.job.id):
                        await asyncio.sleep(0)  # Let jobs that retry together all queue before one starts.
                        while not run.outcome and await self._attempt_in_slot(run):
                            pass
                    if not run.outcome:  # Wait outside the queue, so that an unreadable job blocks no other.
                        await self._back_off(run)
        except _ReleasedError as error:
            logger.warning("The job %s is left to another server, or for later: %s", run.job.id, error)
        finally:
            run.end_attempt(counts=False)
            await run_shielded(self._release(run))

    async def _release(self, run: JobRun) -> None:
        if not await asyncio.to_thread(run.store.release, run.job):
            run.outcome = "deleted"
        if run.outcome:
            self._metrics.record_video_job(run.outcome)

    async def _attempt_in_slot(self, run: JobRun) -> bool:
        """Run one attempt in a slot, held until its record is written. Return False to back off outside the queue."""
        # The last attempt runs alone, so that a job that kills the worker cannot use up another job's attempts.
        async with self.slot(run.job.id, exclusive=run.job.attempts >= MAX_ATTEMPTS - 1):
            try:
                with io_errors("the video cannot be generated"):
                    await self._attempt(run)
            except _ReleasedError:
                raise
            except _DeletedError:
                run.outcome = "deleted"
            except Exception as error:
                return await self._recover(run, error)
        return True

    async def _attempt(self, run: JobRun) -> None:
        async def save_progress(progress: int) -> None:
            run.job = replace(run.job, status="in_progress", progress=progress)
            try:
                if not await to_thread_shielded(store.update, run.job):
                    raise _DeletedError
            except StorageError:
                if not progress:  # Later on, keep working: the disk may have space again by the end.
                    raise

        store = run.store
        run.reservation.force_enqueue()
        if not await to_thread_shielded(store.check_references, run.job):
            raise _DeletedError
        await to_thread_shielded(store.check_capacity)
        request = await self._validate(run)
        if not await self._diffusion.wait_for_worker():
            raise _ReleasedError("the worker is down")
        before = run.job
        run.job, run.in_attempt = replace(before, attempts=before.attempts + 1), True
        try:
            await save_progress(0)
        except StorageError:
            run.job, run.in_attempt = before, False
            raise
        run.io_errors_since = None
        events = self._diffusion.generate(request, run.job.seed, already_admitted=True)
        path = store.video_path(run.job.id)
        await encode_video(events, request.output_spec, path, store.file_store.translate_errors, save_progress)
        run.reservation.release()  # A client that sees the job end must find its place in the queue free.
        await self._complete(run)

    async def _validate(self, run: JobRun) -> ValidatedRequest:
        """Validate the stored request again. A resumed job is released if this server's result would differ."""
        job, params = run.job, load_request(run.job, run.store.reference_path)
        try:
            request = await self._diffusion.validate("video", params)
            output_spec = request.output_spec
            shape = f"{output_spec.width}x{output_spec.height}", output_spec.frames, output_spec.fps, output_spec.steps
            if shape != (job.size, job.num_frames, job.fps, job.num_inference_steps):
                raise InvalidRequestError("this server would give the video another size, length or number of steps")
        except InvalidRequestError as error:
            if not run.resumed:
                raise
            self.declined.add(job.id)
            raise _ReleasedError(describe_error(error)) from None
        return request

    async def _complete(self, run: JobRun) -> None:
        async def complete() -> None:
            run.outcome = "completed" if await asyncio.to_thread(run.store.complete, run.job) else "deleted"

        while not run.outcome:
            try:
                await run_shielded(complete())
            except StorageError as error:
                # After a failed write, a second fsync may succeed though the bytes never reached the disk.
                if errno_of(error) in NO_SPACE | {errno.EIO} or not _may_retry_io(run, error):
                    raise
                await self._back_off(run)

    async def _recover(self, run: JobRun, error: Exception) -> bool:
        """Requeue or fail the job after a failed attempt. Return False to back off outside the queue."""
        is_io = isinstance(error, StorageError) or (isinstance(error, EngineError) and errno_of(error) is not None)
        retry = False
        if is_io:
            run.io_reruns += run.in_attempt
            run.end_attempt(counts=errno_of(error) in NO_SPACE)  # A video that does not fit may never fit.
            retry = _may_retry_io(run, error) and run.io_reruns <= _MAX_IO_RERUNS
        elif isinstance(error, UnavailableError):
            if self.draining:  # A service manager signals the worker along with the server.
                raise _ReleasedError(describe_error(error))
            run.end_attempt(counts=True)
            logger.warning("The job %s lost attempt %d of %d: %s", run.job.id, run.job.attempts, MAX_ATTEMPTS, error)
            retry = True
        if retry and run.job.attempts < MAX_ATTEMPTS:
            if not await to_thread_shielded(run.store.requeue, run.job):
                run.outcome = "deleted"
            elif is_io and errno_of(error) in EXHAUSTED:  # No other video could run either, so it keeps its slot.
                await self._back_off(run)
                return True
            return not is_io
        await run_shielded(_fail(run, _to_failure(error, is_io, run.job.attempts)))
        return True

    async def _back_off(self, run: JobRun) -> None:
        """All jobs wait on one timer, so that they return to the queue in their order."""
        if self._backoff is None or self._backoff.done():
            lasted_s = time.monotonic() - (run.io_errors_since or 0.0)
            self._backoff = asyncio.create_task(asyncio.sleep(min(max(_BACKOFF_S[0], lasted_s / 4), _BACKOFF_S[1])))
        await asyncio.shield(self._backoff)


def _may_retry_io(run: JobRun, error: Exception) -> bool:
    """Record an I/O error. Return False once errors have lasted so long that every stored result has expired."""
    assert run.job.request is not None
    if run.io_errors_since is None:
        run.io_errors_since = time.monotonic()
        logger.warning("The job %s waits to retry after an I/O error: %s", run.job.id, describe_error(error))
    return time.monotonic() - run.io_errors_since <= run.job.request.ttl_s + _EXPIRY_LAG_S


async def _fail(run: JobRun, failure: JobFailure) -> None:
    run.reservation.release()
    run.outcome = "failed" if await asyncio.to_thread(run.store.fail, run.job, failure) else "deleted"
    if run.outcome == "failed":
        logger.warning("The job %s failed: %r", run.job.id, failure.message)


def _to_failure(error: Exception, is_io: bool, attempts: int) -> JobFailure:
    if isinstance(error, DamagedError):
        return JobFailure("damaged", error.cause)
    if isinstance(error, InvalidRequestError):
        return JobFailure(error.code, describe_error(error))
    if isinstance(error, EngineError):
        attempts_note = f" (the job was started {attempts} times)" if attempts > 1 else ""
        return JobFailure("storage_error" if is_io else "engine_error", describe_error(error) + attempts_note)
    logger.error("a video job failed", exc_info=error)
    return JobFailure("internal_error", "an internal error; see the server's log")


async def encode_video(
    events: Events,
    output_spec: OutputSpec,
    path: Path,
    write_errors: Callable[[], AbstractContextManager[None]],
    on_progress: Callable[[int], Awaitable[None]] | None = None,
) -> None:
    """Encode a diffusion stage's outputs as an MP4.

    `write_errors` translates I/O errors. `on_progress` gets each new percentage; decoding counts as one step.
    """
    writer = Mp4Writer(path, output_spec.width, output_spec.height, output_spec.fps, output_spec.sample_rate)
    steps, percent = Progress(0, output_spec.steps), 0
    try:
        async with aclosing(events):
            async for item in events:
                if isinstance(item, Progress):
                    steps = item
                elif isinstance(item, Soundtrack):
                    await to_thread_shielded(writer.set_audio, item.samples.numpy())
                elif isinstance(item, Frames):
                    for frames in item.data.split(_FRAMES_PER_WRITE):
                        with write_errors():
                            await to_thread_shielded(writer.write, frames.numpy())
                current = min(99, int(100 * (steps.done + writer.frames / output_spec.frames) / (steps.total + 1)))
                if on_progress and current > percent:
                    percent = current
                    await on_progress(percent)
        if writer.frames != output_spec.frames:
            raise EngineError(f"the model generated {writer.frames} frames instead of {output_spec.frames}")
        with write_errors():
            await to_thread_shielded(writer.finish)
    finally:
        await to_thread_shielded(writer.close)
