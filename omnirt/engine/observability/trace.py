"""Records the timings of one request or realtime turn, and writes its log line."""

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
from omnirt.protocol.outputs import Finish

logger = logging.getLogger("omnirt.request")

_MAX_CAUSE_CHARACTERS = 500
_FAILURES = {
    "invalid": "rejected as invalid",
    "overloaded": "rejected for overload",
    "error": "failed",
    "aborted": "aborted",
}


@dataclass(slots=True)
class Origin:
    """The HTTP request or WebSocket that a trace belongs to."""

    trace_context: Mapping[str, str]  # its `traceparent` and `tracestate`
    traced: bool = False  # A trace has been started for it.


origin: ContextVar[Origin | None] = ContextVar("origin", default=None)
exporters: list[Callable[["Trace"], None]] = []


@dataclass(frozen=True, slots=True)
class StageTrace:
    """A request's result and timings in one stage."""

    stage: int
    name: str
    replica: int
    finish: Finish
    ended: float  # by `time.monotonic`

    def fields(self) -> dict[str, Any]:
        finish, usage = self.finish, self.finish.usage
        return {
            "stage": self.stage,
            "name": self.name,
            "replica": self.replica,
            "reason": finish.reason,
            "prompt_tokens": usage.prompt_tokens,
            "generated_tokens": usage.generated_tokens,
            **_round_seconds({"queue_s": finish.queue_s, "busy_s": finish.busy_s}),
        }


class Trace:
    """The record of one request or realtime turn. `end` logs it and exports it as spans.

    `recorded` is off for internal work that no client asked for. A turn `began` when its user stopped speaking.
    """

    def __init__(
        self, task: str, playback_speed: float | None, recorded: bool = True, began: float | None = None
    ) -> None:
        self.request_id = logs.request_id.get() or uuid.uuid4().hex
        self.task = task
        self.playback_speed = playback_speed
        self.started_at = began or time.monotonic()
        self.queued_s = 0.0  # waiting for admission
        self.first_audio_s: float | None = None
        self.audio_s = self.underrun_s = self._underrun_at = 0.0
        self.stages: list[StageTrace] = []
        self.retries = 0
        self.outcome: str | None = None
        self.cause: str | None = None  # of its failure
        self.trace_id: str | None = None  # OpenTelemetry's, once the spans are exported
        self.origin = origin.get() or Origin({})
        self.origin.traced = True
        self._recorded = recorded

    def record_audio(self, seconds: float) -> None:
        """Record a chunk of output audio, and any underrun of a client that plays it in real time."""
        now = time.monotonic()
        if self.first_audio_s is None:
            self.first_audio_s, self._underrun_at = now - self.started_at, now
        self.underrun_s += max(0, now - self._underrun_at)
        self._underrun_at = max(self._underrun_at, now) + seconds / (self.playback_speed or 1)
        self.audio_s += seconds

    def retry(self) -> None:
        """Start the record again. None of the failed attempt has reached the client."""
        self.retries += 1
        self.first_audio_s, self.stages = None, []
        self.audio_s = self.underrun_s = 0.0

    def record_stage(self, stage: int, name: str, replica: int, finish: Finish) -> None:
        """Record that a stage finished. A natively duplex response does so once a unit, and its usage adds up."""
        if earlier := next((entry for entry in self.stages if entry.stage == stage), None):
            self.stages.remove(earlier)
            finish = replace(finish, usage=earlier.finish.usage + finish.usage)
        self.stages.append(StageTrace(stage, name, replica, finish, time.monotonic()))

    def end(self, outcome: str, error: BaseException | None = None) -> None:
        """Log and export the trace, once. `outcome` is stop, length, invalid, overloaded, error or aborted."""
        if self.outcome is not None:
            return
        self.outcome = outcome
        self.cause = describe_error(error) if isinstance(error, Exception) else None
        if self._recorded:
            for export in exporters:
                export(self)
            self._log(outcome)

    def fields(self) -> dict[str, Any]:
        """Return the fields that the JSON log line and the request's span share."""
        fields = {"request_id": self.request_id, "task": self.task, "outcome": self.outcome, "retries": self.retries}
        if self.first_audio_s is None:
            return fields
        audio = {"first_audio_s": self.first_audio_s, "audio_s": self.audio_s}
        return fields | _round_seconds(audio | ({"underrun_s": self.underrun_s} if self.playback_speed else {}))

    def _log(self, outcome: str) -> None:
        seconds = time.monotonic() - self.started_at
        subject = "realtime turn" if self.task == "turn" else f"{self.task} request"
        if outcome in _FAILURES:
            parts = [f"{subject} {_FAILURES[outcome]} after {seconds:.2f} s"]
        else:
            parts = [f"{subject} finished in {seconds:.2f} s (finish_reason={outcome})"]
        if self.first_audio_s is not None:
            parts.append(f"first audio at {self.first_audio_s:.2f} s")
        if self.retries:
            parts.append(f"retries: {self.retries}")
        stages = []
        for stage in self.stages:
            ended_s = stage.ended - self.started_at
            parts.append(f"{stage.name} replica {stage.replica} ended at {ended_s:.2f} s")
            stages.append(stage.fields() | _round_seconds({"ended_s": ended_s}))
        if self.cause:
            parts.append(json.dumps(self.cause))  # It may quote the client's input, line breaks included.
        extra = {"duration_s": round(seconds, 4), "stages": stages, "error": self.cause, "trace_id": self.trace_id}
        level = logging.ERROR if outcome == "error" else logging.INFO
        logger.log(level, "; ".join(parts), extra={"fields": self.fields() | extra})


def classify_error(error: BaseException) -> str:
    if isinstance(error, InvalidRequestError):
        return "invalid"
    if isinstance(error, OverloadedError):
        return "overloaded"
    return "error" if isinstance(error, Exception) else "aborted"


def describe_error(error: Exception) -> str:
    """Describe an error in bounded, valid UTF-8."""
    text = str(error) if isinstance(error, OmnirtError) else f"{type(error).__name__}: {error}"
    return text[:_MAX_CAUSE_CHARACTERS].encode(errors="replace").decode()


def _round_seconds(seconds: Mapping[str, float | None]) -> dict[str, float]:
    return {name: round(value, 4) for name, value in seconds.items() if value is not None}
