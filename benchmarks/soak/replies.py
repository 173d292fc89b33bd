"""Reads the body of a 200, whole or cut short, and holds it to what its request must give."""

import base64
import json
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchmarks.soak.client import Exchange
from benchmarks.soak.ledger import Check

COUNTRIES = "France Germany Italy Spain Japan China Russia Egypt Canada Greece Ireland Portugal Poland".split()  # noqa: SIM905
_ROUNDING = 32  # of 32,768: a whole file and a stream are resampled apart, and replicas may differ in threads
_WAV_HEADER = 44


@dataclass
class Output:
    text: str = ""
    pcm: bytes = b""
    marks: list[str] = field(default_factory=list)  # what ended it, and any "output" after that
    ids: set[str] = field(default_factory=set)

    def add(self, text: str | None = None, audio: str | None = None) -> None:
        self.text += text or ""
        self.pcm += base64.b64decode(audio or "")
        if self.marks and (text or audio):
            self.marks.append("output")


@dataclass(frozen=True)
class Expected:
    text: str = ""
    pcm: bytes = b""
    gist: bool = False  # Only the countries count: a transcript has no known margin, and a batch may change a word.

    def fault(self, output: Output, finished: bool) -> tuple[Check, str] | None:
        """Output that was cut short must still be the start of this."""
        text, wanted = (_countries(text) if self.gist else text for text in (output.text, self.text))
        ours, theirs = (np.frombuffer(pcm, "<i2", len(pcm) // 2).astype(int) for pcm in (output.pcm, self.pcm))
        if not wanted.startswith(text):
            return Check.CROSSED, f"{output.text!r} in place of {self.text!r}"
        if len(ours) > len(theirs) or (abs(ours - theirs[: len(ours)]) > _ROUNDING).any():
            return Check.CROSSED, "audio that is not its own"
        if finished and (text != wanted or len(ours) < len(theirs)):
            return Check.ONCE, f"ended as if finished, with {output.text!r} and {len(ours)} of {len(theirs)} samples"
        return None


def _countries(text: str) -> str:
    return " ".join(re.findall("|".join(COUNTRIES), text.title()))


def read(exchange: Exchange) -> Output:
    kind, body, output = exchange.headers["content-type"], bytes(exchange.body), Output()
    if kind.startswith("text/event-stream"):
        for event in body.split(b"\n\n")[:-1]:
            if event == b"data: [DONE]":
                output.marks.append("done")
            else:
                _add(output, json.loads(event.removeprefix(b"data: ")))
        return output
    if kind.startswith("audio/"):
        output.pcm = body[_WAV_HEADER:] if kind == "audio/wav" else body
    elif exchange.complete:
        _add(output, json.loads(body))
    if exchange.complete:
        output.marks.append("done")
    return output


def _add(output: Output, event: dict[str, Any]) -> None:
    if "error" in event:
        output.marks.append("error")
    elif "choices" in event:
        (choice,) = event["choices"]
        message = choice["delta" if "delta" in choice else "message"]
        output.ids.add(event["id"])
        output.add(message.get("content"), (message.get("audio") or {}).get("data"))
        if choice["finish_reason"]:
            output.marks.append("finish_reason")
    elif event.get("type", "").endswith(".done"):
        output.marks.append("done")
    else:
        output.add(event.get("delta") or event.get("text"), event.get("audio"))
