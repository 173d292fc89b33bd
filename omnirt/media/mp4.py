"""Writes frames and audio as an MP4 that a browser can play while it loads."""

from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, Interpolation, VideoReformatter
from numpy.typing import NDArray

from omnirt.errors import EngineError

# With AVX-512, x264's rate control otherwise depends on unwritten memory, and the same frames give different files.
_X264 = {"crf": "18", "preset": "veryfast", "x264-params": "cpu-independent=1"}
_AAC_BIT_RATE = 192_000
_KEYFRAME_S = 2  # A player seeks to a keyframe, and decodes from there.
# The scaler's fast path rounds down, which darkens and tints the image.
_EXACT = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INP


class Mp4Writer:
    """Writes H.264 and, with a `sample_rate`, stereo AAC of the same length. Use it from one thread at a time."""

    def __init__(self, path: Path, width: int, height: int, fps: float, sample_rate: int = 0) -> None:
        self.frames = 0
        self._rate, self._sample_rate = Fraction(fps).limit_denominator(1001), sample_rate
        self._samples: NDArray[np.float32] = np.zeros((2, 0), np.float32)
        self._samples_encoded = 0  # samples encoded
        self._reformatter = VideoReformatter()
        self._container = av.open(f"file:{path}", "w", "mp4", options={"movflags": "+faststart"})
        self._video: Any = self._container.add_stream("libx264", self._rate, _X264)
        codec = self._video.codec_context
        codec.width, codec.height, codec.gop_size = width, height, round(_KEYFRAME_S * fps)
        codec.pix_fmt = "yuv444p" if width % 2 or height % 2 else "yuv420p"
        # Untagged, a player guesses the matrix from the frame size.
        codec.colorspace, codec.color_range = Colorspace.ITU709, ColorRange.MPEG
        codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        self._audio: Any = None
        if sample_rate:
            self._audio = self._container.add_stream("aac", sample_rate, layout="stereo", bit_rate=_AAC_BIT_RATE)

    def set_audio(self, samples: NDArray[np.float32]) -> None:
        """Set the whole track, [1 or 2 channels, samples], before the first frame. It is cut or padded to fit."""
        if not np.isfinite(samples).all():
            raise EngineError("the model's audio is not finite; try another --dtype")
        self._samples = np.broadcast_to(samples.clip(-1, 1), (2, samples.shape[1]))

    def write(self, frames: NDArray[np.uint8]) -> None:
        """Encode [frames, height, width, 3] RGB."""
        for pixels in frames:
            if pixels.shape != (shape := (self._video.height, self._video.width, 3)):
                raise EngineError(f"the model made a frame of shape {pixels.shape}, and not {shape}")
            frame = self._reformatter.reformat(
                av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24"),
                format=self._video.pix_fmt,
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
                interpolation=_EXACT,
            )
            frame.pts, frame.time_base = self.frames, 1 / self._rate
            self._container.mux(self._video.encode(frame))
            self.frames += 1
            if self._audio:
                self._encode_audio()

    def finish(self) -> None:
        for stream in filter(None, (self._video, self._audio)):
            self._container.mux(stream.encode(None))
        self._container.close()

    def close(self) -> None:
        """Release the file, which is unplayable unless `finish` was called."""
        with suppress(av.FFmpegError):
            self._container.close()

    def _encode_audio(self) -> None:
        """Encode the audio up to the end of the last frame written."""
        end = round(self.frames * self._sample_rate / self._rate)
        available, samples = (
            self._samples[:, self._samples_encoded : end],
            np.zeros((2, end - self._samples_encoded), np.float32),
        )
        samples[:, : available.shape[1]] = available
        frame = av.AudioFrame.from_ndarray(samples, "fltp", "stereo")
        frame.pts, frame.sample_rate, frame.time_base = (
            self._samples_encoded,
            self._sample_rate,
            Fraction(1, self._sample_rate),
        )
        self._container.mux(self._audio.encode(frame))
        self._samples_encoded = end
