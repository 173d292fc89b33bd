"""Videos in the order of their requests: as jobs that are kept on disk, or for a caller who waits."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from omnirt.config.schema import Limits
from omnirt.engine.observability.metrics import Metrics
from omnirt.engine.observability.trace import describe_error
from omnirt.engine.outputs import Video
from omnirt.errors import InvalidRequestError, OmnirtError
from omnirt.media.fetch import UrlPolicy
from omnirt.protocol.diffusion import DiffusionParams
from omnirt.services.diffusion import DiffusionService
from omnirt.services.storage import default_data_dir, io_errors
from omnirt.services.videos.encode import encode_video
from omnirt.services.videos.record import VERSION, Job, new_id
from omnirt.services.videos.request import store_request
from omnirt.services.videos.reservation import JobReservation, temporary_files
from omnirt.services.videos.runner import JobRun, VideoRunner
from omnirt.services.videos.store import JobStore
from omnirt.shielding import run_shielded, to_thread_shielded

logger = logging.getLogger(__name__)

_SWEEP_S = 60.0
_RESUME_S = 2.0
_VERIFIERS = 2  # threads that may compute checksums for downloads; the others stay free for the rest of the server
_UNREAD = "the request's references cannot be read"


class VideoService:
    def __init__(
        self,
        diffusion: DiffusionService,
        worker_up: Callable[[], Awaitable[bool]],
        name: str,
        limits: Limits,
        policy: UrlPolicy,
        data_dir: Path | None,
        metrics: Metrics,
    ) -> None:
        """`worker_up` waits, for a bounded time, while the easel's worker restarts."""
        self._diffusion, self._worker_up, self._name, self._metrics = diffusion, worker_up, name, metrics
        self._limits, self._policy, self._data_dir = limits, policy, data_dir
        self._places: set[JobReservation] = set()
        self._runner = VideoRunner(diffusion, worker_up, metrics)
        self._submitting = asyncio.Lock()
        self._verifiers = asyncio.Semaphore(_VERIFIERS)
        self._jobs: dict[str, asyncio.Task[None]] = {}
        self._chores: list[asyncio.Task[None]] = []
        self._first_resume: asyncio.Task[None] | None = None

    def start_sweeping(self) -> None:
        """From now on, resume the jobs that other servers leave, and remove those that expire."""
        if self._diffusion.medium == "video":
            sweep_s = min(_SWEEP_S, max(1, self._limits.stored_video_ttl_s / 2))
            self._first_resume = asyncio.create_task(self._resume_first())
            chores = (
                _repeat(self._resume, _RESUME_S, "Unfinished video jobs are not being resumed", self._first_resume),
                _repeat(self._sweep, sweep_s, "Old video jobs are not being removed", self._first_resume),
            )
            self._chores = [self._first_resume, *map(asyncio.create_task, chores)]

    async def idle(self) -> None:
        """Resume no more jobs, and wait for those that this server has."""
        self._runner.draining = True
        if self._jobs:
            logger.info("Waiting for video jobs (%d)", len(self._jobs))
            await asyncio.wait(self._jobs.values())

    async def aclose(self) -> None:
        """Jobs that have not ended stay on disk, for the next server."""
        self._runner.draining = True
        await _cancel(*self._chores)
        if self._jobs:
            logger.info("Leaving video jobs (%d) for the next server", len(self._jobs))
        await _cancel(*self._jobs.values())

    def reserve(self) -> JobReservation:
        self._diffusion.check_medium("video")
        return JobReservation(self._places, self._limits, self._policy)

    async def make(self, place: JobReservation, brief: DiffusionParams, seed: int | None) -> Video:
        """Nothing of it is kept."""
        place.take()
        with io_errors(_UNREAD):
            commission, seed = await self._diffusion.validate("video", brief), self._diffusion.seed(seed)
        output_spec, path, id = commission.output_spec, place.new_path(), new_id()
        await self._behind_resumed_jobs()
        with self._metrics.videos_waiting.track_inprogress(), self._runner.queue.queued(id):
            async with self._runner.turn(id):
                with io_errors("the video cannot be made"):
                    await encode_video(
                        self._diffusion.generate(commission, seed, admitted=True), output_spec, path, temporary_files
                    )
                    mp4 = await to_thread_shielded(path.read_bytes)
        return Video(mp4, output_spec.width, output_spec.height, output_spec.frames, output_spec.fps, seed)

    async def submit(self, place: JobReservation, brief: DiffusionParams, seed: int | None) -> Job:
        """The job takes over `place` and the references. Once this returns, the job outlasts a power cut."""

        async def begin() -> Job:
            async with self._submitting:
                head = VERSION, new_id(), int(time.time()), self._name, brief.prompt, self._diffusion.seed(seed)
                job = replace(Job(*head, *made), request=request)
                await asyncio.to_thread(self._store.create, job, [each.path for each in brief.attachments])
                place.leave()
                self._start(job, resumed=False)
                return job

        place.take()
        with io_errors(_UNREAD):
            output_spec = (await self._diffusion.validate("video", brief)).output_spec
            request = await to_thread_shielded(
                store_request, brief, self._diffusion.checkpoint, self._limits.stored_video_ttl_s
            )
        asked_s = brief.seconds if brief.num_frames is None else None  # OpenAI's clients expect theirs back.
        seconds = f"{asked_s or round(output_spec.frames / output_spec.fps, 3):g}"
        made = (
            f"{output_spec.width}x{output_spec.height}",
            seconds,
            output_spec.frames,
            float(output_spec.fps),
            output_spec.steps,
        )
        await self._behind_resumed_jobs()
        beginning = asyncio.create_task(begin())
        try:
            return await run_shielded(beginning)
        except asyncio.CancelledError:
            with suppress(OmnirtError):  # Its sender will never learn its id, so could neither fetch nor cancel it.
                await self.delete(beginning.result().id)
            raise

    async def find(self, id: str, reread: bool = False) -> Job:
        if job := await asyncio.to_thread(self._store.find, id, reread):
            return job
        raise no_such_video(id)

    async def listing(self, after: str | None, newest_first: bool, most: int) -> list[Job]:
        return await asyncio.to_thread(list, islice(self._store.listing(after, newest_first), most))

    async def content(self, id: str) -> Path:
        """Its checksum has just been verified."""
        async with self._verifiers:
            job = await run_shielded(self.find(id, reread=True))
        if job.error:
            raise InvalidRequestError(f"the job failed: {job.error.message}", code="video_failed")
        if job.status != "completed":
            raise InvalidRequestError(f"the job is {job.status}; wait until it is completed", code="video_not_ready")
        return self._store.video(id)

    async def delete(self, id: str, keep_completed: bool = False) -> bool:
        """False if it is kept."""

        async def remove() -> bool:
            if keep_completed and (await self.find(id)).status == "completed":
                return False
            if not await asyncio.to_thread(self._store.delete, id):
                raise no_such_video(id)
            await _cancel(self._jobs.get(id))
            return True

        return await run_shielded(remove())

    @cached_property
    def _store(self) -> JobStore:
        self._diffusion.check_medium("video")
        return JobStore(self._data_dir or default_data_dir(), self._limits)

    def _start(self, job: Job, resumed: bool) -> None:
        def ended(_: asyncio.Task[None]) -> None:
            place.leave()
            del self._jobs[job.id]

        assert job.request is not None
        place = JobReservation(self._places, self._limits, self._policy, job.request.reference_bytes)
        place.hold()
        self._jobs[job.id] = asyncio.create_task(self._runner.run(JobRun(job, self._store, place, resumed)))
        self._jobs[job.id].add_done_callback(ended)

    def _runs_here(self, job: Job) -> bool:
        same_model = job.request is not None and job.request.checkpoint == self._diffusion.checkpoint
        return same_model and job.id not in self._runner.declined

    async def _resume(self) -> None:
        async def claim() -> None:
            own = set(self._jobs)  # One that has just been released may still be in here.
            if jobs := await asyncio.to_thread(
                self._store.claim, lambda job: job.id not in own and self._runs_here(job)
            ):
                logger.info("Resuming video jobs (%d)", len(jobs))
            for job in jobs:
                self._start(job, resumed=True)

        if await self._worker_up() and not self._runner.draining:
            await run_shielded(claim())

    async def _resume_first(self) -> None:
        with suppress(OmnirtError):  # The next try reports it.
            await self._resume()

    async def _behind_resumed_jobs(self) -> None:
        if self._first_resume:
            await asyncio.wait([self._first_resume])

    async def _sweep(self) -> None:
        await to_thread_shielded(self._store.sweep, self._runs_here)


def no_such_video(id: str) -> InvalidRequestError:
    return InvalidRequestError(f"there is no video {id[:64]!r}; it may have expired", "video_id", "not_found")


async def _repeat(
    chore: Callable[[], Awaitable[None]], every_s: float, problem: str, after: asyncio.Task[None]
) -> None:
    told = None
    await asyncio.wait([after])
    while True:
        try:
            await chore()
            told = None
        except Exception as error:
            if describe_error(error) != told:
                logger.warning("%s: %s", problem, told := describe_error(error))
        await asyncio.sleep(every_s)


async def _cancel(*tasks: asyncio.Task[None] | None) -> None:
    if running := [task for task in tasks if task and task.cancel()]:
        await asyncio.wait(running)
