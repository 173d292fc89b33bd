"""What the Python API returns, and how a request's events add up to it."""

from collections.abc import AsyncGenerator, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from omnirt.protocol.stage import (
    AudioChunk,
    EndReason,
    Finish,
    Frames,
    Logprob,
    OutputItem,
    ReasoningDelta,
    Segment,
    TextDelta,
    Usage,
)


@dataclass(frozen=True, slots=True)
class Done:
    reason: EndReason
    usage: Usage  # of the stage that answers
    stages: Mapping[int, Finish]
    input_audio_s: float  # the length of the request's audio


Events = AsyncGenerator[OutputItem | Done, None]
"""A request starts at the first `anext`, ends with `Done` or an exception, and is aborted by `aclose`."""


@dataclass(frozen=True, slots=True, eq=False)
class Speech:
    samples: NDArray[np.float32]  # mono, in [-1, 1]
    sample_rate: int
    finish_reason: Literal["stop", "length"] | None = None  # None for a piece of a stream


@dataclass(frozen=True, slots=True)
class Reply:
    text: str
    token_ids: list[int]
    logprobs: list[Logprob]  # empty unless asked for
    speech: Speech | None
    finish_reason: Literal["stop", "length"]
    usage: Usage
    reasoning: str = ""


@dataclass(frozen=True, slots=True)
class Transcript:
    text: str
    language: str | None  # the English name of the one spoken most; None if nobody spoke
    duration: float
    segments: list[Segment]


@dataclass(frozen=True, slots=True, eq=False)
class Picture:
    pixels: NDArray[np.uint8]  # [height, width, 3] in RGB
    seed: int


@dataclass(frozen=True, slots=True)
class Video:
    mp4: bytes = field(repr=False)
    width: int
    height: int
    num_frames: int
    fps: float
    seed: int


SILENCE = Speech(np.zeros(0, np.float32), 24000)


def to_speech(events: Iterable[OutputItem | Done]) -> Speech:
    events = list(events)
    pieces = [event for event in events if isinstance(event, AudioChunk)]
    reason = next((event.reason for event in events if isinstance(event, Done)), None)
    if not pieces:
        return replace(SILENCE, finish_reason=reason)
    return Speech(np.concatenate([piece.samples.numpy() for piece in pieces]), pieces[0].sample_rate, reason)


def to_reply(events: list[OutputItem | Done], spoken: bool) -> Reply:
    done, texts = events[-1], [event for event in events if isinstance(event, TextDelta)]
    assert isinstance(done, Done)
    return Reply(
        "".join(text.text for text in texts),
        [text.token_id for text in texts if text.token_id is not None],
        [text.logprob for text in texts if text.logprob],
        to_speech(events) if spoken else None,
        done.reason,
        done.usage,
        "".join(event.text for event in events if isinstance(event, ReasoningDelta)),
    )


def to_picture(events: list[OutputItem | Done], seed: int) -> Picture:
    (frames,) = (event for event in events if isinstance(event, Frames))
    return Picture(frames.data[0].numpy(), seed)


def to_transcript(events: list[OutputItem | Done]) -> Transcript:
    done, segments = events[-1], [event for event in events if isinstance(event, Segment)]
    assert isinstance(done, Done)
    text = "".join(segment.text for segment in segments).strip()
    seconds: dict[str, float] = {}
    for segment in segments:
        seconds[segment.language] = seconds.get(segment.language, 0) + segment.end - segment.start
    return Transcript(text, max(seconds, key=seconds.__getitem__, default=None), done.input_audio_s, segments)
