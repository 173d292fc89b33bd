"""/v1/videos on the tiny MiniMax-H3, through the official client."""

import base64
import hashlib
import json
import socket
import subprocess
from contextlib import ExitStack
from urllib.parse import urlsplit

import openai
import pytest

from omnirt import InvalidRequestError, Omni
from omnirt.config.schema import Limits
from tests.support.diffusion.video_client import QUICK, SLOW, content, create, ended, running, still_offered, tracks
from tests.support.media_files import AudioTrack, clip, tones
from tests.support.prompts import image
from tests.support.server import Server, wait_until
from tests.support.storage import VIDEO, job_writer

pytestmark = still_offered


def data_url(data):
    return "data:;base64," + base64.b64encode(data).decode()


@pytest.fixture(autouse=True)
def no_job_left(h3):
    """One that a failed test leaves would hold up all the others."""
    yield
    for job in h3.client.videos.list():
        if not job.completed_at:
            h3.client.videos.delete(job.id)


@pytest.fixture(scope="module")
def done(h3):
    fields = {name: value for name, value in QUICK.items() if name != "seed"}
    return h3.client.videos.create_and_poll(prompt=fields.pop("prompt"), extra_body=fields, poll_interval_ms=50)


def test_job_gives_an_mp4_with_audio_and_the_seed_that_repeats_it(h3, done):
    assert (done.object, done.status, done.progress, done.error) == ("video", "completed", 100, None)
    assert (done.prompt, done.size, done.seconds, done.num_frames) == ("A fox", "64x32", "4", 107)
    assert done.created_at <= done.completed_at < done.expires_at
    assert tracks(mp4 := content(h3, done)) == {"h264": 4.46, "aac": 4.46} and len(mp4) == done.file_size
    again = h3.http.post("/v1/videos/sync", json=QUICK | {"seed": done.seed, "user": "me"})
    assert again.content == mp4 != h3.http.post("/v1/videos/sync", json=QUICK | {"seed": done.seed + 1}).content
    headers = [again.headers[name] for name in ("content-type", "x-omnirt-seed", "x-omnirt-ignored")]
    assert headers == ["video/mp4", str(done.seed), "user"]


def test_cancel_that_comes_too_late_keeps_the_video(h3, done):
    def cancel(job):
        deleted = h3.http.delete(f"/v1/videos/{job.id}?keep_completed=true").json()["deleted"]
        return deleted, h3.http.get(f"/v1/videos/{job.id}").status_code

    assert (cancel(done), cancel(create(h3, SLOW))) == ((False, 200), (True, 404))


def test_player_can_seek(h3, done):
    part = h3.http.get(path := f"/v1/videos/{done.id}/content", headers={"Range": "bytes=100-"})
    assert (part.status_code, part.content) == (206, content(h3, done)[100:])
    assert h3.http.get(path, headers={"Range": f"bytes={done.file_size}-"}).status_code == 416


def test_jobs_run_in_order_with_true_progress_and_a_delete_stops_one(h3):
    videos, deleted, succeeded = (
        h3.client.videos,
        h3.metric("video_jobs_total", outcome="deleted"),
        "requests_success_total",
    )
    before = h3.metric(succeeded)
    first = running(h3)
    dropped, *waiting = (create(h3) for _ in range(3))
    assert [videos.retrieve(job.id).status for job in (first, dropped)] == ["in_progress", "queued"]
    assert (h3.metric("videos_running"), h3.metric("videos_waiting")) == (1, 3)
    with pytest.raises(openai.NotFoundError, match="wait until it is completed"):
        content(h3, first)
    progress = videos.retrieve(first.id).progress
    assert wait_until(lambda: videos.retrieve(first.id).progress - progress, "more progress") > 0
    for job in (dropped, first):
        assert videos.delete(job.id).to_dict() == {"id": job.id, "object": "video.deleted", "deleted": True}
        with pytest.raises(openai.NotFoundError):
            videos.retrieve(job.id)
    assert ended(h3, waiting[1]).status == videos.retrieve(waiting[0].id).status == "completed"
    assert h3.metric("video_jobs_total", outcome="deleted") == deleted + 2 and h3.metric(succeeded) == before + 2

    listed = [job.id for job in videos.list(limit=1)]
    assert listed[:2] == [waiting[1].id, waiting[0].id] and first.id not in listed
    assert [job.id for job in videos.list(limit=2, order="asc")] == listed[::-1]


def test_disconnect_aborts_the_video_or_its_upload(h3):
    body, address = json.dumps(SLOW).encode(), urlsplit(h3.url)
    aborted = h3.metric("requests_failed_total", reason="aborted")
    head = f"POST /v1/videos/sync HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode()
    for sent in (body[:10], body):
        with socket.create_connection((address.hostname, address.port)) as connection:
            connection.sendall(head + sent)
            wait_until(lambda: h3.metric("stage_running_requests") or sent != body, "its first step")  # noqa: B023
    h3.wait_idle()
    assert h3.metric("requests_failed_total", reason="aborted") == aborted + 1 and not h3.metric("videos_running")


def test_first_frame_counts_the_same_as_an_upload_and_as_a_url(h3):
    upload, other = (content(h3, ended(h3, create(h3, input_reference=image(colour)))) for colour in ("red", "blue"))
    linked = content(h3, ended(h3, create(h3, QUICK | {"input_reference": {"image_url": data_url(image("red"))}})))
    assert upload == linked != other


def test_references_reach_the_model_in_order_and_a_video_from_its_start_time(h3, tmp_path):
    dance = clip(tmp_path / "a.mov", range(72), sound=AudioTrack(tones(3))).read_bytes()

    def post(*files, start=1):
        uploads = [("input_references", ("file", data)) for data in files]
        return h3.http.post("/v1/videos/sync", data=QUICK | {"start_time_seconds": start}, files=uploads)

    fields = {
        "image_reference": {"image_url": data_url(image("red"))},
        "video_reference": {"video_url": data_url(dance)},
    }
    linked = content(h3, ended(h3, create(h3, QUICK | fields | {"extra_params": {"start_time_seconds": [1]}})))
    assert linked == post(image("red"), dance).content != post(dance, image("red")).raise_for_status().content
    error = post(image("red"), dance, start=2).json()["error"]
    assert error["param"] == "input_references[1]" and "lasts 1 s from its start time of 2 s" in error["message"]


def test_what_fails_after_validation_is_a_failed_job_with_the_cause(h3, tmp_path):
    damaged = clip(tmp_path / "a.mp4", sound=AudioTrack(tones(2), codec="aac", damage=True))
    job = ended(h3, create(h3, input_reference=damaged))
    assert (job.status, job.error.code) == ("failed", "invalid_media") and job.expires_at
    assert job.error.message.startswith("input_reference: its soundtrack cannot be used")
    with pytest.raises(openai.UnprocessableEntityError, match="its soundtrack"):
        content(h3, job)


@pytest.mark.parametrize(
    ("fields", "param"),
    [({"seconds": "3"}, "seconds"), ({"prompt": "a" * 32_001}, "prompt"), ({"lora": {"path": "a"}}, "lora")],
)
def test_what_the_model_refuses_makes_no_job(h3, fields, param):
    before = h3.client.videos.list().data
    with pytest.raises(openai.BadRequestError) as refusal:
        create(h3, QUICK | fields)
    assert refusal.value.param == param and h3.client.videos.list().data == before


def test_upload_may_be_larger_than_other_bodies(h3):
    uploads = [("input_references", ("file", image("red") + bytes(2**23)))] * 9
    response = h3.http.post("/v1/videos", data=QUICK | {"task": "ref2va"}, files=uploads).raise_for_status()
    assert int(response.request.headers["content-length"]) > 2**26
    h3.client.videos.delete(response.json()["id"])
    with pytest.raises(openai.APIStatusError, match="input_reference: the file is larger") as refusal:
        create(h3, input_reference=bytes(2**26 + 2**23))
    assert refusal.value.status_code == 413


def test_jobs_of_another_models_server_that_is_killed_are_whole_or_wait_for_it(h3, h3_data):
    with job_writer(h3_data, "print(finish(begin('a')).id, begin('b').id, flush=True); input()") as process:
        finished, unfinished = map(h3.client.videos.retrieve, process.stdout.readline().split())
        process.kill()
    assert h3.client.videos.retrieve(unfinished.id) == unfinished and unfinished.status == "queued"
    assert content(h3, finished) == VIDEO


def test_damaged_jobs_are_listed_as_such_never_served_and_can_be_deleted(h3, h3_data):
    changed, lost = (ended(h3, create(h3)) for _ in range(2))
    mp4, video = content(h3, changed), h3_data / "videos" / changed.id / "video.mp4"
    assert hashlib.sha256(mp4).hexdigest() == changed.sha256
    video.write_bytes(mp4[:-1] + bytes([mp4[-1] ^ 1]))
    (h3_data / "videos" / lost.id / "job.json").write_bytes(b"\0" * 100)
    listed = h3.client.videos.list(limit=2).data
    assert [(job.id, job.status, job.error.code) for job in listed] == [
        (job.id, "failed", "damaged") for job in (lost, changed)
    ]
    assert lost.created_at - listed[0].created_at in (0, 1) and listed[1].prompt == "A fox"
    with pytest.raises(openai.UnprocessableEntityError, match="does not match its checksum"):
        content(h3, changed)
    assert h3.http.get(f"/v1/videos/{changed.id}/content", headers={"Range": "bytes=0-9"}).status_code == 422
    video.write_bytes(mp4)
    assert content(h3, changed) == mp4
    video.unlink()
    for job in listed:
        assert h3.client.videos.delete(job.id).deleted and not (h3_data / "videos" / job.id).exists()


def test_unfinished_uploads_keep_nobody_out_of_the_queue(h3):
    address = urlsplit(h3.url)
    head = f"POST /v1/videos HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Length: 100\r\nExpect: 100-continue\r\n\r\n"
    with ExitStack() as stalled:
        for _ in range(Limits().max_queued_videos + 1):
            connection = stalled.enter_context(socket.create_connection((address.hostname, address.port), 60))
            connection.sendall(head.encode())
            assert connection.recv(100).startswith(b"HTTP/1.1 100")  # The server is reading its body.
        assert ended(h3, create(h3)).status == "completed"


def test_wrong_ids_pages_and_routes_say_what_is_wrong(h3, done):
    for path in ("nothing", "%2e%2e", "%2e%2e%2fvideos/content", f"{done.id}%00", "video_" + "0" * 32 + "/content"):
        assert h3.http.get(f"/v1/videos/{path}").json()["error"]["code"] == "not_found"
    for path, param in (("?limit=101", "limit"), ("?after=x", "after"), (f"/{done.id}/content?variant=a", "variant")):
        assert h3.http.get(f"/v1/videos{path}").json()["error"]["param"] == param
    with pytest.raises(openai.BadRequestError, match="makes no images; use /v1/videos"):
        h3.client.images.generate(prompt="A fox")


@pytest.mark.extended
def test_example_that_the_server_prints_works(h3, tmp_path):
    example = h3.log.partition("Try: ")[2].splitlines()[0]
    subprocess.run(example + " -sS --noproxy '*'", shell=True, cwd=tmp_path, check=True)
    assert set(tracks((tmp_path / "fox.mp4").read_bytes())) == {"h264", "aac"}


@pytest.mark.extended
def test_wan_generates_a_silent_video(tiny_pipeline):
    with Server(tiny_pipeline("wan")) as server:
        job = ended(server, create(server, QUICK | {"seconds": "0.5"}))
        assert tracks(content(server, job)) == {"h264": round(job.num_frames / job.fps, 2)}


@pytest.mark.extended
def test_python_api_generates_the_servers_video(h3, tiny_h3, tmp_path):
    (path := tmp_path / "red.png").write_bytes(image("red"))
    with Omni(tiny_h3, device="cpu", dtype="float32", data_dir=tmp_path / "data") as omni:
        video = omni.generate_video(**QUICK, references=[path])
        with pytest.raises(InvalidRequestError, match="steps: extra"):
            omni.generate_video("A fox", steps=2)
    assert (video.width, video.height, video.num_frames, video.fps, video.seed) == (64, 32, 107, 24, 1)
    assert video.mp4 == content(h3, ended(h3, create(h3, input_reference=path))) and not (tmp_path / "data").exists()
