"""Video jobs on a server that is full, loses its worker, drains or is killed, beside one that shares its data."""

import resource
import signal
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import openai
import psutil
import pytest

from tests.support.diffusion.video_client import QUICK, SLOW, content, create, ended, running, still_offered, tracks
from tests.support.media_files import clip
from tests.support.prompts import image
from tests.support.server import Server, wait_until

pytestmark = [still_offered, pytest.mark.slow]

MEDIUM = QUICK | {"num_inference_steps": 60}  # It lasts long enough to be stopped half-way.


@contextmanager
def own_server(tiny_h3, data_dir, *flags):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", folder)
        (config := Path(folder, "deploy.yaml")).write_text("limits: {max_queued_videos: 3}")
        with Server(tiny_h3, "--data-dir", data_dir, "--dtype", "float32", "--deploy-config", config, *flags) as server:
            server.temporary = Path(folder)
            yield server
            assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def server(tiny_h3, h3_data):
    """The last test that uses it kills it."""
    with own_server(tiny_h3, h3_data) as server:
        yield server


def test_full_queue_is_429_and_references_are_kept_only_until_their_job_ends(server, h3_data, tmp_path):
    def copies():
        assert not any(path.is_file() and path.read_bytes() == data for path in server.temporary.glob("*/*"))
        return len(list(h3_data.glob("videos/*/reference-*")))

    data = clip(tmp_path / "a.mp4").read_bytes()
    jobs = [create(server, SLOW), create(server, input_reference=data), create(server, input_reference=data)]
    with pytest.raises(openai.RateLimitError, match="limit of 3 videos"):
        create(server)
    assert server.http.post("/v1/videos/sync", json=QUICK).status_code == 429 and copies() == 2
    server.client.videos.delete(jobs[1].id)
    assert copies() == 1
    server.client.videos.delete(jobs[0].id)
    assert ended(server, jobs[2]).status == "completed"
    wait_until(lambda: not copies(), "its reference to go")


def test_job_can_be_watched_and_stopped_through_the_other_server(server, h3):
    job = running(server)
    assert h3.client.videos.retrieve(job.id).status == "in_progress"
    h3.client.videos.delete(job.id)
    server.wait_idle()
    assert not server.metric("videos_running") and server.http.get(f"/v1/videos/{job.id}").status_code == 404


def test_video_that_the_disk_does_not_take_fails_its_job_alone(server, h3_data):
    before, job = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE), ended(server, create(server))
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (job.file_size // 2, before[1]))
    try:
        failed = ended(server, create(server))
        assert (failed.status, failed.error.code) == ("failed", "storage_error")
        assert "File too large" in failed.error.message and "h264" in tracks(content(server, job))
        with pytest.raises(openai.InternalServerError, match=r"507.*TMPDIR"):
            create(server, input_reference=bytes(job.file_size))
    finally:
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, before)
    assert failed.attempts == 3 and [path.name for path in (h3_data / "videos" / failed.id).iterdir()] == ["job.json"]


@pytest.fixture(scope="module")
def expected(h3):
    return content(h3, ended(h3, create(h3, MEDIUM, input_reference=image("red"))))


@contextmanager
def half_way(server):
    """Gives a job with a reference, whose worker stands still until the block ends."""
    worker, job = server.worker(), running(server, MEDIUM, input_reference=image("red"))
    worker.suspend()
    try:
        assert server.client.videos.retrieve(job.id).status == "in_progress"
        yield job
    finally:
        with suppress(psutil.NoSuchProcess):
            worker.resume()


def test_lack_of_descriptors_is_503_and_fails_no_job(server, expected):
    done, limit = ended(server, create(server)), resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
    try:
        with half_way(server) as job:
            server.http.get("/health")  # Its connection stays open.
            resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (8, limit[1]))  # It has more open.
        answers = [server.http.get(f"/v1/videos{path}") for path in ("", f"/{done.id}", f"/{done.id}/content")]
        for answer in (*answers, server.http.post("/v1/videos", json=QUICK)):
            assert (answer.status_code, answer.json()["error"]["code"]) == (503, "storage_error")
            assert "Too many open files" in answer.text and answer.headers["retry-after"]
        wait_until(lambda: f"{job.id} waits" in server.log, "the job to meet the limit")
    finally:
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, limit)
    assert ended(server, job).attempts == 1 and content(server, job) == expected
    assert "damaged" not in server.log


def test_job_that_loses_its_worker_runs_again_and_gives_the_same_video(server, expected):
    with half_way(server) as first:
        second = create(server)
        server.worker().kill()
    second, first = ended(server, second), server.client.videos.retrieve(first.id)
    assert (first.status, first.attempts, second.status, second.attempts) == ("completed", 2, "completed", 1)
    assert content(server, first) == expected


def test_after_a_kill_the_other_server_runs_the_unfinished_jobs_in_order(server, h3, expected):
    mp4 = content(server, done := ended(server, create(server)))
    with half_way(server) as first:
        second = create(server)
        server.process.kill()
        server.process.wait()
    second, first = ended(h3, second), h3.client.videos.retrieve(first.id)
    assert (first.status, first.attempts, second.status, second.attempts) == ("completed", 2, "completed", 1)
    assert [content(h3, job) for job in (first, second, done)] == [expected, mp4, mp4]


def test_drain_lets_jobs_end_and_leaves_the_rest_to_the_next_server(tiny_h3, h3_data, h3):
    with own_server(tiny_h3, h3_data, "--drain-timeout", 200) as server:
        blocking, quick = running(server), create(server)
        endless = create(server, SLOW, input_reference=image("red"))
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: "Waiting for video jobs (3)" in server.log, "the drain")
        assert server.http.post("/v1/videos", json=QUICK).status_code == 503
        server.client.videos.delete(blocking.id)
        assert "h264" in tracks(content(server, ended(server, quick)))
        wait_until(lambda: server.client.videos.retrieve(endless.id).progress, "a first step")
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0 and not list(server.temporary.glob("omnirt-run-*"))
    try:
        wait_until(lambda: h3.client.videos.retrieve(endless.id).progress, "a first step on the other server")
        assert h3.client.videos.retrieve(endless.id).attempts == 1
    finally:
        h3.client.videos.delete(endless.id)
