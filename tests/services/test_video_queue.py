"""The video queue, on a fake diffusion service. tests/server/diffusion has the same cases with real servers."""

import asyncio
import errno
from contextlib import AsyncExitStack, aclosing
from types import SimpleNamespace

import pytest
import torch

from omnirt.config.schema import Limits
from omnirt.engine.observability.metrics import Metrics
from omnirt.errors import InvalidRequestError, OverloadedError, UnavailableError
from omnirt.media.fetch import UrlPolicy
from omnirt.protocol.diffusion import Attachment, DiffusionParams, OutputSpec
from omnirt.protocol.outputs import Frames, Progress
from omnirt.services.videos import runner
from omnirt.services.videos.service import VideoService
from omnirt.services.videos.store import JobStore
from tests.support.storage import failing_open, no_descriptors

FRAME = Frames(torch.zeros(1, 32, 32, 3, dtype=torch.uint8))


class FakeDiffusion:
    medium, slots, checkpoint, steps, refusal = "video", 2, "checkpoint", 3, None

    def __init__(self):
        self.up, self.generating, self.kept_to_the_end = asyncio.Event(), {}, []
        self.up.set()
        self.started = []

    async def wait_for_worker(self):
        return self.up is not None and await self.up.wait()

    def check_medium(self, medium):
        assert medium == self.medium

    def seed(self, requested):
        return requested

    async def validate(self, medium, params):
        if self.refusal:
            raise self.refusal
        return SimpleNamespace(output_spec=OutputSpec(32, 32, steps=self.steps, frames=2, fps=24), params=params)

    async def generate(self, validated, seed, already_admitted):
        self.generating[seed] = events = asyncio.Queue()
        self.started.append(seed)
        assert validated.params.attachments[0].path.read_bytes() == b"content"
        try:
            while event := await events.get():
                if isinstance(event, Exception):
                    raise event
                yield event
        finally:
            await asyncio.sleep(0.02)  # as a decoder that takes a while to end
            path = validated.params.attachments[0].path
            self.kept_to_the_end.append(path.exists() or not path.parent.exists())
            del self.generating[seed]

    async def send(self, seed, *events):
        await until(lambda: seed in self.generating)
        for event in events:
            self.generating[seed].put_nowait(event)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


@pytest.fixture
def diffusion():
    return FakeDiffusion()


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
    monkeypatch.setattr(runner, "_BACKOFF_S", (0.01, 0.01))
    monkeypatch.setattr("omnirt.services.videos.service._RESUME_INTERVAL_S", 0.02)


def serving(diffusion, folder, **limits):
    limits = Limits(max_queued_videos=4, **limits)
    engine = SimpleNamespace(info=SimpleNamespace(name="model"), limits=limits, metrics=Metrics("m"))
    return aclosing(VideoService(diffusion, engine, UrlPolicy(), folder))


@pytest.fixture
def store(tmp_path):
    """As another server sees it."""
    return JobStore(tmp_path, Limits())


@pytest.fixture
async def videos(diffusion, tmp_path, request):
    async with serving(diffusion, tmp_path, **getattr(request, "param", {})) as videos:
        yield videos
    assert all(diffusion.kept_to_the_end)


async def submit(videos, seed):
    async with videos.reserve() as reservation:
        path = await reservation.new_reference("file", b"content")
        job = await videos.submit(reservation, DiffusionParams("a", attachments=[Attachment(path, "file")]), seed)
    assert not path.exists()
    return SimpleNamespace(id=job.id, path=videos._store.reference_path(job.id, 0))


async def lose_worker(diffusion, *seeds):
    await until(lambda: set(seeds) == set(diffusion.generating))
    lost = [diffusion.generating[seed] for seed in seeds]
    for events in lost:
        events.put_nowait(UnavailableError("the worker was killed"))
    await until(lambda: not any(events in lost for events in diffusion.generating.values()))


def states(store):
    return [job.error.code if job.error else job.status for job in store.listing()]


async def test_slots_are_filled_in_order_and_a_full_queue_refuses(videos, diffusion, store):
    jobs = [await submit(videos, seed) for seed in range(4)]
    with pytest.raises(OverloadedError, match="limit of 4 videos"):
        await submit(videos, 4)
    await until(lambda: set(diffusion.generating) == {0, 1})
    assert states(store) == ["in_progress", "in_progress", "queued", "queued"]
    await videos.delete(jobs[1].id)
    assert [job.path.exists() for job in jobs] == [True, False, True, True]
    await until(lambda: set(diffusion.generating) == {0, 2})
    await submit(videos, 4)


async def test_progress_counts_steps_then_frames_and_is_100_only_at_the_end(videos, diffusion, store):
    job = await submit(videos, 0)
    for event, percent in [(Progress(1, 3), 25), (Progress(3, 3), 75), (FRAME, 87), (FRAME, 99), (None, 100)]:
        await diffusion.send(0, event)
        await until(lambda: store.find(job.id).progress == percent)  # noqa: B023
    await videos.drain()
    assert states(store) == ["completed"] and not job.path.exists()


async def test_video_that_ends_early_is_not_completed(videos, diffusion, store):
    job = await submit(videos, 0)
    await diffusion.send(0, FRAME, None)
    await videos.drain()
    assert "1 frames instead of 2" in store.find(job.id).error.message and not store.video_path(job.id).exists()


async def test_jobs_that_lose_their_worker_run_again_before_those_that_waited(videos, diffusion, store):
    for seed in range(3):
        await submit(videos, seed)
    await until(lambda: len(diffusion.generating) == 2)
    diffusion.up.clear()
    await lose_worker(diffusion, 0, 1)
    await until(lambda: states(store) == ["queued"] * 3)
    diffusion.up.set()
    for seed in range(3):
        await diffusion.send(seed, FRAME, FRAME, None)
    await videos.drain()
    assert states(store) == ["completed"] * 3 and [job.attempts for job in store.listing()] == [2, 2, 1]
    assert sorted(diffusion.started[2:4]) == [0, 1]


async def test_job_that_kills_every_worker_fails_and_takes_no_other_with_it(videos, diffusion, store):
    poison, _ = [await submit(videos, seed) for seed in range(2)]
    await lose_worker(diffusion, 0, 1)
    await lose_worker(diffusion, 0, 1)
    await lose_worker(diffusion, 0)
    await diffusion.send(1, FRAME, FRAME, None)
    await videos.drain()
    assert states(store) == ["engine_error", "completed"] and not poison.path.exists()
    assert "was killed (the job was started 3 times)" in store.find(poison.id).error.message


async def test_server_whose_worker_stays_down_leaves_its_jobs_to_another(videos, diffusion, store, tmp_path):
    diffusion.up = None
    videos.start_background_tasks()
    job = await submit(videos, 0)
    async with serving(other := FakeDiffusion(), tmp_path) as second:
        second.start_background_tasks()
        await other.send(0, FRAME, FRAME, None)
        await second.drain()
    assert (states(store), store.find(job.id).attempts, diffusion.started) == (["completed"], 1, [])


async def test_job_that_another_server_deletes_stops_at_its_next_step(videos, diffusion, store):
    job = await submit(videos, 0)
    await diffusion.send(0)
    store.delete(job.id)
    await diffusion.send(0, Progress(1, 3))
    await videos.drain()
    assert not job.path.exists() and store.file_store.names() in ([], [".lock"])


async def test_shutdowns_cost_no_attempt_and_the_next_server_keeps_the_order(videos, diffusion, store, tmp_path):
    jobs = [await submit(videos, seed) for seed in range(3)]
    await diffusion.send(0, FRAME)
    await videos.aclose()
    for last in [False] * 4 + [True]:
        assert [(job.status, job.progress, job.attempts) for job in store.listing()] == [("queued", 0, 0)] * 3
        assert not store.video_path(jobs[0].id).exists()
        diffusion.slots, diffusion.started = 1, []
        async with serving(diffusion, tmp_path) as again:
            again.start_background_tasks()
            if last:
                await submit(again, 3)
                with pytest.raises(OverloadedError):
                    await submit(again, 4)
                for seed in range(4):
                    await diffusion.send(seed, FRAME, FRAME, None)
                await again.drain()
            else:
                await diffusion.send(0, Progress(1, 3))
    assert diffusion.started == [0, 1, 2, 3] and states(store) == ["completed"] * 4


async def test_worker_that_is_stopped_along_with_its_server_costs_no_attempt(videos, diffusion, store):
    job = await submit(videos, 0)
    draining = asyncio.create_task(videos.drain())
    await lose_worker(diffusion, 0)
    await draining
    assert (states(store), store.find(job.id).attempts) == (["queued"], 0)


@pytest.mark.parametrize(
    "difference", [{"checkpoint": "another"}, {"steps": 4}, {"refusal": InvalidRequestError("it is not loaded")}]
)
async def test_server_that_cannot_make_the_same_video_leaves_the_job(videos, diffusion, store, tmp_path, difference):
    job = await submit(videos, 0)
    await videos.aclose()
    vars(other := FakeDiffusion()).update(difference)
    async with serving(other, tmp_path) as second:
        second.start_background_tasks()
        await second._wait_for_first_resume()
        await second._sweep()
        await second.drain()
    assert (states(store), store.find(job.id).attempts, other.started) == (["queued"], 0, []) and job.path.exists()


async def test_job_whose_reference_has_changed_fails_as_damaged(videos, diffusion, store, tmp_path):
    job = await submit(videos, 0)
    await videos.aclose()
    job.path.write_bytes(b"CONTENT")
    async with serving(diffusion, tmp_path) as second:
        second.start_background_tasks()
        await until(lambda: states(store) == ["damaged"])
    assert "reference-0 does not match its checksum" in store.find(job.id).error.message


async def test_lack_of_descriptors_at_any_point_fails_no_job(videos, diffusion, store, caplog):
    for seed in range(3):
        await submit(videos, seed)
    await diffusion.send(0)
    await diffusion.send(1, *[FRAME] * 2)
    await until(lambda: list(store.listing())[1].progress == 25)
    with no_descriptors():
        await diffusion.send(0, FRAME, FRAME, None)
        await diffusion.send(1, None)
        await until(lambda: caplog.text.count("Too many open files") >= 2)
    for seed in range(3):
        await diffusion.send(seed, FRAME, FRAME, None)
    await videos.drain()
    assert [(job.status, job.attempts) for job in store.listing()] == [("completed", 1)] * 3


async def test_finished_video_is_kept_until_its_record_can_be_written(videos, diffusion, store, caplog):
    await submit(videos, 0)
    await diffusion.send(0)
    with failing_open("job.part", errno.EACCES):
        await diffusion.send(0, FRAME, FRAME, None)
        await until(lambda: "Permission denied" in caplog.text)
    await videos.drain()
    assert (states(store), diffusion.started) == (["completed"], [0])


async def test_job_whose_files_cannot_be_read_waits_and_holds_up_no_other(videos, diffusion, store):
    diffusion.up.clear()
    first, *_ = [await submit(videos, seed) for seed in range(3)]
    with failing_open(str(first.path), errno.EIO):
        diffusion.up.set()
        await until(lambda: set(diffusion.generating) == {1, 2})
    for seed in (1, 2, 0):
        await diffusion.send(seed, FRAME, FRAME, None)
    await videos.drain()
    assert states(store) == ["completed"] * 3


async def test_io_error_in_every_run_ends_the_job_at_last(videos, diffusion, store):
    job = await submit(videos, 0)
    for run in range(11):
        await until(lambda: len(diffusion.started) > run)  # noqa: B023
        await diffusion.send(0, OSError(errno.EIO, "Input/output error"))
    await videos.drain()
    assert states(store) == ["storage_error"] and "Input/output error" in store.find(job.id).error.message


async def test_uploads_hold_no_place_and_a_full_queue_refuses_them_early_and_at_their_end(videos):
    async with AsyncExitStack() as uploads:
        stalled = [await uploads.enter_async_context(videos.reserve()) for _ in range(10)]
        for seed in range(4):
            await submit(videos, seed)
        with pytest.raises(OverloadedError, match="limit of 4 videos"):
            await uploads.enter_async_context(videos.reserve())
        with pytest.raises(OverloadedError, match="limit of 4 videos"):
            await videos.submit(stalled[0], DiffusionParams("a"), 4)


@pytest.mark.parametrize("videos", [{"max_queued_reference_bytes": 10}], indirect=True)
async def test_references_of_a_stored_job_count_until_it_ends(videos):
    job = await submit(videos, 0)
    with pytest.raises(OverloadedError, match="7 of the 10 bytes"):
        await submit(videos, 1)
    await videos.delete(job.id)
    await submit(videos, 1)


@pytest.mark.parametrize("videos", [{"max_stored_video_bytes": 100}], indirect=True)
async def test_job_waits_while_results_fill_their_share(videos, diffusion, store, caplog):
    jobs = [await submit(videos, seed) for seed in range(3)]
    await diffusion.send(1)
    await diffusion.send(0, FRAME, FRAME, None)
    await until(lambda: "max_stored_video_bytes is 100" in caplog.text)
    assert states(store) == ["completed", "in_progress", "queued"]
    await videos.delete(jobs[0].id)
    await diffusion.send(2, FRAME, FRAME, None)
    await until(lambda: states(store) == ["in_progress", "completed"])


@pytest.mark.parametrize("videos", [{"stored_video_ttl_s": 0.01}], indirect=True)
async def test_expired_job_leaves_the_disk_unasked(videos, diffusion, store):
    videos.start_background_tasks()
    job = await submit(videos, 0)
    await diffusion.send(0, FRAME, FRAME, None)
    await until(lambda: not store.video_path(job.id).parent.exists())


async def test_job_whose_sender_leaves_while_it_is_stored_is_deleted(videos, store, monkeypatch):
    def create_and_leave(*arguments):
        create(*arguments)
        loop.call_soon_threadsafe(sending.cancel)

    create, loop = videos._store.create, asyncio.get_running_loop()
    monkeypatch.setattr(videos._store, "create", create_and_leave)
    sending = asyncio.create_task(submit(videos, 1))
    await asyncio.wait([sending])
    assert sending.cancelled() and list(store.listing()) == [] and not videos._jobs
