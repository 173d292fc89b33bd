"""Builds image, video and audio files."""

import io
from dataclasses import dataclass
from fractions import Fraction

import av
import numpy as np
from PIL import Image


def solid_image(colour, **options):
    Image.new("RGB", (320, 240), colour).save(buffer := io.BytesIO(), **{"format": "PNG", **options})
    return buffer.getvalue()


def video(colour, seconds, pcm=None):
    with av.open(buffer := io.BytesIO(), "w", "mp4") as file:
        stream = file.add_stream("mpeg4", 10, width=160, height=120)
        if pcm:
            sound = file.add_stream("aac", 24000, layout="mono")
            frame = av.AudioFrame.from_ndarray(np.frombuffer(pcm, "<i2")[None], "s16", "mono")
            frame.sample_rate = 24000
            file.mux([*sound.encode(frame), *sound.encode()])
        for _ in range(10 * seconds):
            file.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", (160, 120), colour))))
        file.mux(stream.encode())
    return buffer.getvalue()


def pattern(index, size=(320, 256)):
    """Return a frame with red at the top left, and two greys that encode `index`."""
    width, height = size
    pixels = np.empty((height, width, 3), np.uint8)
    pixels[:, : width // 2], pixels[:, width // 2 :] = 20 + 7 * (index // 32), 20 + 7 * (index % 32)
    pixels[: height // 3, : width // 2] = (200, 40, 40)
    return pixels


def frame_indices(frames):
    """Read back the index of each `pattern` frame."""
    _, height, width, _ = frames.shape
    greys = np.asarray(frames)[:, height * 3 // 4, [width // 4, width * 3 // 4], 1]
    return (np.round((greys - 20.0) / 7).astype(int) @ [32, 1]).tolist()


def tones(seconds, rate=32_000, pitches=(440, 660)):
    """Return a sine of one pitch on each channel; 0 is silence."""
    return (0.4 * np.sin(2 * np.pi * np.outer(pitches, np.arange(round(seconds * rate)) / rate))).astype(np.float32)


@dataclass
class AudioTrack:
    samples: np.ndarray  # [channels, samples]
    rate: int = 32_000
    codec: str = "pcm_f32le"
    start_s: float = 0
    gap: tuple[float, float] = (0, 0)  # the seconds between which no packets are written
    damage: bool = False

    def add_to(self, file):
        layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(self.samples)]
        stream = file.add_stream(self.codec, self.rate, layout=layout)
        packets = []
        for at in range(0, self.samples.shape[1], 1000):
            frame = av.AudioFrame.from_ndarray(self.samples[:, at : at + 1000].copy(), "fltp", layout)
            frame.sample_rate, frame.time_base = self.rate, Fraction(1, self.rate)
            frame.pts = at + round(self.start_s * self.rate)
            packets += stream.encode(frame)
        packets += stream.encode()
        for packet in packets[4:] if self.damage else ():
            packet.update(b"\xff" * packet.size)
        return [packet for packet in packets if not self.gap[0] <= packet.pts * packet.time_base < self.gap[1]]

    def save(self, path):
        with av.open(path, "w") as file:
            file.mux(self.add_to(file))
        return path


def clip(path, ticks=range(48), rate=24, *, draw=pattern, sound=None, codec="libx264", turn=None, **settings):
    """Write a video with a frame at each of `ticks`, in units of 1 / `rate`. `path`'s suffix picks the format."""
    with av.open(path, "w") as file:
        height, width, _ = draw(0).shape
        options = {"preset": "ultrafast", "crf": "10", "bf": "2"} if codec == "libx264" else {}
        stream = file.add_stream(codec, rate, options, width=width, height=height)
        for name, value in ({"gop_size": 20, "bit_rate": 2_000_000} | settings).items():
            setattr(stream.codec_context, name, value)
        if turn:
            stream.set_display_rotation(*turn)
        packets = sound.add_to(file) if sound else []
        for index, tick in enumerate(ticks):
            pixels = np.ascontiguousarray(draw(index))
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24" if pixels.shape[2] == 3 else "rgba")
            frame.pts, frame.time_base = tick, 1 / Fraction(rate)
            packets += stream.encode(frame)
        file.mux(sorted([*packets, *stream.encode()], key=lambda packet: packet.dts * packet.time_base))
    return path
