"""What the text encoder reads of an order: labelled pictures and timed pairs of frames, then the prompt."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch.nn.functional as F
from msgspec import Struct
from torch import Tensor

from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.minimax_h3.inputs import FPS, H3Inputs
from omnirt.models.minimax_h3.settings import settings

MOST_TOKENS = 8192  # of the prompt itself
# What the makers add to Qwen's tokenizer for prompts: dialogue, speech that is cut off, lyrics and captions.
TAGS = ("<d>", "</d>", "<|cutoff|>", "<|lyrics_start|>", "<|lyrics_end|>", "<|caption_start|>", "<|caption_end|>")
_LOOKS_A_SECOND = 2
_FILES = ("processor/preprocessor_config.json", "processor/video_preprocessor_config.json")


class Sight(NamedTuple):
    """One run of the vision tower."""

    frames: Tensor  # [1 or 2, height, width, 3] uint8
    height: int  # at which it is seen
    width: int

    def pixels(self) -> Tensor:
        if self.frames.shape[1:3] == (size := (self.height, self.width)):
            return self.frames.contiguous()
        # On bytes, as torchvision calls it; PIL's rounds a few pixels otherwise.
        resized = F.interpolate(self.frames.permute(0, 3, 1, 2), size, mode="bicubic", antialias=True)
        return resized.permute(0, 2, 3, 1).contiguous()


class _Pixels(Struct):
    shortest_edge: int  # in all, despite the names
    longest_edge: int


class _Preprocessing(Struct):
    size: _Pixels
    patch_size: int = 16
    merge_size: int = 2
    temporal_patch_size: int = 2


class Presenter:
    """Stands for Qwen3-VL's processor, which cannot be built without torchvision."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.preprocessing = checkpoint.json(_FILES[0])
        self._of_pictures, self._of_videos = (settings(checkpoint, name, _Preprocessing) for name in _FILES)
        self.cell = self._of_pictures.patch_size * self._of_pictures.merge_size  # pixels a side that make one row

    def parts(self, order: H3Inputs) -> Iterator[str | Sight]:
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

        (_, height, width, _), pixels = frames.shape, self._of_pictures.size
        return Sight(frames, *smart_resize(height, width, self.cell, pixels.shortest_edge, pixels.longest_edge))

    def _video(self, frames: Tensor) -> Iterator[str | Sight]:
        from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize

        looks, together = frames[:: FPS // _LOOKS_A_SECOND], self._of_videos.temporal_patch_size
        (count, height, width, _), pixels = looks.shape, self._of_videos.size
        size = smart_resize(count, height, width, together, self.cell, pixels.shortest_edge, pixels.longest_edge)
        for first in range(0, len(looks), together):
            group = looks[first : first + together]
            yield f"<{(first + (len(group) - 1) / 2) / _LOOKS_A_SECOND:.1f} seconds>"
            yield Sight(group, *size)
