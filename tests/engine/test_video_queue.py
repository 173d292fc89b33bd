"""The queue of videos, on an easel whose events the test sends. tests/diffusion has the same with servers."""

import asyncio
from contextlib import aclosing
from types import SimpleNamespace

import pytest
import torch

from omnirt.config.schema import Limits
from omnirt.engine.metrics import Metrics
from omnirt.engine.videos.jobs import Videos
from omnirt.engine.videos.store import JobStore
from omnirt.errors import OverloadedError, UnavailableError
from omnirt.media.fetch import UrlPolicy
from omnirt.models.diffusion.base import Attachment, Brief, Outline
from omnirt.runtime.messages import Frames, Progress

FRAME = Frames(torch.zeros(1, 32, 32, 3, dtype=torch.uint8))


class Easel:
    medium, slots = "video", 2

    def __init__(self):
        self.up, self.painting, self.kept_to_the_end = asyncio.Event(), {}, []
        self.up.set()

    def check_medium(self, medium):
        assert medium == self.medium

    def seed(self, given):
        return given

    async def commission(self, medium, brief):
        return SimpleNamespace(outline=Outline(32, 32, steps=3, frames=2, fps=24), brief=brief)

    async def paint(self, commission, seed, admitted):
        self.painting[seed] = events = asyncio.Queue()
        try:
            while event := await events.get():
                if isinstance(event, Exception):
                    raise event
                yield event
        finally:
            await asyncio.sleep(0.02)  # as a decoder that takes a while to end
            self.kept_to_the_end.append(commission.brief.attachments[0].path.exists())
            del self.painting[seed]

    async def send(self, seed, *events):
        await until(lambda: seed in self.painting)
        for event in events:
            self.painting[seed].put_nowait(event)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


@pytest.fixture
def easel():
    return Easel()


@pytest.fixture
def store(tmp_path):
    """As another server sees it."""
    return JobStore(tmp_path, Limits())


@pytest.fixture
async def videos(easel, tmp_path, request):
    limits = Limits(max_queued_videos=4, **getattr(request, "param", {}))
    async with aclosing(Videos(easel, easel.up.wait, "model", limits, UrlPolicy(), tmp_path, Metrics("m"))) as videos:
        yield videos
    assert all(easel.kept_to_the_end)


async def submit(videos, seed):
    async with videos.place() as place:
        path = await place.new_reference("file", b"content")
        job = await videos.submit(place, Brief("a", attachments=[Attachment(path, "file")]), seed)
    return SimpleNamespace(id=job.id, path=path)


def states(store):
    return [job.error.code if job.error else job.status for job in store.listing()]


async def test_slots_are_filled_in_order_and_a_full_queue_refuses(videos, easel, store):
    jobs = [await submit(videos, seed) for seed in range(4)]
    with pytest.raises(OverloadedError, match="limit of 4 videos"):
        await submit(videos, 4)
    await until(lambda: set(easel.painting) == {0, 1})
    assert states(store) == ["in_progress", "in_progress", "queued", "queued"]
    await videos.delete(jobs[1].id)
    assert [job.path.exists() for job in jobs] == [True, False, True, True]
    await until(lambda: set(easel.painting) == {0, 2})
    await submit(videos, 4)


async def test_progress_counts_steps_then_frames_and_is_100_only_at_the_end(videos, easel, store):
    job = await submit(videos, 0)
    for event, percent in [(Progress(1, 3), 25), (Progress(3, 3), 75), (FRAME, 87), (FRAME, 99), (None, 100)]:
        await easel.send(0, event)
        await until(lambda: store.find(job.id).progress == percent)  # noqa: B023
    assert states(store) == ["completed"] and not job.path.exists()


async def test_video_that_ends_early_is_not_completed(videos, easel, store):
    job = await submit(videos, 0)
    await easel.send(0, FRAME, None)
    await videos.idle()
    assert "1 frames, and not 2" in store.find(job.id).error.message and not store.video(job.id).exists()


async def test_waiting_jobs_stay_queued_while_the_worker_restarts(videos, easel, store):
    for seed in range(3):
        await submit(videos, seed)
    await until(lambda: len(easel.painting) == 2)
    easel.up.clear()
    for seed in (0, 1):
        await easel.send(seed, UnavailableError("the worker was killed"))
    await until(lambda: states(store)[:2] == ["engine_error"] * 2)
    await asyncio.sleep(0.05)
    assert states(store)[2] == "queued"
    easel.up.set()
    await easel.send(2, FRAME, FRAME, None)
    await videos.idle()
    assert states(store)[2] == "completed"


async def test_job_that_another_server_deletes_stops_at_its_next_step(videos, easel, store):
    job = await submit(videos, 0)
    await easel.send(0)
    store.delete(job.id)
    await easel.send(0, Progress(1, 3))
    await videos.idle()
    assert not job.path.exists() and store.shelf.names() in ([], [".lock"])


async def test_closing_fails_running_and_waiting_jobs(videos, easel, store):
    jobs = [await submit(videos, seed) for seed in range(3)]
    await easel.send(0, FRAME)
    await videos.aclose()
    assert all("was shut down" in store.find(job.id).error.message and not job.path.exists() for job in jobs)


@pytest.mark.parametrize("videos", [{"max_stored_video_bytes": 1}], indirect=True)
async def test_job_is_not_begun_once_results_have_filled_their_share(videos, easel, store):
    for seed in range(3):
        await submit(videos, seed)
    await easel.send(1)
    await easel.send(0, FRAME, FRAME, None)
    await until(lambda: states(store) == ["completed", "in_progress", "storage_error"])


@pytest.mark.parametrize("videos", [{"stored_video_ttl_s": 0.01}], indirect=True)
async def test_expired_job_leaves_the_disk_unasked(videos, easel, store):
    videos.start_sweeping()
    job = await submit(videos, 0)
    await easel.send(0, FRAME, FRAME, None)
    await until(lambda: not store.video(job.id).parent.exists())
