"""Turns a chat's media into encoder inputs and placeholder tokens, and builds the thinker's and talker's prompts."""

import math
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from omnirt.errors import InvalidRequestError
from omnirt.models.common.mel import N_FFT, log_mel, normalize_mel
from omnirt.models.common.multimodal import FeatureCache, VideoInput, content_key, resize_image
from omnirt.models.qwen3_omni.mrope import MediaMetadata
from omnirt.protocol.inputs import AudioInput, ImageInput
from omnirt.protocol.payload import to_payload
from omnirt.protocol.stage import MultiModalItem, TokenInputs

MEL_FRAMES_PER_TOKEN = 8  # the audio encoder has three convolutions of stride 2
# The checkpoint allows 12,544 tokens for an image, which would fill a fifth of the context.
_MAX_IMAGE_TOKENS, _MAX_DETAILED_IMAGE_TOKENS = 1280, 4096
_MIN_FRAME_TOKENS, _MAX_FRAME_TOKENS = 128, 768
_MAX_VIDEO_TOKENS = 8192  # With ten minutes of audio, a video then fits in a context of 16,384.
_MAX_ASPECT_RATIO = 200


@dataclass(frozen=True, slots=True)
class Placeholder:
    """A run of placeholder tokens that one encoder call fills. Its positions count from the start of its media."""

    token_id: int
    item: MultiModalItem
    metadata: MediaMetadata


PromptPart = list[int] | list[Placeholder]
"""Text tokens, or one audio clip, image or video."""


class MultiModalProcessor:
    """Extracts features on the host. Each audio window or group of frames is one item: attention stays within it."""

    def __init__(self, thinker_config: Any, preprocessing: Mapping[str, Any]) -> None:
        self._config = thinker_config
        audio, vision = thinker_config.audio_config, thinker_config.vision_config
        self._chunk_frames: int = 2 * audio.n_window
        self._window_frames: int = audio.n_window_infer // self._chunk_frames * self._chunk_frames
        self.token_side: int = vision.patch_size * vision.spatial_merge_size  # a token covers a square of pixels
        size, area = preprocessing.get("size") or {}, self.token_side**2
        self._min_pixels: int = preprocessing.get("min_pixels") or size.get("shortest_edge") or 1
        max_pixels = preprocessing.get("max_pixels") or size.get("longest_edge") or _MAX_DETAILED_IMAGE_TOKENS * area
        self.max_image_tokens: int = min(_MAX_DETAILED_IMAGE_TOKENS, max_pixels // area)
        self._cache = FeatureCache()

    def num_audio_tokens(self, mel_frames: int) -> int:
        chunks, rest = divmod(mel_frames, self._chunk_frames)
        return chunks * math.ceil(self._chunk_frames / MEL_FRAMES_PER_TOKEN) + math.ceil(rest / MEL_FRAMES_PER_TOKEN)

    def process(self, media: AudioInput | ImageInput | VideoInput) -> list[Placeholder]:
        if isinstance(media, AudioInput):
            return self._process_audio(media, ())
        if isinstance(media, ImageInput):
            tokens = self.max_image_tokens if media.detailed else min(self.max_image_tokens, _MAX_IMAGE_TOKENS)
            pixels, key = self._resize(media.pixels, self._min_pixels, tokens * self.token_side**2)
            return [self._grid_placeholder(self._config.image_token_id, pixels[None], key, 0.0)]
        placeholders = self._process_frames(media.frames)
        if media.audio is None:
            return placeholders
        # Interleave by time. The sort is stable, so frames come before the audio that starts with them.
        placeholders += self._process_audio(media.audio, [math.ceil(_start_time(each)) for each in placeholders])
        return sorted(placeholders, key=_start_time)

    def _process_audio(self, audio: AudioInput, cuts: Sequence[int]) -> list[Placeholder]:
        """Split the audio at each encoder window, and at the token indices `cuts`, where video frames go."""

        def extract() -> tuple[Tensor, bytes]:
            samples = F.pad(torch.tensor(audio.samples), (0, max(0, N_FFT - len(audio.samples))))
            mel = normalize_mel(log_mel(samples, self._config.audio_config.num_mel_bins))
            return mel, content_key(mel)

        mel, key = self._cache.get_or_compute("mel", [audio.samples], extract)
        placeholders, chunk_frames = [], min(self._chunk_frames, mel.shape[1])
        for frame in range(0, mel.shape[1], self._window_frames):
            window = mel[:, frame : frame + self._window_frames]
            start, end = self.num_audio_tokens(frame), self.num_audio_tokens(frame + window.shape[1])
            for first, last in pairwise(sorted({start, end, *(cut for cut in cuts if start < cut < end)})):
                item = MultiModalItem(window, key + first.to_bytes(8), length=last - first)
                metadata = MediaMetadata(_linear_positions(first, last), first - start, chunk_frames)
                placeholders.append(Placeholder(self._config.audio_token_id, item, metadata))
        return placeholders

    def _process_frames(self, frames: Sequence[ImageInput]) -> list[Placeholder]:
        """The more frames a video has, the smaller each one is made. The last frame repeats to fill its group."""
        group_size = self._config.vision_config.temporal_patch_size
        starts = range(0, len(frames), group_size)
        min_tokens = min(self.max_image_tokens, _MIN_FRAME_TOKENS)
        max_tokens = max(min_tokens, min(self.max_image_tokens, _MAX_FRAME_TOKENS, _MAX_VIDEO_TOKENS // len(starts)))
        placeholders, area = [], self.token_side**2
        for first in starts:
            group = [frames[min(first + n, len(frames) - 1)] for n in range(group_size)]
            resized = [self._resize(frame.pixels, min_tokens * area, max_tokens * area) for frame in group]
            time = (group[0].time or 0.0) * self._config.position_id_per_seconds
            pixels = torch.stack([pixels for pixels, _ in resized])
            key = b"".join(key for _, key in resized) + array("d", [time]).tobytes()
            placeholders.append(self._grid_placeholder(self._config.video_token_id, pixels, key, time))
        return placeholders

    def _resize(self, pixels: NDArray[np.uint8], min_pixels: int, max_pixels: int) -> tuple[Tensor, bytes]:
        """Return [height, width, 3] uint8 that covers whole tokens, and its content key."""
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        height, width, _ = pixels.shape
        if max(height, width) > _MAX_ASPECT_RATIO * min(height, width):
            cause = f"an image of {width}x{height} is more than {_MAX_ASPECT_RATIO} times as long as it is wide"
            raise InvalidRequestError(cause, "messages")
        height, width = smart_resize(height, width, self.token_side, min_pixels, max_pixels)

        def resize() -> tuple[Tensor, bytes]:
            data = resize_image(pixels, width, height)
            return data, content_key(data)

        return self._cache.get_or_compute((height, width), [pixels], resize)

    def _grid_placeholder(self, token_id: int, pixels: Tensor, key: bytes, time: float) -> Placeholder:
        height, width = (size // self.token_side for size in pixels.shape[1:3])
        index = torch.arange(height * width)
        positions = torch.stack([torch.full((len(index),), time), index // width, index % width])
        return Placeholder(token_id, MultiModalItem(pixels, key, length=len(index)), MediaMetadata(positions))


def build_prompt(parts: Sequence[PromptPart]) -> TokenInputs:
    """Join the parts and give each item its M-RoPE positions. Each part continues from the largest position so far."""
    token_ids: list[int] = []
    media: list[MultiModalItem] = []
    next_position = 0.0
    for part in parts:
        part_start = next_position
        for each in part:
            if isinstance(each, Placeholder):
                metadata = replace(each.metadata, positions=each.metadata.positions + part_start)
                media.append(replace(each.item, offset=len(token_ids), metadata=to_payload(metadata)))
                token_ids += [each.token_id] * each.item.length
                next_position = max(next_position, float(metadata.positions.max()) + 1)
            else:
                token_ids.append(each)
                next_position += 1
    return TokenInputs(token_ids, media)


def build_speech_prompts(parts: Sequence[PromptPart], im_start: int, user: int) -> tuple[TokenInputs, TokenInputs]:
    """Build the thinker's prompt and the talker's for a spoken answer.

    The talker reads only the user's turns, and takes their media as the thinker's hidden states. So the thinker's
    prompt marks those items for export, and the talker's holds them without data. Hidden states depend on all that
    precedes them, so the key of each of the talker's items covers the thinker's whole prompt up to it.
    """
    thinker_parts: list[PromptPart] = []
    talker_parts: list[PromptPart] = []
    prefix_hash, in_user_turn = blake2b(digest_size=20), False
    for part in parts:
        tokens = [each for each in part if isinstance(each, int)]
        prefix_hash.update(array("q", tokens))
        user_tokens = []
        for token, following in pairwise([*tokens, -1]):
            if token == im_start:
                in_user_turn = following == user
            if in_user_turn:
                user_tokens.append(token)

        placeholders = [each for each in part if isinstance(each, Placeholder)]
        has_soundtrack = len({each.token_id for each in placeholders}) > 1
        exported, empty, offset = [], [], 0
        for each in placeholders:
            exported.append(Placeholder(each.token_id, replace(each.item, export_hidden=in_user_turn), each.metadata))
            prefix_hash.update(each.item.key or b"")
            item = MultiModalItem(torch.empty(0), prefix_hash.digest(), length=each.item.length)
            # As in transformers, the talker numbers the tokens of a video with audio consecutively.
            positions = _linear_positions(offset, offset + item.length) if has_soundtrack else each.metadata.positions
            empty.append(Placeholder(each.token_id, item, MediaMetadata(positions)))
            offset += item.length
        thinker_parts.append(exported or tokens)
        talker_parts.append(empty if empty and in_user_turn else user_tokens)
    return build_prompt(thinker_parts), build_prompt(talker_parts)


def _start_time(placeholder: Placeholder) -> float:
    return float(placeholder.metadata.positions[0, 0])


def _linear_positions(start: int, end: int) -> Tensor:
    return torch.arange(start, end).float().expand(3, -1)
