"""What `job.json` holds. Later releases must open it; docs/reference/storage.md defines it."""

import secrets
import time
from typing import Any, Literal

import msgspec

from omnirt.services.storage import Versioned

VERSION = 2
MAX_ATTEMPTS = 3


class Failure(msgspec.Struct, frozen=True):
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
    ttl_s: float  # the accepting server's, so that one with a shorter limit does not give the job up early
    references: tuple[StoredReference, ...] = ()

    @property
    def reference_bytes(self) -> int:
        return sum(reference.file_size for reference in self.references)


class Job(Versioned, frozen=True):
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
    error: Failure | None = None
    # Version 1 has none of the rest.
    sha256: str | None = None  # of the video
    attempts: int = 0  # counted as each begins, since a killed server writes nothing
    request: StoredRequest | None = None  # until the job has ended

    @property
    def ended(self) -> bool:
        return self.status in ("completed", "failed")

    @property
    def expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= time.time()


def new_id() -> str:
    """Ids sort by age, so a list can go on after a job that is gone."""
    return f"video_{time.time_ns():016x}{secrets.token_hex(8)}"


def placeholder(id: str) -> Job:
    """Stands for a job whose record is damaged. Its id tells its age."""
    return Job(VERSION, id, int(id.removeprefix("video_")[:16], 16) // 10**9, "", "", 0, "", "0", 0, 0.0, 0)
