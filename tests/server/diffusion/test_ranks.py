"""`omnirt serve` with several ranks, each a process."""

import io
import os
import re
from contextlib import contextmanager
from unittest.mock import patch

import av
import numpy as np
import pytest

from omnirt.testing.emulation.registration import EMULATED_PLATFORMS, registered
from tests.support.diffusion.video_client import still_offered
from tests.support.diffusion.watched_platform import FOLDER
from tests.support.paths import ROOT
from tests.support.server import Server, gone, wait_until

pytestmark = still_offered
EIGHT = ("--usp", 8, "--text-encoder-tp-size", 8, "--vae-patch-parallel-size", 8)


@contextmanager
def watched(model, folder, *flags):
    with (
        patch.dict(os.environ, {FOLDER: str(folder), "PYTHONPATH": str(ROOT)}),
        registered("watched", "tests.support.diffusion.watched_platform:Watched"),
        Server(model, *flags, "--task-type", "fl2va", "--dtype", "float32", device="watched") as server,
    ):
        server.folder = folder
        yield server


@pytest.fixture(scope="module")
def pair(tiny_h3, tmp_path_factory):
    flags = ["--usp", 2, "--text-encoder-tp-size", 2, "--vae-patch-parallel-size", 2]
    with watched(tiny_h3, tmp_path_factory.mktemp("watched"), *flags) as server:
        yield server


def begin(server, steps, **more):
    fields = {"num_inference_steps": steps, "seed": 1, **more}
    return server.client.videos.create(prompt="a robot dancing", seconds="4", extra_body=fields).id


def ended(server, job):
    return server.client.videos.poll(job, poll_interval_ms=50)


def calls(server):
    files = [server.folder / f"calls-{server.worker(device).pid}" for device in (0, 1)]
    return np.array([file.stat().st_size if file.exists() else 0 for file in files])


def under_way(server):
    wait_until(lambda: server.http.get("/health").status_code == 200, "a healthy server")
    job = begin(server, 200)
    wait_until(lambda: server.client.videos.retrieve(job).progress > 1, "a few steps")
    return job


def test_cancel_stops_every_rank_at_the_next_step(pair):
    counts = []
    for steps in (1, 2):
        before = calls(pair)
        assert ended(pair, begin(pair, steps)).status == "completed"
        counts.append(calls(pair) - before)
    a_step, job = counts[1] - counts[0], under_way(pair)
    (pair.folder / "hold").touch()
    pair.client.videos.delete(job)
    wait_until(lambda: not pair.metric("num_requests_running"), "the worker to hear of it, in mid-step")
    before = calls(pair)
    (pair.folder / "hold").unlink()
    assert ended(pair, begin(pair, 1)).status == "completed"
    assert a_step.all() and (calls(pair) - before - counts[0] <= a_step).all()
    assert "Traceback" not in pair.log


@pytest.mark.parametrize(
    ("fault", "rank", "cause"),
    [
        ("raises", 1, "rank 1: OutOfMemoryError: no room"),
        ("dies", 1, "was killed"),
        pytest.param("raises", 0, "rank 0: OutOfMemoryError: no room", marks=pytest.mark.slow),
        pytest.param("dies", 0, "was killed", marks=pytest.mark.slow),
    ],
)
def test_rank_that_fails_costs_its_job_an_attempt_and_leaves_no_rank_waiting(pair, fault, rank, cause):
    job, processes = under_way(pair), [pair.worker(device) for device in (0, 1)]
    if fault == "dies":
        processes[rank].kill()
    else:
        (pair.folder / f"raise-{processes[rank].pid}").touch()
    wait_until(lambda: re.search(f"{job} lost attempt 1 .*{cause}", pair.log), "the job to lose its worker", 60)
    assert pair.client.videos.retrieve(job).error is None
    pair.client.videos.delete(job)
    wait_until(lambda: all(map(gone, processes)), "the ranks to end", 30)


@pytest.mark.slow
def test_raise_in_a_ring_spares_the_job_that_waits_and_the_chat_model_comes_back(tiny_h3, tiny_model, tmp_path):
    (tmp_path / "inattentive").touch()
    with watched(tiny_h3, tmp_path, "--ring", 2, "--llm", tiny_model) as server:
        for name in ("hold", *(f"raise-ring-{server.worker(device).pid}" for device in (0, 1))):
            (tmp_path / name).touch()
        first, second = begin(server, 1), begin(server, 1)
        (tmp_path / "hold").unlink()
        jobs = [ended(server, job) for job in (first, second)]
        assert [(job.status, job.attempts) for job in jobs] == [("completed", 2), ("completed", 1)]
        assert re.search(f"{first} lost attempt 1 .*OutOfMemoryError: no room", server.log)
        assert server.chat("Hello", max_tokens=2).usage.completion_tokens == 2


def decoded(server, **more):
    job = ended(server, begin(server, 3, **more))
    assert job.status == "completed", job.error
    content = server.client.videos.download_content(job.id).content
    with av.open(io.BytesIO(content)) as video, av.open(io.BytesIO(content)) as sound:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])
        return frames.astype(float), np.concatenate([frame.to_ndarray() for frame in sound.decode(audio=0)], 1)


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_eight_ranks_with_the_usual_flags_give_one_ranks_video(tiny_h3, device):
    with Server(tiny_h3, "--dtype", "float32") as server:
        expected, other = decoded(server), decoded(server, seed=2)
    with (
        registered("npu", EMULATED_PLATFORMS["npu"], num_devices=8),
        Server(tiny_h3, *EIGHT, "--dtype", "float32", device=device, ready_s=600) as server,
    ):
        assert "on device 0+1+2+3+4+5+6+7" in server.log
        for given, wanted, unlike in zip(decoded(server), expected, other, strict=True):
            assert np.abs(given - wanted).mean() < 0.2 * np.abs(unlike - wanted).mean()
        assert "Traceback" not in server.log
