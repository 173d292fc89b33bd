"""Generates videos in request order: as stored jobs, or directly for a caller that waits."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

from omnirt.engine.engine import Engine
from omnirt.engine.observability.trace import describe_error
from omnirt.engine.outputs import Video
from omnirt.errors import InvalidRequestError, OmnirtError
from omnirt.media.fetch import UrlPolicy
from omnirt.protocol.diffusion import DiffusionParams
from omnirt.services.diffusion import DiffusionService
from omnirt.services.storage import default_data_dir, io_errors
from omnirt.services.videos.job import VERSION, VideoJob, new_id, store_request
from omnirt.services.videos.queue import JobReservation, temp_file_errors
from omnirt.services.videos.runner import JobRun, VideoRunner, encode_video
from omnirt.services.videos.store import JobStore
from omnirt.shielding import run_shielded, to_thread_shielded

logger = logging.getLogger(__name__)

_SWEEP_INTERVAL_S = 60.0
_RESUME_INTERVAL_S = 2.0
_MAX_VERIFIERS = 2  # threads that may compute checksums for downloads; the others stay free for the rest of the server
_UNREADABLE = "the request's references cannot be read"


class VideoService:
    def __init__(self, diffusion: DiffusionService, engine: Engine, policy: UrlPolicy, data_dir: Path | None) -> None:
        self._diffusion, self._name, self._metrics = diffusion, engine.info.name, engine.metrics
        self._limits, self._policy, self._data_dir = engine.limits, policy, data_dir
        self._reservations: set[JobReservation] = set()
        self._runner = VideoRunner(diffusion, engine.metrics)
        self._submit_lock = asyncio.Lock()
        self._verifiers = asyncio.Semaphore(_MAX_VERIFIERS)
        self._jobs: dict[str, asyncio.Task[None]] = {}
        self._background: list[asyncio.Task[None]] = []
        self._first_resume: asyncio.Task[None] | None = None

    def start_background_tasks(self) -> None:
        """Start the background tasks that resume orphaned jobs and remove expired ones."""
        if self._diffusion.medium == "video":
            sweep_s = min(_SWEEP_INTERVAL_S, max(1, self._limits.stored_video_ttl_s / 2))
            self._first_resume = asyncio.create_task(self._resume_first())
            resuming = self._repeat(self._resume, _RESUME_INTERVAL_S, "Unfinished video jobs are not being resumed")
            sweeping = self._repeat(self._sweep, sweep_s, "Old video jobs are not being removed")
            self._background = [self._first_resume, asyncio.create_task(resuming), asyncio.create_task(sweeping)]

    async def drain(self) -> None:
        """Stop resuming jobs, and wait for this server's own to end."""
        self._runner.draining = True
        if self._jobs:
            logger.info("Waiting for video jobs (%d)", len(self._jobs))
            await asyncio.wait(self._jobs.values())

    async def aclose(self) -> None:
        """Jobs that have not ended stay on disk, for the next server."""
        self._runner.draining = True
        await _cancel(*self._background)
        if self._jobs:
            logger.info("Leaving video jobs (%d) for the next server", len(self._jobs))
        await _cancel(*self._jobs.values())

    def reserve(self) -> JobReservation:
        self._diffusion.check_medium("video")
        return JobReservation(self._reservations, self._limits, self._policy)

    async def generate(self, reservation: JobReservation, params: DiffusionParams, seed: int | None) -> Video:
        """Generate a video without storing it."""
        reservation.enqueue()
        with io_errors(_UNREADABLE):
            request = await self._diffusion.validate("video", params)
        seed = self._diffusion.seed(seed)
        output_spec, path, id = request.output_spec, reservation.new_path(), new_id()
        await self._wait_for_first_resume()
        with self._metrics.videos_waiting.track_inprogress(), self._runner.queue.queued(id):
            async with self._runner.slot(id):
                with io_errors("the video cannot be generated"):
                    events = self._diffusion.generate(request, seed, already_admitted=True)
                    await encode_video(events, output_spec, path, temp_file_errors)
                    mp4 = await to_thread_shielded(path.read_bytes)
        return Video(mp4, output_spec.width, output_spec.height, output_spec.frames, output_spec.fps, seed)

    async def submit(self, reservation: JobReservation, params: DiffusionParams, seed: int | None) -> VideoJob:
        """Store a job durably and queue it. The job takes over the reservation's place and its references."""

        async def create() -> VideoJob:
            async with self._submit_lock:
                job = VideoJob(
                    version=VERSION,
                    id=new_id(),
                    created_at=int(time.time()),
                    model=self._name,
                    prompt=params.prompt,
                    seed=self._diffusion.seed(seed),
                    size=f"{output_spec.width}x{output_spec.height}",
                    seconds=f"{requested_s or round(output_spec.frames / output_spec.fps, 3):g}",
                    num_frames=output_spec.frames,
                    fps=float(output_spec.fps),
                    num_inference_steps=output_spec.steps,
                    request=request,
                )
                await asyncio.to_thread(self._store.create, job, [each.path for each in params.attachments])
                reservation.release()
                self._start(job, resumed=False)
                return job

        reservation.enqueue()
        with io_errors(_UNREADABLE):
            output_spec = (await self._diffusion.validate("video", params)).output_spec
            request = await to_thread_shielded(
                store_request, params, self._diffusion.checkpoint, self._limits.stored_video_ttl_s
            )
        requested_s = params.seconds if params.num_frames is None else None  # OpenAI's clients expect it echoed.
        await self._wait_for_first_resume()
        creating = asyncio.create_task(create())
        try:
            return await run_shielded(creating)
        except asyncio.CancelledError:
            with suppress(OmnirtError):  # The client never gets the id, so it could not fetch or cancel the job.
                await self.delete(creating.result().id)
            raise

    async def find(self, id: str, reread: bool = False) -> VideoJob:
        if job := await asyncio.to_thread(self._store.find, id, reread):
            return job
        raise video_not_found_error(id)

    async def listing(self, after: str | None, newest_first: bool, limit: int) -> list[VideoJob]:
        return await asyncio.to_thread(list, islice(self._store.listing(after, newest_first), limit))

    async def content(self, id: str) -> Path:
        """Verify a completed video's checksum, and return its path."""
        async with self._verifiers:
            job = await run_shielded(self.find(id, reread=True))
        if job.error:
            raise InvalidRequestError(f"the job failed: {job.error.message}", code="video_failed")
        if job.status != "completed":
            raise InvalidRequestError(f"the job is {job.status}; wait until it is completed", code="video_not_ready")
        return self._store.video_path(id)

    async def delete(self, id: str, keep_completed: bool = False) -> bool:
        """Delete a job, and stop it if it is running. Return False if `keep_completed` has spared it."""

        async def remove() -> bool:
            if keep_completed and (await self.find(id)).status == "completed":
                return False
            if not await asyncio.to_thread(self._store.delete, id):
                raise video_not_found_error(id)
            await _cancel(self._jobs.get(id))
            return True

        return await run_shielded(remove())

    @cached_property
    def _store(self) -> JobStore:
        self._diffusion.check_medium("video")
        return JobStore(self._data_dir or default_data_dir(), self._limits)

    def _start(self, job: VideoJob, resumed: bool) -> None:
        def on_done(_: asyncio.Task[None]) -> None:
            reservation.release()
            del self._jobs[job.id]

        assert job.request is not None
        reservation = JobReservation(self._reservations, self._limits, self._policy, job.request.reference_bytes)
        reservation.force_enqueue()
        self._jobs[job.id] = asyncio.create_task(self._runner.run(JobRun(job, self._store, reservation, resumed)))
        self._jobs[job.id].add_done_callback(on_done)

    def _can_run(self, job: VideoJob) -> bool:
        same_model = job.request is not None and job.request.checkpoint == self._diffusion.checkpoint
        return same_model and job.id not in self._runner.declined

    async def _resume(self) -> None:
        async def claim() -> None:
            running = set(self._jobs)  # It may still hold a job that has just been released.
            jobs = await asyncio.to_thread(self._store.claim, lambda job: job.id not in running and self._can_run(job))
            if jobs:
                logger.info("Resuming video jobs (%d)", len(jobs))
            for job in jobs:
                self._start(job, resumed=True)

        if await self._diffusion.wait_for_worker() and not self._runner.draining:
            await run_shielded(claim())

    async def _resume_first(self) -> None:
        with suppress(OmnirtError):  # The periodic task logs it.
            await self._resume()

    async def _wait_for_first_resume(self) -> None:
        """Wait until the jobs that were on disk at startup are queued, so that they go before any new one."""
        if self._first_resume:
            await asyncio.wait([self._first_resume])

    async def _sweep(self) -> None:
        await to_thread_shielded(self._store.sweep, self._can_run)

    async def _repeat(self, action: Callable[[], Awaitable[None]], every_s: float, problem: str) -> None:
        """Run `action` periodically. An error that repeats is logged once."""
        last_error = None
        await self._wait_for_first_resume()
        while True:
            try:
                await action()
                last_error = None
            except Exception as error:
                if describe_error(error) != last_error:
                    last_error = describe_error(error)
                    logger.warning("%s: %s", problem, last_error)
            await asyncio.sleep(every_s)


def video_not_found_error(id: str) -> InvalidRequestError:
    return InvalidRequestError(f"there is no video {id[:64]!r}; it may have expired", "video_id", "not_found")


async def _cancel(*tasks: asyncio.Task[None] | None) -> None:
    if running := [task for task in tasks if task and task.cancel()]:
        await asyncio.wait(running)
