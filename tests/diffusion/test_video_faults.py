"""Video jobs on a server that is full, loses its worker, drains or is killed, beside one that shares its data."""

import resource
import signal
import tempfile
from contextlib import contextmanager
from pathlib import Path

import openai
import pytest

from tests.diffusion.filming import QUICK, SLOW, content, create, ended, running, still_offered, tracks
from tests.footage import clip
from tests.serving import Server, wait_until

pytestmark = [still_offered, pytest.mark.slow]


@contextmanager
def second_server(tiny_h3, h3_data, *flags):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", folder)
        (config := Path(folder, "deploy.yaml")).write_text("limits: {max_queued_videos: 3}")
        with Server(tiny_h3, "--data-dir", h3_data, "--deploy-config", config, *flags) as server:
            server.temporary = Path(folder)
            yield server
            assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def server(tiny_h3, h3_data):
    """The last test kills it."""
    with second_server(tiny_h3, h3_data) as server:
        yield server


def test_full_queue_is_429_and_references_are_kept_only_until_their_job_ends(server, tmp_path):
    def copies():
        return sum(path.is_file() and path.read_bytes() == data for path in server.temporary.glob("*/*"))

    data = clip(tmp_path / "a.mp4").read_bytes()
    jobs = [create(server, SLOW), create(server, input_reference=data), create(server, input_reference=data)]
    with pytest.raises(openai.RateLimitError, match="limit of 3 videos"):
        create(server)
    assert server.http.post("/v1/videos/sync", json=QUICK).status_code == 429 and copies() == 2
    server.client.videos.delete(jobs[1].id)
    assert copies() == 1
    server.client.videos.delete(jobs[0].id)
    assert ended(server, jobs[2]).status == "completed" and copies() == 0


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
    assert [path.name for path in (h3_data / "videos" / failed.id).iterdir()] == ["job.json"]


def test_lost_worker_fails_its_job_and_the_others_wait_for_the_next(server):
    first, *waiting = running(server), create(server), create(server)
    server.worker().kill()
    error = ended(server, first).error
    assert error.code == "engine_error" and "the worker" in error.message
    assert [ended(server, job).status for job in waiting] == ["completed"] * 2


def test_after_a_kill_finished_jobs_are_whole_and_the_others_say_that_they_failed(server, h3):
    mp4 = content(server, done := ended(server, create(server)))
    unfinished = [running(server), create(server)]
    server.process.kill()
    server.process.wait()
    assert content(h3, done) == mp4
    assert [h3.client.videos.retrieve(job.id).error.code for job in unfinished] == ["interrupted"] * 2


def test_drain_lets_jobs_end_and_fails_what_is_left(tiny_h3, h3_data, h3):
    with second_server(tiny_h3, h3_data, "--drain-timeout", 200) as server:
        blocking, quick, endless = running(server), create(server), create(server, SLOW)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: "Waiting for video jobs (3)" in server.log, "the drain")
        assert server.http.post("/v1/videos", json=QUICK).status_code == 503
        server.client.videos.delete(blocking.id)
        assert "h264" in tracks(content(server, ended(server, quick)))
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0 and not list(server.temporary.glob("omnirt-run-*"))
    assert "was shut down" in h3.client.videos.retrieve(endless.id).error.message
