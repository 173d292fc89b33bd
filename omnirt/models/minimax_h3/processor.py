"""Lays out a request for the text encoder: labelled images, timestamped pairs of video frames, then the prompt."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch.nn.functional as F
from msgspec import Struct
from torch import Tensor

from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.minimax_h3.inputs import FPS, H3Inputs

MAX_PROMPT_TOKENS = 8192  # not counting images and their labels
# The tokens that MiniMax adds to Qwen's for use in prompts: dialogue, interrupted speech, lyrics and captions.
TAGS = ("<d>", "</d>", "<|cutoff|>", "<|lyrics_start|>", "<|lyrics_end|>", "<|caption_start|>", "<|caption_end|>")
_SAMPLED_FPS = 2  # of a reference video
_IMAGE_CONFIG, _VIDEO_CONFIG = "processor/preprocessor_config.json", "processor/video_preprocessor_config.json"


class VisionSegment(NamedTuple):
    """An image or a pair of video frames: the input of one run of the vision tower."""

    frames: Tensor  # [1 or 2, height, width, 3] uint8
    height: int  # after resizing
    width: int

    def pixels(self) -> Tensor:
        size = self.height, self.width
        if self.frames.shape[1:3] == size:
            return self.frames.contiguous()
        # Resize as uint8, as torchvision does. PIL rounds a few pixels differently.
        resized = F.interpolate(self.frames.permute(0, 3, 1, 2), size, mode="bicubic", antialias=True)
        return resized.permute(0, 2, 3, 1).contiguous()


class _PixelRange(Struct):
    shortest_edge: int  # Despite their names, both count pixels in total.
    longest_edge: int


class _PreprocessorConfig(Struct):
    size: _PixelRange
    patch_size: int = 16
    merge_size: int = 2
    temporal_patch_size: int = 2


class H3Processor:
    """Replaces Qwen3-VL's processor, which cannot be built without torchvision."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.preprocessor_config = checkpoint.json(_IMAGE_CONFIG)
        self._image = checkpoint.struct(_IMAGE_CONFIG, _PreprocessorConfig)
        self._video = checkpoint.struct(_VIDEO_CONFIG, _PreprocessorConfig)
        self.token_side = self._image.patch_size * self._image.merge_size  # in pixels

    def segments(self, inputs: H3Inputs) -> Iterator[str | VisionSegment]:
        """Yield the encoder's input in order. Each string is tokenized separately."""
        counts: Counter[str] = Counter()

        def label(kind: str) -> str:
            counts[kind] += 1
            return f"<{kind} {counts[kind]}>: "

        for keyframe in inputs.keyframes:
            yield from (label("Picture"), self._image_segment(keyframe.pixels[None]))
        for reference in inputs.references:
            if reference.audio is not None:
                yield label("Audio")
            if reference.frames is not None and reference.kind == "image":
                yield from (label("Picture"), self._image_segment(reference.frames))
            elif reference.frames is not None:
                yield from (label("Video"), *self._video_segments(reference.frames))
        yield inputs.prompt

    def _image_segment(self, frames: Tensor) -> VisionSegment:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        pixels = self._image.size.shortest_edge, self._image.size.longest_edge
        return VisionSegment(frames, *smart_resize(frames.shape[1], frames.shape[2], self.token_side, *pixels))

    def _video_segments(self, frames: Tensor) -> Iterator[str | VisionSegment]:
        from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize

        sampled, group_size = frames[:: FPS // _SAMPLED_FPS], self._video.temporal_patch_size
        count, height, width, _ = sampled.shape
        pixels = self._video.size.shortest_edge, self._video.size.longest_edge
        size = smart_resize(count, height, width, group_size, self.token_side, *pixels)
        for start in range(0, count, group_size):
            group = sampled[start : start + group_size]
            yield f"<{(start + (len(group) - 1) / 2) / _SAMPLED_FPS:.1f} seconds>"
            yield VisionSegment(group, *size)
