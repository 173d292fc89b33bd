"""Helpers for the tests of stored voices and video jobs."""

import os
import resource
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.paths import DATA

VOICES_V1 = DATA / "voices-v1"


VIDEO = b"video" * 20_000
JOB_WRITER = """
import hashlib, itertools, os, pathlib, signal, sys, tempfile
from omnirt.config.schema import Limits
from omnirt.services.videos.job import JobFailure, VideoJob, StoredReference, StoredRequest, new_id
from omnirt.services.videos.store import JobStore
from omnirt.errors import StorageError
store = JobStore(pathlib.Path(sys.argv[1]), Limits())
def begin(prompt, *files):
    references = tuple(StoredReference("file", None, 0, 3, hashlib.sha256(b"ref").hexdigest()) for _ in files)
    request = StoredRequest("checkpoint", {}, 86400, references)
    job = VideoJob(2, new_id(), 0, "model", prompt, 0, "64x64", "4", 107, 24.0, 2, request=request)
    store.create(job, files)
    return job
def finish(job):
    store.video_path(job.id).write_bytes(b"video" * 20_000)
    store.complete(job)
    return job
"""


@contextmanager
def no_descriptors():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


@contextmanager
def failing_open(name, code):
    """For errors that a test cannot provoke, least of all as root."""
    real = Path.open

    def open_(path, *arguments, **options):
        if str(path).endswith(name):
            raise OSError(code, os.strerror(code))
        return real(path, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "open", open_)
        yield


def job_writer(folder, program):
    command = [sys.executable, "-c", JOB_WRITER + program, folder]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
