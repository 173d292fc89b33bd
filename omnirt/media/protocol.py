"""The messages between `MediaDecoder` and its child processes.

A message is two lengths, a MessagePack header and a body. A command's body is the file, and a reply's is the bytes of
an array. A `FileCommand` names its file instead, and a large array may come as `PartialResult`s before the reply.
"""

import struct
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

MESSAGE_LENGTHS = struct.Struct("<IQ")

MediaKind = Literal["image", "video", "audio"]
Size = tuple[int, int]  # width, height


class DecodeAudio(msgspec.Struct, tag=True):
    sample_rate: int
    max_seconds: float
    path: bytes | None = None  # a file to read incrementally, in place of the body


class MeasureAudio(msgspec.Struct, tag=True):
    max_seconds: float
    path: bytes | None = None


class DecodeImage(msgspec.Struct, tag=True):
    max_pixels: int
    longest_edge: int


class DecodeVideo(msgspec.Struct, tag=True):
    max_seconds: float
    max_pixels: int
    fps: float
    max_frames: int
    longest_edge: int


class MediaInfo(msgspec.Struct, frozen=True, tag=True):
    """What a file holds. The size is the display size, and `seconds` and `frames` count from `start_s`."""

    kind: MediaKind
    width: float = 0
    height: float = 0
    seconds: float = 0.0
    frames: int = 0  # at the command's `fps`
    mean_fps: float = 0.0
    peak_fps: float = 0.0
    origin_s: float = 0.0  # the first frame's time on the file's clock
    has_audio: bool = False


class FileCommand(msgspec.Struct, tag=True):
    path: bytes


class ProbeFile(FileCommand):
    kind: MediaKind | None  # None detects it from the content
    start_s: float
    fps: float
    max_seconds: float  # of the whole file
    max_pixels: int


class DecodeResizedImage(FileCommand):
    size: Size
    crop: bool  # crop to the aspect ratio of `size`, instead of stretching
    max_pixels: int


class DecodeClip(FileCommand):
    start_s: float
    fps: float
    frames: int
    size: Size
    ratio: float  # the display aspect ratio of a frame that fills `size`
    max_seconds: float
    max_pixels: int
    max_side: int


class DecodeStereo(FileCommand):
    start_s: float
    samples: int  # at most
    sample_rate: int
    origin_s: float | None = None  # if set, the audio is synchronized with video that starts at this time


class PartialResult(msgspec.Struct, tag=True):
    """The body is the next part of the result."""

    pass


class DecodeResult(msgspec.Struct, tag=True):
    shape: tuple[int, ...]
    times: list[float] = []
    duration: float = 0.0


class DecodeFailure(msgspec.Struct, tag=True):
    message: str
    code: str


DecoderCommand = (
    DecodeAudio | MeasureAudio | DecodeImage | DecodeVideo | ProbeFile | DecodeResizedImage | DecodeClip | DecodeStereo
)
DecoderReply = DecodeResult | MediaInfo | DecodeFailure


def pack_header(header: DecoderCommand | DecoderReply | PartialResult, body_size: int) -> bytes:
    packed = msgspec.msgpack.encode(header)
    return MESSAGE_LENGTHS.pack(len(packed), body_size) + packed


Samples = NDArray[np.float32]
