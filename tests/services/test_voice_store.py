"""The voice store, under real processes that are killed or race."""

import errno
import hashlib
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from omnirt.errors import InvalidRequestError, StorageError, UnavailableError
from omnirt.services import storage
from omnirt.services.storage import default_data_dir
from omnirt.services.voices.store import StoredVoice, VoiceStore
from tests.support.storage import VOICES_V1, failing_open, no_descriptors

WRITER = """
import hashlib, itertools, os, pathlib, signal, sys
from omnirt.services.voices.store import StoredVoice, VoiceStore
from omnirt.errors import InvalidRequestError
store = VoiceStore(pathlib.Path(sys.argv[1]))
def put(name, text, max_voices=1000):
    data = text.encode() * 50_000
    store.put(StoredVoice(1, name, 0, text, len(data), hashlib.sha256(data).hexdigest()), data, max_voices)
"""


def put(store, name, text="old", max_voices=1000):
    data = text.encode() * 50_000
    store.put(StoredVoice(1, name, 0, text, len(data), hashlib.sha256(data).hexdigest()), data, max_voices)


def text_of(store, name):
    voice, data = store.read(name)
    assert data == voice.ref_text.encode() * 50_000
    return voice.ref_text


def writer(store, program):
    command = [sys.executable, "-c", WRITER + program, store.folder.parent]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def names(store):
    return [voice.name for voice in store.scan()[0]]


@pytest.fixture
def store(tmp_path):
    return VoiceStore(tmp_path / "new" / "data")


def test_nothing_is_created_until_a_voice_is_stored(store, tmp_path):
    assert (store.scan()[0], store.find("a"), store.read("a"), store.delete("a")) == ([], None, None, None)
    assert not list(tmp_path.iterdir())
    put(store, "a")
    assert store.folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    ("variable", "folder"),
    [("/data", "/data/omnirt"), ("", "/me/.local/share/omnirt"), ("x", "/me/.local/share/omnirt")],
)
def test_default_folder_follows_xdg(monkeypatch, variable, folder):
    monkeypatch.setenv("HOME", "/me")
    monkeypatch.setenv("XDG_DATA_HOME", variable)
    assert default_data_dir() == Path(folder)


def test_name_is_never_a_path(store, tmp_path):
    odd = ["../../up", str(tmp_path / "absolute"), "a/b", "a\\b", "CON", ".lock", "x.voice-part", "声" * 128, "🎙"]
    for name in odd:
        put(store, name, name[-3:])
    assert sorted(names(store)) == sorted(odd) and all(text_of(store, name) == name[-3:] for name in odd)
    assert {path.parent for path in tmp_path.rglob("*") if path.is_file()} == {store.folder}


@pytest.mark.parametrize(("first", "second"), [("Zo\u00eb", "ZOE\u0308"), ("Straße", "STRASSE"), ("Σοφός", "σοφόσ")])
def test_spellings_of_one_name_are_one_voice(store, first, second):
    put(store, first)
    put(store, second, "new", max_voices=1)
    assert (names(store), text_of(store, first)) == ([second], "new")


def test_folder_of_version_1_opens_and_is_what_is_written(store):
    old = VoiceStore(VOICES_V1)
    zoe, plain = old.read("ZOË / 声")[0], old.read("plain")[0]
    assert names(old) == ["plain", "Zoë / 声"]
    assert (zoe.ref_text, zoe.created_at, zoe.consent) == ('She said "héllo".', 1798000000, "cons_1")
    assert (zoe.speaker_description, plain.consent, old.read("plain")[1][:4]) == ("A hum", None, b"fLaC")
    for name in names(old):
        store.put(*old.read(name), max_voices=2)
    assert all((store.folder / path.name).read_bytes() == path.read_bytes() for path in old.folder.iterdir())


DAMAGE = {
    "empty": (lambda data: b"", "is damaged"),
    "zeroed": (lambda data: bytes(len(data)), "is damaged"),
    "cut": (lambda data: data[:-1], "149999 bytes of 150000"),
    "not text": (lambda data: data.replace(b'"old"', b'"\xff"'), "is damaged"),
    "lacks a key": (lambda data: data.replace(b"ref_text", b"text"), "ref_text"),
    "another's": (lambda data: data.replace(b'"bad"', b'"other"'), "must be named"),
    "changed": (lambda data: data[:-1] + b"?", "its recording does not match its checksum"),
}


@pytest.mark.parametrize(("damage", "cause"), DAMAGE.values(), ids=DAMAGE)
def test_damaged_voice_is_listed_as_such_and_can_be_replaced_or_deleted(store, caplog, damage, cause):
    put(store, "bad")
    (path,) = store.folder.glob("*.voice")
    path.write_bytes(damaged := damage(path.read_bytes()))
    put(store, "good")
    assert (names(store), text_of(store, "good")) == (["good"], "old")
    (listed,) = store.scan()[1]
    assert (listed.id, listed.name) == (path.name, "bad" if b'"bad"' in damaged else None) and cause in listed.message
    with pytest.raises(InvalidRequestError, match=f"{path.name} .*{cause}"):
        store.read("bad")
    assert path.read_bytes() == damaged and caplog.text.count(str(path)) == 1
    put(store, "bad", "new", max_voices=2)
    assert (text_of(store, "bad"), store.scan()[1]) == ("new", [])
    for name in ("BAD", listed.id):
        path.write_bytes(damaged)
        assert store.delete(name) == listed and not path.exists()
    assert names(store) == ["good"]


def test_only_a_damaged_voice_is_deleted_by_its_file_and_never_one_outside(store):
    put(store, "a")
    (path,) = store.folder.glob("*.voice")
    (outside := store.folder.parent / "x.voice").touch()
    assert [store.delete(name) for name in (path.name, "../x.voice", str(outside))] == [None] * 3
    assert names(store) == ["a"] and outside.exists()


def test_voice_of_a_newer_version_is_left_alone(store):
    put(store, "a")
    (path,) = store.folder.glob("*.voice")
    path.write_bytes(newer := b'{"version": 2, "name": ["a"]}\n')
    for use in (store.read, store.delete, lambda name: put(store, name), lambda _: store.delete(path.name)):
        with pytest.raises(InvalidRequestError, match="version 2, which needs a newer omnirt"):
            use("a")
    assert store.scan() == ([], []) and path.read_bytes() == newer


@pytest.mark.parametrize("code", [errno.EMFILE, errno.EIO, errno.EACCES, errno.ENOMEM])
def test_read_that_fails_is_no_damage_and_replaces_nothing(store, caplog, code):
    put(store, "a")
    for use in (store.read, store.find, store.delete, lambda name: put(store, name, "new")):
        fault = no_descriptors() if code == errno.EMFILE else failing_open(".voice", code)
        with pytest.raises(UnavailableError, match=f"{os.strerror(code)}; try again"), fault:
            use("a")
    assert text_of(store, "a") == "old" and store.scan()[1] == [] and not caplog.text


def test_recording_that_has_changed_is_not_served(store):
    put(store, "a")
    (path,) = store.folder.glob("*.voice")
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.raises(InvalidRequestError, match="its recording does not match its checksum"):
        store.read("a")


def test_other_files_in_the_folder_are_left_alone(store, caplog):
    put(store, "a")
    others = [store.folder / name for name in ("notes.txt", "._a.voice", "download.part")]
    for path in others:
        path.write_text("mine")
    put(store, "b", max_voices=2)
    assert names(store) == ["a", "b"] and all(path.exists() for path in others) and not caplog.text


@pytest.mark.parametrize(("sync", "survivor"), [(1, "old"), (2, "new")], ids=["before the rename", "after it"])
def test_kill_at_each_sync_leaves_one_whole_voice(store, sync, survivor):
    put(store, "a")
    program = f"""
calls = itertools.count(1)
os.fsync = lambda _: next(calls) == {sync} and os.kill(os.getpid(), signal.SIGKILL)
put("a", "new")
"""
    with writer(store, program) as process:
        assert process.wait(60) == -signal.SIGKILL
    assert (names(store), text_of(store, "a")) == (["a"], survivor)
    assert len(list(store.folder.glob("*.voice-part"))) == (survivor == "old")
    put(store, "b")
    assert not list(store.folder.glob("*.voice-part"))


@pytest.mark.parametrize("kills", [4, pytest.param(200, marks=pytest.mark.slow)])
def test_kill_at_any_moment_loses_nothing_that_was_confirmed(store, kills, caplog):
    program = "for n in itertools.count():\n put('a', f'{n:40}'); print(n, flush=True)"
    put(store, "bystander")
    torn = 0
    for kill in range(kills):
        with writer(store, program) as process:
            confirmed = [process.stdout.readline()]
            time.sleep(kill * 0.0007 % 0.02)
            process.kill()
            confirmed += process.stdout.read().split()
        assert int(text_of(store, "a")) - int(confirmed[-1]) in (0, 1)
        assert names(store) == ["a", "bystander"]
        torn += any(store.folder.glob("*.voice-part"))
    print(torn, "kills came in mid-write")
    assert not [record for record in caplog.records if record.name.startswith("omnirt")]


def test_racing_processes_keep_the_limit_and_a_reader_sees_whole_voices(store):
    put(store, "shared")
    program = """
print(flush=True); input()
for n in range(15):
    put("shared", str(os.getpid()), 9)
    try:
        put(f"{os.getpid()}-{n}", "x", 9); print(f"{os.getpid()}-{n}")
    except InvalidRequestError:
        pass
"""
    racers = [writer(store, program) for _ in range(3)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        print(file=racer.stdin, flush=True)
    while any(racer.poll() is None for racer in racers):
        text_of(store, "shared")
        time.sleep(0.002)
    stored = [name for racer in racers for name in racer.communicate()[0].split()]
    assert [racer.returncode for racer in racers] == [0] * 3
    assert len(stored) == 8 and set(names(store)) == {"shared", *stored}


def test_writer_that_hangs_holds_up_no_reader_and_no_writer_for_ever(store, monkeypatch):
    put(store, "a")
    monkeypatch.setattr(storage, "_LOCK_WAIT_S", 0.1)
    with writer(store, "os.fsync = lambda _: (print(flush=True), input())\nput('a', 'new')") as process:
        process.stdout.readline()
        assert text_of(store, "a") == "old"
        with pytest.raises(UnavailableError, match="another server"):
            put(store, "b")
        process.kill()
    put(store, "b")


def test_write_that_runs_out_of_room_says_so_and_keeps_the_old_voice(store):
    put(store, "a")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, before[1]))
    try:
        with pytest.raises(StorageError, match=r"cannot be written: File too large.*--data-dir"):
            put(store, "a", "new")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert text_of(store, "a") == "old" and not list(store.folder.glob("*.voice-part"))


def test_read_only_and_full_disks(store, tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("this needs a mount namespace")
    program = """
from omnirt.errors import StorageError
def attempt(text):
    try:
        put("a", text)
    except StorageError as error:
        print(error)
    assert store.read("a")[0].ref_text == "old" and len(store.scan()[0]) == 1
assert not os.system(f"mount -t tmpfs -o size=256k none {sys.argv[1]}")
put("a", "old"); attempt("new")
assert not os.system(f"mount -o remount,ro,bind {sys.argv[1]}")
attempt("")
"""
    command = ["unshare", "-rm", sys.executable, "-c", WRITER + program, tmp_path]
    full, read_only = subprocess.check_output(command, text=True, env=os.environ | {"LC_ALL": "C"}).splitlines()
    assert "No space left on device" in full and "Read-only file system" in read_only
