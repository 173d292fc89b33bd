"""The record of one request, or of one turn of a session."""

import time
import uuid
from dataclasses import dataclass

from omnirt import logs
from omnirt.runtime.messages import Finish


@dataclass(frozen=True, slots=True)
class Visit:
    """A request's time in one stage."""

    stage: int
    name: str
    replica: int
    finish: Finish
    ended: float  # by `time.monotonic`


class Trace:
    def __init__(self, task: str, playback_speed: float | None) -> None:
        self.request_id = logs.request_id.get() or uuid.uuid4().hex
        self.task = task
        self.playback_speed = playback_speed
        self.began = time.monotonic()
        self.first_audio_s: float | None = None
        self.audio_s = self.underrun_s = self._dry_at = 0.0
        self.visits: list[Visit] = []
        self.retries = 0
        self.outcome: str | None = None

    def audio(self, seconds: float) -> None:
        now = time.monotonic()
        if self.first_audio_s is None:
            self.first_audio_s, self._dry_at = now - self.began, now
        self.underrun_s += max(0, now - self._dry_at)
        self._dry_at = max(self._dry_at, now) + seconds / (self.playback_speed or 1)
        self.audio_s += seconds

    def visited(self, stage: int, name: str, replica: int, finish: Finish) -> None:
        self.visits.append(Visit(stage, name, replica, finish, time.monotonic()))

    def end(self, outcome: str, error: BaseException | None = None) -> None:
        """`outcome` is stop, length, invalid, overloaded, error or aborted."""
        self.outcome = outcome
