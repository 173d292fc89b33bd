"""A request's event stream, and the results that the Python API and the routes collect from it."""

from collections.abc import AsyncGenerator, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from omnirt.protocol.outputs import (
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
    """The last event of a request."""

    reason: EndReason
    usage: Usage  # of the task's main stage
    stages: Mapping[int, Finish]
    input_audio_s: float  # the length of the request's input audio


Events = AsyncGenerator[OutputItem | Done, None]
"""A request starts at the first `anext`, ends with `Done` or an exception, and is aborted by `aclose`."""


@dataclass(frozen=True, slots=True, eq=False)
class Speech:
    """Generated audio."""

    samples: NDArray[np.float32]  # mono, in [-1, 1]
    sample_rate: int
    finish_reason: Literal["stop", "length"] | None = None  # None for a chunk of a stream


@dataclass(frozen=True, slots=True)
class Reply:
    """The result of a chat."""

    text: str
    token_ids: list[int]
    logprobs: list[Logprob]  # empty unless requested
    speech: Speech | None
    finish_reason: Literal["stop", "length"]
    usage: Usage
    reasoning: str = ""


@dataclass(frozen=True, slots=True)
class Transcript:
    """The result of a transcription."""

    text: str
    language: str | None  # the English name of the most spoken language; None if there was no speech
    duration: float
    segments: list[Segment]


@dataclass(frozen=True, slots=True, eq=False)
class Picture:
    """A generated image."""

    pixels: NDArray[np.uint8]  # [height, width, 3] in RGB
    seed: int


@dataclass(frozen=True, slots=True)
class Video:
    """A generated video."""

    mp4: bytes = field(repr=False)
    width: int
    height: int
    num_frames: int
    fps: float
    seed: int


_EMPTY_SPEECH_RATE = 24000


def to_speech(events: Iterable[OutputItem | Done]) -> Speech:
    events = list(events)
    chunks = [event for event in events if isinstance(event, AudioChunk)]
    reason = next((event.reason for event in events if isinstance(event, Done)), None)
    if not chunks:
        return Speech(np.zeros(0, np.float32), _EMPTY_SPEECH_RATE, reason)
    return Speech(np.concatenate([chunk.samples.numpy() for chunk in chunks]), chunks[0].sample_rate, reason)


def to_reply(events: list[OutputItem | Done], with_speech: bool) -> Reply:
    done, texts = events[-1], [event for event in events if isinstance(event, TextDelta)]
    assert isinstance(done, Done)
    return Reply(
        "".join(text.text for text in texts),
        [text.token_id for text in texts if text.token_id is not None],
        [text.logprob for text in texts if text.logprob],
        to_speech(events) if with_speech else None,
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
    durations: dict[str, float] = {}
    for segment in segments:
        durations[segment.language] = durations.get(segment.language, 0) + segment.end - segment.start
    language = max(durations, key=durations.__getitem__, default=None)
    return Transcript(text, language, done.input_audio_s, segments)
