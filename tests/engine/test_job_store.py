"""The folder of video jobs, under real processes that are killed."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import av
import pytest
from msgspec.json import encode

from omnirt.config.schema import Limits
from omnirt.engine.videos.store import Failure, Job, JobStore, new_id
from omnirt.errors import InvalidRequestError, StorageError

VERSION_1 = Path(__file__).parents[1] / "data/videos-v1"
VIDEO = b"video" * 20_000
WRITER = """
import itertools, os, pathlib, signal, sys
from omnirt.config.schema import Limits
from omnirt.engine.videos.store import Failure, Job, JobStore, new_id
from omnirt.errors import StorageError
store = JobStore(pathlib.Path(sys.argv[1]), Limits())
def begin(prompt):
    store.create(job := Job(1, new_id(), 0, "model", prompt, 0, "64x64", "4", 107, 24.0, 2))
    return job
def finish(job):
    store.video(job.id).write_bytes(b"video" * 20_000)
    store.complete(job)
    return job
"""


def begin(store, prompt="a"):
    store.create(job := Job(1, new_id(), 0, "model", prompt, 0, "64x64", "4", 107, 24.0, 2))
    return job


def finish(store, job):
    store.video(job.id).write_bytes(VIDEO)
    assert store.complete(job)
    return job


def writer(folder, program):
    command = [sys.executable, "-c", WRITER + program, folder]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def statuses(store):
    jobs = list(store.listing())
    assert all(store.video(job.id).read_bytes() == VIDEO for job in jobs if job.status == "completed")
    return [job.status for job in jobs]


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture
def store(tmp_path):
    return JobStore(tmp_path, Limits())


def test_nothing_is_created_until_a_job_is(store, tmp_path):
    store.sweep()
    assert (statuses(store), store.find(new_id()), store.delete(new_id())) == ([], None, False)
    assert not list(tmp_path.iterdir())


def test_folder_of_version_1_opens_and_is_what_is_written():
    old = JobStore(VERSION_1, Limits())
    done, failed, abandoned = old.listing()
    assert (done.status, done.prompt, done.seed, done.size) == ("completed", 'A "fox" im Schnee, 雪', 7, "48x32")
    with av.open(old.video(done.id)) as container:
        assert len(list(container.decode(video=0))) == done.num_frames == 5
    assert (failed.status, failed.error.code) == ("failed", "invalid_media")
    assert (abandoned.status, abandoned.error.code, abandoned.progress) == ("failed", "interrupted", 40)
    for job in (done, failed):
        assert encode(job) + b"\n" == (VERSION_1 / "videos" / job.id / "job.json").read_bytes()


def test_id_is_never_a_path(store, tmp_path):
    job = finish(store, begin(store))
    shutil.copytree(tmp_path / "videos" / job.id, tmp_path / job.id)
    before = files(tmp_path)
    for id in (f"../{job.id}", str(tmp_path / job.id), f"{job.id}/", f"{job.id}\n", job.id.upper(), "..", "", "\0"):
        assert (store.find(id), store.delete(id)) == (None, False)
    assert files(tmp_path) == before


def test_list_goes_on_after_a_job_that_is_gone(store):
    a, b, c = (finish(store, begin(store)).id for _ in range(3))
    assert store.delete(b)
    assert [[job.id for job in store.listing(b, newest_first)] for newest_first in (False, True)] == [[c], [a]]


def changed(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


DAMAGE = {
    "empty": ("job.json", changed(lambda data: b""), "is damaged"),
    "lacks a key": ("job.json", changed(lambda data: data.replace(b"prompt", b"text")), "prompt"),
    "another's": ("job.json", changed(lambda data: data.replace(b"video_", b"video_0")), "must have that name"),
    "newer": ("job.json", changed(lambda data: b'{"version": 2, "expires_at": 1}'), "needs a newer omnirt"),
    "no record": ("job.json", Path.unlink, "no job.json"),
    "no video": ("video.mp4", Path.unlink, "no video.mp4"),
    "cut video": ("video.mp4", changed(lambda data: data[:-1]), "99999 bytes of 100000"),
}


@pytest.mark.parametrize(("name", "damage", "cause"), DAMAGE.values(), ids=DAMAGE)
def test_unreadable_job_is_reported_once_and_never_removed(store, tmp_path, monkeypatch, caplog, name, damage, cause):
    folder = store.video(finish(store, begin(store)).id).parent
    damage(folder / name)
    (tmp_path / "videos/notes.txt").write_text("mine")
    before = files(tmp_path)
    finish(store, begin(store))
    assert statuses(store) == ["completed"]
    for use in (store.find, store.delete):
        with pytest.raises(InvalidRequestError, match=f"{folder.name} .*{cause}"):
            use(folder.name)
    monkeypatch.setattr(time, "time", lambda: 10**10)
    store.sweep()
    assert files(tmp_path) == before and caplog.text.count(str(folder)) == 1


def test_job_expires_after_its_end_and_makes_room(tmp_path, monkeypatch):
    store = JobStore(tmp_path, Limits(max_stored_videos=3, stored_video_ttl_s=100))
    done, live = finish(store, begin(store)), begin(store)
    store.fail(begin(store), Failure("engine_error", "it broke"))
    with pytest.raises(StorageError, match="max_stored_videos is 3; delete some"):
        begin(store)
    expires_at = store.find(done.id).expires_at
    assert expires_at - store.find(done.id).completed_at in (100, 101)
    monkeypatch.setattr(time, "time", lambda: expires_at + 60)
    assert store.find(done.id) is None
    new = begin(store)
    assert {path.name for path in (tmp_path / "videos").glob("video*")} == {live.id, new.id}


def test_results_that_fill_their_share_of_the_disk_are_kept_and_no_job_is_taken(tmp_path):
    store = JobStore(tmp_path, Limits(max_stored_video_bytes=len(VIDEO) + 1))
    first, _ = (finish(store, begin(store)) for _ in range(2))
    with pytest.raises(StorageError, match="take 200000 bytes"):
        begin(store)
    assert statuses(store) == ["completed"] * 2 and store.delete(first.id)
    begin(store)


def test_job_is_live_for_others_until_its_server_is_killed(store, tmp_path):
    with writer(tmp_path, "print(store.video(begin('a').id).write_bytes(b'half'), flush=True); input()") as process:
        process.stdout.readline()
        store.sweep()
        assert statuses(store) == ["queued"] and list(tmp_path.rglob("video.mp4"))
        process.kill()
    (job,) = store.listing()
    assert (job.status, job.error.code) == ("failed", "interrupted")
    store.sweep()
    assert [path.name for path in files(tmp_path)] == ["job.json"] and store.find(job.id).expires_at


def test_job_that_another_server_deletes_does_not_come_back(store, tmp_path):
    assert JobStore(tmp_path, Limits()).delete((job := begin(store)).id)
    assert (store.update(job), store.complete(job), store.fail(job, Failure("a", "b"))) == (False, False, False)
    assert not files(tmp_path)


def test_kill_at_each_sync_leaves_a_job_absent_failed_or_whole(tmp_path, caplog):
    program = """
for kill in itertools.count(1):
    if not os.fork():
        store = JobStore(pathlib.Path(sys.argv[1], f"{kill:02}"), Limits())
        finish(begin("bystander"))
        calls = itertools.count(1)
        os.fsync = lambda _: next(calls) == kill and os.kill(os.getpid(), signal.SIGKILL)
        store.delete(finish(begin("a")).id)
        os._exit(0)
    if os.wait()[1] != signal.SIGKILL:
        break
"""
    with writer(tmp_path, program) as process:
        assert process.wait(100) == 0
    seen = []
    for folder in sorted(tmp_path.iterdir()):
        bystander, *rest = found = statuses(store := JobStore(folder, Limits()))
        store.sweep()
        assert bystander == "completed" and statuses(store) == found
        kept = sorted(path.name for path, content in files(folder).items() if content)
        assert kept == ["job.json"] * len(found) + ["video.mp4"] * found.count("completed")
        seen += [rest] if seen[-1:] != [rest] else []
    assert seen == [[], ["failed"], ["completed"], []] and not caplog.text


@pytest.mark.parametrize("kills", [3, pytest.param(150, marks=pytest.mark.slow)])
def test_kill_at_any_moment_loses_nothing_that_was_confirmed(store, tmp_path, kills, caplog):
    program = "while True: print(finish(begin('a' * 30_000)).id, flush=True)"
    confirmed = set()
    for kill in range(kills):
        with writer(tmp_path, program) as process:
            confirmed.add(process.stdout.readline().strip())
            time.sleep(kill * 0.0007 % 0.01)
            process.kill()
            confirmed.update(process.stdout.read().split())
        assert process.returncode == -signal.SIGKILL
    found = statuses(store)
    print(found.count("failed"), "kills came in mid-job")
    assert {store.find(id).status for id in confirmed} == {"completed"} and set(found) <= {"completed", "failed"}
    assert not [record for record in caplog.records if record.name.startswith("omnirt")]


def test_full_and_read_only_disks_lose_nothing_else(tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("this needs a mount namespace")
    program = """
def attempt(change):
    try:
        change()
    except StorageError as error:
        print(error)
    assert store.find(kept.id).status == "completed" and store.find(live.id).error.message == "its cause"
assert not os.system(f"mount -t tmpfs -o size=256k none {sys.argv[1]}")
kept, spare, live = finish(begin("a")), finish(begin("b")), begin("c")
os.system(f"cat /dev/zero > {sys.argv[1]}/filler 2> /dev/null")
store.fail(live, Failure("storage_error", "its cause"))
attempt(lambda: begin("d"))
assert store.delete(spare.id)
store.sweep()
assert JobStore(store.shelf.folder.parent, Limits()).find(live.id).error.message == "its cause"
assert not os.system(f"mount -o remount,ro,bind {sys.argv[1]}")
store.sweep()
attempt(lambda: begin("e")); attempt(lambda: store.delete(kept.id))
"""
    command = ["unshare", "-rm", sys.executable, "-c", WRITER + program, tmp_path]
    full, *read_only = subprocess.check_output(command, text=True, env=os.environ | {"LC_ALL": "C"}).splitlines()
    assert "No space left on device" in full and ["Read-only file system" in line for line in read_only] == [True] * 2
