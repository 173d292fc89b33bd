"""Reads the events of one turn of a Realtime session."""

import base64
from typing import Any

from omnirt.cli.bench.outcome import PCM_BYTES_PER_SECOND, Outcome, error_message


class CallError(Exception):
    """The session cannot go on."""


def check(event: dict[str, Any], what: str = "error in the session") -> None:
    if event["type"] == "error":
        raise CallError(f"{what}: {event['error'].get('code')}: {error_message(event)}")


class Turn:
    """Where a pause in the question starts a reply, only the reply to its last part counts."""

    def __init__(self) -> None:
        self.outcome = Outcome()
        self.heard = False
        self.answered = False
        self.played_at = 0.0  # when a listener reaches the end of the audio so far
        self._asked_at: float | None = None
        self._response_id: str | None = None

    def asked(self, now: float | None) -> None:
        """The question ended at `now`, or with None, it goes on."""
        self.outcome, self.heard, self.answered, self.played_at = Outcome(), True, False, 0.0
        self._asked_at, self._response_id = now, None

    def add(self, now: float, event: dict[str, Any]) -> None:
        check(event)
        kind = event["type"]
        if kind == "input_audio_buffer.speech_started":
            self.asked(None)
        elif kind == "input_audio_buffer.speech_stopped":
            self.asked(now)
        elif self._asked_at is None:
            return
        elif kind == "response.created":
            self._response_id = event["response"]["id"]
        elif kind == "response.done" and event["response"]["id"] == self._response_id:
            self._finish(event["response"])
        elif event.get("response_id") != self._response_id:
            return
        elif kind == "response.output_audio.delta" and (sound := base64.b64decode(event["delta"])):
            duration = len(sound) / PCM_BYTES_PER_SECOND
            self.outcome.audio.append((now - self._asked_at, duration))
            self.played_at = max(self.played_at, now) + duration
        elif kind == "response.output_audio_transcript.delta":
            self.outcome.text_chunks += 1
            if self.outcome.first_token_s is None:
                self.outcome.first_token_s = now - self._asked_at

    def _finish(self, response: dict[str, Any]) -> None:
        self.answered, usage = True, response.get("usage") or {}
        self.outcome.prompt_tokens, self.outcome.output_tokens = usage.get("input_tokens"), usage.get("output_tokens")
        if response["status"] not in ("completed", "incomplete"):
            self.outcome.failure = (
                f"the reply ended as {response['status']}: {error_message(response.get('status_details'))}"
            )
        elif not self.outcome.audio:
            self.outcome.failure = "the reply held no audio"
