"""Sounds and pictures as the encoders take them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from omnirt.errors import InvalidRequestError
from omnirt.models.common.multimodal import FeatureCache, content_key, whisper_filters

SAMPLE_RATE = 16000
HOP = 160
_FFT = 400
_FRAMES_AT_ONCE = 6000
# In rows of a prompt. The checkpoint allows 12,544 for a picture, which fill a fifth of the context.
_PICTURE_ROWS, _DETAILED_ROWS = 1280, 4096
_FRAME_ROWS = (128, 768)
_VIDEO_ROWS = 8192  # With ten minutes of sound, a video then fits in a context of 16,384.
_MOST_ASPECT = 200


class Feature(NamedTuple):
    data: Tensor
    key: bytes


class Features:
    def __init__(self, thinker_config: Any, preprocessing: Mapping[str, Any]) -> None:
        bins, vision = thinker_config.audio_config.num_mel_bins, thinker_config.vision_config
        self._filters = whisper_filters(bins)
        self.cell: int = vision.patch_size * vision.spatial_merge_size  # pixels a side that make one row
        size = preprocessing.get("size") or {}
        self._least_pixels: int = preprocessing.get("min_pixels") or size.get("shortest_edge") or 1
        most: int = preprocessing.get("max_pixels") or size.get("longest_edge") or _DETAILED_ROWS * self.cell**2
        self.most_rows = min(_DETAILED_ROWS, most // self.cell**2)
        self._derived = FeatureCache()

    def mel(self, samples: NDArray[np.float32]) -> Feature:
        """Whisper's log-mel, [bins, frames], of the whole clip however long."""
        return self._once(samples, "mel", lambda: self._log_mel(torch.tensor(samples)))

    def picture(self, pixels: NDArray[np.uint8], detailed: bool) -> Feature:
        """[height, width, 3] uint8, in whole cells."""
        rows = self.most_rows if detailed else min(self.most_rows, _PICTURE_ROWS)
        return self._resized(pixels, self._least_pixels, rows * self.cell**2)

    def frame(self, pixels: NDArray[np.uint8], groups: int) -> Feature:
        """Of a video whose frames are encoded in so many `groups`. The more there are, the smaller each is."""
        least, most = (min(self.most_rows, rows) for rows in _FRAME_ROWS)
        most = max(least, min(most, _VIDEO_ROWS // groups))
        return self._resized(pixels, least * self.cell**2, most * self.cell**2)

    def _resized(self, pixels: NDArray[np.uint8], least: int, most: int) -> Feature:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        height, width, _ = pixels.shape
        if max(height, width) > _MOST_ASPECT * min(height, width):
            cause = f"a picture of {width}x{height} is more than {_MOST_ASPECT} times as long as it is broad"
            raise InvalidRequestError(cause, "messages")
        height, width = smart_resize(height, width, self.cell, least, most)

        def resize() -> Tensor:
            return torch.from_numpy(np.array(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC)))

        return self._once(pixels, (height, width), resize)

    def _log_mel(self, samples: Tensor) -> Tensor:
        samples = F.pad(samples, (0, max(0, _FFT - len(samples))))
        frames, window = len(samples) // HOP, torch.hann_window(_FFT)
        padded = F.pad(samples[None], (_FFT // 2, _FFT // 2), "reflect")[0]
        mel = torch.empty(len(self._filters), frames)
        for first in range(0, frames, _FRAMES_AT_ONCE):
            end = min(frames, first + _FRAMES_AT_ONCE)
            part = padded[first * HOP : (end - 1) * HOP + _FFT]
            spectrum = torch.stft(part, _FFT, HOP, window=window, center=False, return_complex=True)
            mel[:, first:end] = self._filters @ spectrum.abs().square()
        mel.clamp_(min=1e-10).log10_()
        return mel.clamp_(min=float(mel.max()) - 8).add_(4).div_(4)

    def _once(self, source: NDArray[Any], kind: object, make: Callable[[], Tensor]) -> Feature:
        return self._derived.once(kind, [source], lambda: Feature(data := make(), content_key(data)))
