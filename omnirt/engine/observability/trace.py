"""The record of one request, or of one turn of a session."""

import json
import logging
import time
import uuid
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from omnirt import logs
from omnirt.errors import InvalidRequestError, OmnirtError, OverloadedError
from omnirt.protocol.stage import Finish

logger = logging.getLogger("omnirt.request")

_LONGEST_CAUSE = 500


@dataclass(slots=True)
class Origin:
    """The HTTP request or WebSocket on whose behalf traces are made."""

    trace_context: Mapping[str, str]  # its `traceparent` and `tracestate`
    traced: bool = False


origin: ContextVar[Origin | None] = ContextVar("origin", default=None)
exporters: list[Callable[["Trace"], None]] = []


@dataclass(frozen=True, slots=True)
class Visit:
    """A request's time in one stage."""

    stage: int
    name: str
    replica: int
    finish: Finish
    ended: float  # by `time.monotonic`

    def figures(self) -> dict[str, Any]:
        finish, usage = self.finish, self.finish.usage
        return {
            "stage": self.stage,
            "name": self.name,
            "replica": self.replica,
            "reason": finish.reason,
            "prompt_tokens": usage.prompt_tokens,
            "generated_tokens": usage.generated_tokens,
            **_rounded({"queue_s": finish.queue_s, "busy_s": finish.busy_s}),
        }


class Trace:
    def __init__(
        self, task: str, playback_speed: float | None, recorded: bool = True, began: float | None = None
    ) -> None:
        """`recorded` is off for work that no caller asked for. A turn `began` when its user stopped speaking."""
        self.request_id = logs.request_id.get() or uuid.uuid4().hex
        self.task = task
        self.playback_speed = playback_speed
        self.began = began or time.monotonic()
        self.queued_s = 0.0  # in the front end
        self.first_audio_s: float | None = None
        self.audio_s = self.underrun_s = self._dry_at = 0.0
        self.visits: list[Visit] = []
        self.retries = 0
        self.outcome: str | None = None
        self.cause: str | None = None  # of its failure
        self.trace_id: str | None = None  # OpenTelemetry's, once its spans are made
        self.origin = origin.get() or Origin({})
        self.origin.traced = True
        self._recorded = recorded

    def audio(self, seconds: float) -> None:
        now = time.monotonic()
        if self.first_audio_s is None:
            self.first_audio_s, self._dry_at = now - self.began, now
        self.underrun_s += max(0, now - self._dry_at)
        self._dry_at = max(self._dry_at, now) + seconds / (self.playback_speed or 1)
        self.audio_s += seconds

    def retry(self) -> None:
        """Nothing so far has reached the caller."""
        self.retries += 1
        self.first_audio_s, self.visits = None, []
        self.audio_s = self.underrun_s = 0.0

    def visited(self, stage: int, name: str, replica: int, finish: Finish) -> None:
        """A native call's response passes each stage once for each of its units, and those count as one visit."""
        if earlier := next((visit for visit in self.visits if visit.stage == stage), None):
            self.visits.remove(earlier)
            finish = replace(finish, usage=earlier.finish.usage + finish.usage)
        self.visits.append(Visit(stage, name, replica, finish, time.monotonic()))

    def end(self, outcome: str, error: BaseException | None = None) -> None:
        """`outcome` is stop, length, invalid, overloaded, error or aborted."""
        if self.outcome is not None:
            return
        self.outcome, self.cause = outcome, cause_of(error) if isinstance(error, Exception) else None
        if self._recorded:
            for export in exporters:
                export(self)
            self._log()

    def figures(self) -> dict[str, Any]:
        figures = {"request_id": self.request_id, "task": self.task, "outcome": self.outcome, "retries": self.retries}
        if self.first_audio_s is None:
            return figures
        heard = {"first_audio_s": self.first_audio_s, "audio_s": self.audio_s}
        return figures | _rounded(heard | ({"underrun_s": self.underrun_s} if self.playback_speed else {}))

    def _log(self) -> None:
        seconds = time.monotonic() - self.began
        parts = [f"{self.task} {self.outcome} in {seconds:.3f} s"]
        if self.first_audio_s is not None:
            parts.append(f"first audio at {self.first_audio_s:.3f} s")
        if self.retries:
            parts.append(f"retries: {self.retries}")
        parts += [f"{v.name} replica {v.replica} ended at {v.ended - self.began:.3f} s" for v in self.visits]
        if self.cause:
            parts.append(json.dumps(self.cause))  # It may quote the caller, line breaks and all.
        stages = [visit.figures() | _rounded({"ended_s": visit.ended - self.began}) for visit in self.visits]
        rest = {"duration_s": round(seconds, 4), "stages": stages, "error": self.cause, "trace_id": self.trace_id}
        level = logging.ERROR if self.outcome == "error" else logging.INFO
        logger.log(level, "; ".join(parts), extra={"fields": self.figures() | rest})


def outcome_of(error: BaseException) -> str:
    if isinstance(error, InvalidRequestError):
        return "invalid"
    if isinstance(error, OverloadedError):
        return "overloaded"
    return "error" if isinstance(error, Exception) else "aborted"


def cause_of(error: Exception) -> str:
    text = str(error) if isinstance(error, OmnirtError) else f"{type(error).__name__}: {error}"
    return text[:_LONGEST_CAUSE].encode(errors="replace").decode()


def _rounded(seconds: Mapping[str, float | None]) -> dict[str, float]:
    return {name: round(value, 4) for name, value in seconds.items() if value is not None}
