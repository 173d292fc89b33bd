"""The folder of video jobs, under real processes that are killed."""

import errno
import hashlib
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
from msgspec.structs import replace

from omnirt.config.schema import Limits
from omnirt.errors import InvalidRequestError, StorageError, UnavailableError
from omnirt.protocol.diffusion import Attachment, DiffusionParams
from omnirt.services.videos.job import VERSION, JobFailure, VideoJob, load_request, new_id, store_request
from omnirt.services.videos.store import JobStore
from tests.support.paths import DATA
from tests.support.storage import JOB_WRITER, VIDEO, failing_open, job_writer, no_descriptors

VERSION_1, VERSION_2 = (DATA / f"videos-v{version}" for version in (1, 2))


def begin(store, *files, ttl_s=100):
    request = store_request(
        DiffusionParams("a", attachments=[Attachment(file, "file") for file in files]), "checkpoint", ttl_s
    )
    store.create(job := VideoJob(2, new_id(), 0, "model", "a", 0, "64x64", "4", 107, 24.0, 2, request=request), files)
    return job


def finish(store, job):
    store.video_path(job.id).write_bytes(VIDEO)
    assert store.complete(job)
    return job


def everything(job):
    return True


def statuses(store):
    jobs = list(store.listing())
    assert all(store.video_path(job.id).read_bytes() == VIDEO for job in jobs if job.status == "completed")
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


def test_folder_of_version_1_opens():
    old = JobStore(VERSION_1, Limits())
    done, failed, abandoned = old.listing()
    assert (done.status, done.prompt, done.seed, done.size) == ("completed", 'A "fox" im Schnee, 雪', 7, "48x32")
    with av.open(old.video_path(done.id)) as container:
        assert len(list(container.decode(video=0))) == done.num_frames == 5
    assert (failed.status, failed.error.code) == ("failed", "invalid_media")
    assert (abandoned.status, abandoned.error.code, abandoned.progress) == ("failed", "interrupted", 40)


def test_job_of_version_1_that_was_killed_fails_since_its_request_is_not_known(tmp_path):
    store = JobStore(shutil.copytree(VERSION_1, tmp_path / "data"), Limits())
    done, failed, _ = before = list(store.listing())
    assert store.claim(everything) == []
    store.sweep()
    assert list(store.listing())[:2] == [done, failed] and store.find(done.id, reread=True) == done
    killed = store.find(before[2].id)
    assert (killed.version, killed.error.code) == (1, "interrupted") and killed.expires_at


def test_folder_of_version_2_opens_and_is_what_is_written(tmp_path):
    store = JobStore(shutil.copytree(VERSION_2, tmp_path / "data"), Limits())
    done, queued = store.listing()
    assert (done.version, done.status, done.attempts) == (VERSION, "completed", 1)
    assert done.sha256 == hashlib.sha256(store.video_path(done.id).read_bytes()).hexdigest()
    (killed,) = store.claim(everything)
    assert (killed.id, killed.attempts, queued.status, queued.progress) == (queued.id, 1, "queued", 0)
    assert store.check_references(killed)
    params = load_request(killed, store.reference_path)
    assert params == DiffusionParams(
        *('A "fox" im Schnee, 雪', "blur", 48, 32, "3:2", 32, 0.2, 5, 24.0, 50, 1.0, 1.5, 12.0, 3.0, False, "ref2va"),
        frame_indices=(0, -1),
        step_cache=False,
        attachments=[Attachment(store.reference_path(killed.id, 0), "video_reference", "video", 0.125)],
    )
    assert encode(store_request(params, "MiniMaxAI/MiniMax-H3", 86400.0)) == encode(killed.request)
    for job in (done, killed):
        assert encode(job) + b"\n" == (VERSION_2 / "videos" / job.id / "job.json").read_bytes()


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
    "no record": ("job.json", Path.unlink, "no job.json"),
    "record is a folder": ("job.json", lambda path: (path.unlink(), path.mkdir()), "a folder stands"),
    "folder is a file": ("", lambda path: (shutil.rmtree(path), path.touch()), "no job.json"),
    "no video": ("video.mp4", Path.unlink, "no video.mp4"),
    "cut video": ("video.mp4", changed(lambda data: data[:-1]), "99999 bytes of 100000"),
    "changed video": ("video.mp4", changed(lambda data: data[:-1] + b"?"), "does not match its checksum"),
}


@pytest.mark.parametrize(("name", "damage", "cause"), DAMAGE.values(), ids=DAMAGE)
def test_damaged_job_is_listed_as_such_and_can_be_deleted(store, tmp_path, caplog, name, damage, cause):
    folder = store.video_path(finish(store, begin(store)).id).parent
    damage(folder / name)
    (tmp_path / "videos/notes.txt").write_text("mine")
    before = files(tmp_path)
    store.sweep()
    assert store.claim(everything) == [] and files(tmp_path) == before
    intact = finish(store, begin(store))
    assert statuses(store) == ["failed", "completed"] and caplog.text.count(str(folder)) == 1
    error = store.find(folder.name).error
    assert error.code == "damaged" and folder.name in error.message and cause in error.message
    assert store.delete(folder.name) and set(store.file_store.names()) - {".lock"} == {intact.id, "notes.txt"}


def test_change_that_leaves_no_trace_in_the_files_times_is_found_by_a_download(store, monkeypatch):
    job = finish(store, begin(store))
    assert store.find(job.id).status == "completed"
    stat = store.video_path(job.id).stat()
    store.video_path(job.id).write_bytes(VIDEO[::-1])
    monkeypatch.setattr(os, "fstat", lambda _: stat)
    assert store.find(job.id, reread=True).error.code == store.find(job.id).error.code == "damaged"


def test_job_of_a_newer_version_is_left_alone(store, tmp_path, monkeypatch):
    store.release(job := begin(store))
    store.video_path(job.id).with_name("job.json").write_bytes(b'{"version": %d, "expires_at": 1}' % (VERSION + 1))
    before = files(tmp_path)
    for use in (store.find, store.delete):
        with pytest.raises(InvalidRequestError, match="needs a newer omnirt"):
            use(job.id)
    monkeypatch.setattr(time, "time", lambda: 10**10)
    store.sweep(lambda _: False)
    assert (statuses(store), store.claim(everything), files(tmp_path)) == ([], [], before)


def test_lack_of_descriptors_is_no_damage(store, tmp_path, caplog):
    done, orphan = finish(store, begin(store)), begin(store)
    store.release(orphan)
    before = files(tmp_path)
    uses = (store.find, store.delete, lambda _: statuses(store), lambda _: begin(store), lambda _: store.sweep())
    for use in (*uses, lambda _: store.claim(everything)):
        with pytest.raises(UnavailableError, match="Too many open files; try again"), no_descriptors():
            use(done.id)
    assert files(tmp_path) == before and statuses(store) == ["completed", "queued"] and not caplog.text


@pytest.mark.parametrize("name", ["job.json", "video.mp4"])
@pytest.mark.parametrize("code", [errno.EIO, errno.EACCES, errno.ESTALE, errno.ENOMEM])
def test_read_that_fails_is_no_damage_and_one_job_hides_no_other(store, caplog, name, code):
    job, other = (finish(store, begin(store)) for _ in range(2))
    with failing_open(f"{job.id}/{name}", code):
        with pytest.raises(UnavailableError, match=f"{job.id} cannot be read: {os.strerror(code)}"):
            store.find(job.id)
        if code == errno.ENOMEM:
            with pytest.raises(UnavailableError):
                statuses(store)
        else:
            assert [each.id for each in store.listing()] == [other.id]
    assert statuses(store) == ["completed"] * 2 and "damaged" not in caplog.text


def test_job_expires_after_its_end_and_makes_room(tmp_path, monkeypatch):
    store = JobStore(tmp_path, Limits(max_stored_videos=3))
    done, live = finish(store, begin(store)), begin(store)
    store.fail(begin(store), JobFailure("engine_error", "it broke"))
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


def test_references_count_against_new_jobs_but_not_against_their_own(tmp_path):
    store = JobStore(tmp_path, Limits(max_stored_video_bytes=100))
    (file := tmp_path / "upload").write_bytes(bytes(100))
    job = begin(store, file)
    with pytest.raises(StorageError, match="take 100 bytes"):
        begin(store)
    store.check_capacity()
    store.fail(job, JobFailure("a", "b"))
    begin(store)


def test_job_is_its_servers_until_that_is_killed_and_then_one_others(store, tmp_path):
    with job_writer(
        tmp_path, "print(store.video_path(begin('a').id).write_bytes(b'half'), flush=True); input()"
    ) as process:
        process.stdout.readline()
        store.sweep()
        assert statuses(store) == ["queued"] and store.claim(everything) == []
        process.kill()
    store.sweep()
    assert statuses(store) == ["queued"] and store.claim(lambda _: False) == []
    (job,) = store.claim(everything)
    assert store.claim(everything) == JobStore(tmp_path, Limits()).claim(everything) == []
    assert statuses(store) == ["queued"] and store.find(finish(store, job).id).status == "completed"


def test_of_racing_servers_exactly_one_resumes_each_job(store, tmp_path):
    jobs = [begin(store) for _ in range(30)]
    program = """
import select
print(flush=True)
while not select.select([sys.stdin], [], [], 0.001)[0]:
    for job in store.claim(lambda _: True):
        print(job.id, flush=True)
sys.stdin.readline(); print(*(job.id for job in store.claim(lambda _: True)), "end", flush=True); sys.stdin.read()
"""
    racers = [job_writer(tmp_path, program) for _ in range(3)]
    for racer in racers:
        racer.stdout.readline()
    for job in jobs:
        store.release(job)
    claimed = []
    for ended, racer in enumerate(racers):
        print(file=racer.stdin, flush=True)
        while claimed.count("end") == ended:
            claimed += racer.stdout.readline().split()
    for racer in racers:
        racer.communicate()
    assert sorted(claimed) == ["end"] * 3 + [job.id for job in jobs]


def test_job_whose_server_died_in_every_attempt_fails_and_leaves_only_its_record(store, tmp_path):
    (file := tmp_path / "upload").write_bytes(b"ref")
    store.release(replace(job := begin(store, file), attempts=3))
    assert store.claim(everything) == [] and "started 3 times" in store.find(job.id).error.message
    store.sweep()
    assert [path.name for path in files(tmp_path)] == ["job.json"] and store.find(job.id).expires_at


def test_job_for_another_model_fails_only_when_it_has_had_no_server_for_its_own_ttl(store, tmp_path, monkeypatch):
    job, other, now = begin(store, ttl_s=1000), JobStore(tmp_path, Limits(stored_video_ttl_s=1)), time.time()
    os.utime(store.video_path(job.id).with_name("lock"), (0, 0))  # It has waited long, but its server was there.
    store.release(job)
    monkeypatch.setattr(time, "time", lambda: now + 900)
    other.sweep(lambda _: False)
    monkeypatch.setattr(time, "time", lambda: now + 2000)
    store.sweep(everything)
    assert statuses(other) == ["queued"]
    other.sweep(lambda _: False)
    assert "with checkpoint, came back for it in 1000 s" in store.find(job.id).error.message


def test_job_that_another_server_deletes_does_not_come_back(store, tmp_path):
    assert JobStore(tmp_path, Limits()).delete((job := begin(store)).id)
    assert (store.update(job), store.complete(job), store.fail(job, JobFailure("a", "b"))) == (False, False, False)
    assert not files(tmp_path)


def test_kill_at_each_sync_leaves_a_job_absent_queued_or_whole(tmp_path, caplog):
    program = """
for kill in itertools.count(1):
    if not os.fork():
        store = JobStore(pathlib.Path(sys.argv[1], f"{kill:02}"), Limits())
        finish(begin("bystander"))
        calls = itertools.count(1)
        os.fsync = lambda _: next(calls) == kill and os.kill(os.getpid(), signal.SIGKILL)
        (file := store.file_store.folder.with_name("upload")).write_bytes(b"ref")
        store.delete(finish(begin("a", file)).id)
        os._exit(0)
    if os.wait()[1] != signal.SIGKILL:
        break
"""
    with job_writer(tmp_path, program) as process:
        assert process.wait(100) == 0
    seen = []
    for folder in sorted(tmp_path.iterdir()):
        bystander, *rest = found = statuses(store := JobStore(folder, Limits()))
        store.sweep()
        assert bystander == "completed" and statuses(store) == found
        for job in store.claim(everything):
            assert store.check_references(job) and store.reference_path(job.id, 0).read_bytes() == b"ref"
            finish(store, job)
        kept = sorted(path.name for path in files(folder / "videos"))
        assert kept == ["job.json"] * len(found) + ["video.mp4"] * len(found)
        seen += [rest] if seen[-1:] != [rest] else []
    assert seen == [[], ["queued"], ["completed"], []] and not caplog.text


@pytest.mark.parametrize("kills", [3, pytest.param(150, marks=pytest.mark.slow)])
def test_kill_at_any_moment_loses_nothing_that_was_confirmed(store, tmp_path, kills, caplog):
    program = "while True: print(finish(begin('a' * 30_000)).id, flush=True)"
    confirmed = set()
    for kill in range(kills):
        with job_writer(tmp_path, program) as process:
            confirmed.add(process.stdout.readline().strip())
            time.sleep(kill * 0.0007 % 0.01)
            process.kill()
            confirmed.update(process.stdout.read().split())
        assert process.returncode == -signal.SIGKILL
    found = statuses(store)
    print(found.count("queued"), "kills came in mid-job")
    assert {store.find(id).status for id in confirmed} == {"completed"} and set(found) <= {"completed", "queued"}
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
store.fail(live, JobFailure("storage_error", "its cause"))
attempt(lambda: begin("d"))
assert store.delete(spare.id)
store.sweep()
assert JobStore(store.file_store.folder.parent, Limits()).find(live.id).error.message == "its cause"
assert not os.system(f"mount -o remount,ro,bind {sys.argv[1]}")
store.sweep()
attempt(lambda: begin("e")); attempt(lambda: store.delete(kept.id))
"""
    command = ["unshare", "-rm", sys.executable, "-c", JOB_WRITER + program, tmp_path]
    full, *read_only = subprocess.check_output(command, text=True, env=os.environ | {"LC_ALL": "C"}).splitlines()
    assert "No space left on device" in full and ["Read-only file system" in line for line in read_only] == [True] * 2
