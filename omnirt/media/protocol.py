"""What `MediaDecoder` and its children say to each other.

A message is the two lengths, a MessagePack header, and a body: the file one way, the bytes of an array the other.
"""

import struct

import msgspec

LENGTHS = struct.Struct("<IQ")


class AudioJob(msgspec.Struct, tag=True):
    sample_rate: int
    max_seconds: float


class LengthJob(msgspec.Struct, tag=True):
    max_seconds: float


class ImageJob(msgspec.Struct, tag=True):
    max_pixels: int
    longest_edge: int


class VideoJob(msgspec.Struct, tag=True):
    max_seconds: float
    max_pixels: int
    fps: float
    max_frames: int
    longest_edge: int


class Decoded(msgspec.Struct, tag=True):
    shape: tuple[int, ...]
    times: list[float] = []
    duration: float = 0.0


class Refused(msgspec.Struct, tag=True):
    message: str
    code: str


Job = AudioJob | LengthJob | ImageJob | VideoJob
Reply = Decoded | Refused


def pack_header(header: Job | Reply, body_size: int) -> bytes:
    packed = msgspec.msgpack.encode(header)
    return LENGTHS.pack(len(packed), body_size) + packed
