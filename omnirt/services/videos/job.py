"""The record of a video job, `job.json`. Later releases must read this format; see docs/reference/storage.md."""

import dataclasses
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import msgspec

from omnirt.protocol.diffusion import Attachment, DiffusionParams
from omnirt.services.storage import DamagedError, Versioned, checksum

VERSION = 2
MAX_ATTEMPTS = 3
_PARAMETERS = [f.name for f in dataclasses.fields(DiffusionParams) if f.name not in ("prompt", "attachments")]


class JobFailure(msgspec.Struct, frozen=True):
    code: str
    message: str


class StoredReference(msgspec.Struct, frozen=True):
    param: str
    kind: Literal["image", "video", "audio"] | None
    start_s: float
    file_size: int
    sha256: str


class StoredRequest(msgspec.Struct, frozen=True):
    """What another server needs to run a job, besides its prompt and seed."""

    checkpoint: str
    parameters: dict[str, Any]
    ttl_s: float  # of the server that accepted it, so that a server with a shorter TTL does not fail it early
    references: tuple[StoredReference, ...] = ()

    @property
    def reference_bytes(self) -> int:
        return sum(reference.file_size for reference in self.references)


class VideoJob(Versioned, frozen=True):
    id: str
    created_at: int
    model: str
    prompt: str
    seed: int
    size: str
    seconds: str
    num_frames: int
    fps: float
    num_inference_steps: int
    status: Literal["queued", "in_progress", "completed", "failed"] = "queued"
    progress: int = 0
    completed_at: int | None = None
    expires_at: int | None = None
    file_size: int | None = None
    error: JobFailure | None = None
    # Version 1 does not have the fields below.
    sha256: str | None = None  # of the video
    attempts: int = 0  # counted when an attempt starts, since a killed server writes nothing
    request: StoredRequest | None = None  # until the job has ended

    @property
    def ended(self) -> bool:
        return self.status in ("completed", "failed")

    @property
    def expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= time.time()


def new_id() -> str:
    """Ids sort by age, so that a listing can continue after a job that has been deleted."""
    return f"video_{time.time_ns():016x}{secrets.token_hex(8)}"


def placeholder(id: str) -> VideoJob:
    """A job to show in place of a damaged record. Its creation time comes from its id."""
    return VideoJob(VERSION, id, int(id.removeprefix("video_")[:16], 16) // 10**9, "", "", 0, "", "0", 0, 0.0, 0)


def store_request(params: DiffusionParams, checkpoint: str, ttl_s: float) -> StoredRequest:
    """Convert a request to its stored form. This blocks, since it computes the references' checksums."""
    parameters = {name: value for name in _PARAMETERS if (value := getattr(params, name)) is not None}
    references = [
        StoredReference(each.param, each.kind, each.start_s, each.path.stat().st_size, checksum(each.path))
        for each in params.attachments
    ]
    return StoredRequest(checkpoint, parameters, ttl_s, tuple(references))


def load_request(job: VideoJob, reference_path: Callable[[str, int], Path]) -> DiffusionParams:
    """The inverse of `store_request`. `reference_path` maps a job id and an index to a file."""
    assert job.request is not None
    try:
        if unknown := job.request.parameters.keys() - _PARAMETERS:
            raise msgspec.ValidationError(f"{min(unknown)[:64]!r} is unknown")
        params = msgspec.convert(job.request.parameters | {"prompt": job.prompt}, DiffusionParams)
    except msgspec.ValidationError as error:
        raise DamagedError(f"videos/{job.id} is damaged: its parameters are not a video's ({error})") from None
    attachments = [
        Attachment(reference_path(job.id, index), each.param, each.kind, each.start_s)
        for index, each in enumerate(job.request.references)
    ]
    return dataclasses.replace(params, attachments=attachments)
