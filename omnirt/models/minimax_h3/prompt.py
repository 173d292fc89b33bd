"""What the text encoder reads of an order: labelled pictures and timed pairs of frames, then the prompt."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from omnirt.models.checkpoint import Checkpoint
from omnirt.models.minimax_h3.order import FPS, Order

MOST_TOKENS = 8192  # of the prompt itself
_LOOKS_A_SECOND = 2


class Sight(NamedTuple):
    """One run of the vision tower."""

    frames: Tensor  # [1 or 2, height, width, 3] uint8
    height: int  # at which it is seen
    width: int

    def pixels(self) -> Tensor:
        if self.frames.shape[1:3] == (self.height, self.width):
            return self.frames
        size, bicubic = (self.width, self.height), Image.Resampling.BICUBIC
        resized = [Image.fromarray(frame.numpy()).resize(size, bicubic) for frame in self.frames]
        return torch.from_numpy(np.stack(resized))


class Presenter:
    """Stands for Qwen3-VL's processor, which cannot be built without torchvision."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.preprocessing = checkpoint.json("processor/preprocessor_config.json")
        self._of_videos = checkpoint.json("processor/video_preprocessor_config.json")
        self.cell: int = self.preprocessing["patch_size"] * self.preprocessing["merge_size"]  # pixels a side of a row

    def parts(self, order: Order) -> Iterator[str | Sight]:
        """Each string is tokenized alone."""
        counts: Counter[str] = Counter()

        def label(kind: str) -> str:
            counts[kind] += 1
            return f"<{kind} {counts[kind]}>: "

        for keyframe in order.keyframes:
            yield from (label("Picture"), self._picture(keyframe.pixels[None]))
        for reference in order.references:
            if reference.sound is not None:
                yield label("Audio")
            if reference.frames is not None and reference.kind == "image":
                yield from (label("Picture"), self._picture(reference.frames))
            elif reference.frames is not None:
                yield from (label("Video"), *self._video(reference.frames))
        yield order.prompt

    def _picture(self, frames: Tensor) -> Sight:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        return Sight(frames, *smart_resize(*frames.shape[1:3], self.cell, *_pixel_range(self.preprocessing)))

    def _video(self, frames: Tensor) -> Iterator[str | Sight]:
        from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize

        looks, together = frames[:: FPS // _LOOKS_A_SECOND], self._of_videos["temporal_patch_size"]
        size = smart_resize(*looks.shape[:3], together, self.cell, *_pixel_range(self._of_videos))
        for first in range(0, len(looks), together):
            group = looks[first : first + together]
            yield f"<{(first + (len(group) - 1) / 2) / _LOOKS_A_SECOND:.1f} seconds>"
            yield Sight(group, *size)


def _pixel_range(preprocessing: dict[str, Any]) -> tuple[int, int]:
    size = preprocessing.get("size") or {}
    least = preprocessing.get("min_pixels") or size["shortest_edge"]
    return least, preprocessing.get("max_pixels") or size["longest_edge"]
