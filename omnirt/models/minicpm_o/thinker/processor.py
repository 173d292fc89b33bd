"""Turns images and audio into prompt tokens: placeholders, the special tokens around them, and their features."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from omnirt.models.common.mel import HOP_LENGTH
from omnirt.models.common.multimodal import FeatureCache, content_key, is_image, resize_image
from omnirt.models.minicpm_o.config import ImageProcessorConfig, MiniCpmOConfig, Token
from omnirt.models.minicpm_o.mel import FRAMES_PER_TOKEN, SEGMENT_SAMPLES, clip_mel, clip_tokens
from omnirt.protocol.payload import from_payload, to_payload
from omnirt.protocol.stage import MultiModalItem, TokenInputs
from omnirt.text.prompt_tokenizer import PromptTokenizer

_SEGMENT_TOKENS = clip_tokens(SEGMENT_SAMPLES)


class AudioSegment:
    """Up to 30 s of audio. In a video each second is an item of its own, and one encoder pass serves them all."""

    def __init__(self, mel: Tensor) -> None:
        self.mel = mel
        self.embeddings: Tensor | None = None


class AudioSlice(Struct, frozen=True):
    """An audio item's metadata: where its tokens lie in their segment."""

    start: int
    segment: AudioSegment | None = None  # set in the worker, by `link_audio_segments`


def link_audio_segments(inputs: TokenInputs) -> TokenInputs:
    """Give the audio items of each segment one shared `AudioSegment`, as `Thinker.encode` needs."""
    media, segment = [], None
    for item in inputs.media:
        if not is_image(item):
            start = from_payload(item.metadata, AudioSlice).start
            segment = segment if start else AudioSegment(item.data)
            item = replace(item, metadata=to_payload(AudioSlice(start, segment)))
        media.append(item)
    return TokenInputs(inputs.token_ids, media)


def concat_inputs(*parts: TokenInputs | Sequence[int]) -> TokenInputs:
    token_ids: list[int] = []
    media: list[MultiModalItem] = []
    for part in parts:
        inputs = part if isinstance(part, TokenInputs) else TokenInputs(list(part))
        media += [replace(item, offset=len(token_ids) + item.offset) for item in inputs.media]
        token_ids += inputs.token_ids
    return TokenInputs(token_ids, media)


class MiniCpmOProcessor:
    """Builds the tokens of each kind of media. Features are cached, since a session renders its history often."""

    def __init__(self, config: MiniCpmOConfig, image_config: ImageProcessorConfig, tokenizer: PromptTokenizer) -> None:
        self._config, self._image_config, self._tokenizer = config, image_config, tokenizer
        self._cache = FeatureCache()

    def frame(self, pixels: NDArray[np.uint8]) -> TokenInputs:
        """A frame of a video or of a session: the overview, without slices."""
        return self._cache.get_or_compute("frame", [pixels], lambda: self._overview(pixels))

    def image(self, pixels: NDArray[np.uint8], number: int) -> TokenInputs:
        """A still image: its number in the chat, its overview and its slices."""
        digits = self._tokenizer.encode([str(number)])
        image_id = [Token.IMAGE_ID, *digits, Token.END_IMAGE_ID] if self._image_config.use_image_id else []
        slices = self._cache.get_or_compute("slices", [pixels], lambda: self._slices(pixels))
        return concat_inputs(image_id, self.frame(pixels), slices)

    def audio(self, clips: Sequence[NDArray[np.float32]]) -> list[TokenInputs]:
        """The clips of one message. They are encoded as one recording, and each gets its share of the tokens."""
        bounds = np.cumsum([0, *(clip_tokens(len(clip)) for clip in clips)]).tolist()
        tokens = bounds[-1]
        segments = self._cache.get_or_compute("mel", clips, lambda: self._segments(clips, tokens)) if tokens else []
        return [
            concat_inputs([Token.AUDIO_START], *_audio_items(segments, start, end), [Token.AUDIO_END])
            for start, end in pairwise(bounds)
        ]

    def duplex_prefix(self, instructions: str, voice: NDArray[np.float32] | None) -> TokenInputs:
        """The system message before a session's first unit."""
        system = self._tokenizer.format("<|im_start|>system\n{}", instructions)
        if voice is None:
            return concat_inputs(self._tokenizer.encode(system), [Token.IM_END])
        return concat_inputs(self._tokenizer.encode([*system, "\n"]), *self.audio([voice]), [Token.IM_END])

    def _overview(self, pixels: NDArray[np.uint8]) -> TokenInputs:
        size = best_resize(pixels.shape[1], pixels.shape[0], self._image_config)
        return self._image_item(Token.IMAGE, resize_image(pixels, *size), Token.END_IMAGE)

    def _slices(self, pixels: NDArray[np.uint8]) -> TokenInputs:
        parts: list[TokenInputs | list[int]] = []
        for row in slice_image(pixels, self._image_config):
            if parts:
                parts.append(self._tokenizer.encode(["\n"]))
            parts += [self._image_item(Token.SLICE, each, Token.END_SLICE) for each in row]
        return concat_inputs(*parts)

    def _image_item(self, start_token: int, pixels: Tensor, end_token: int) -> TokenInputs:
        length = self._config.query_num
        item = MultiModalItem(pixels, content_key(pixels), offset=1, length=length)
        return TokenInputs([start_token, *[Token.PLACEHOLDER] * length, end_token], [item])

    def _segments(self, clips: Sequence[NDArray[np.float32]], tokens: int) -> list[tuple[Tensor, bytes]]:
        """The mel and the content key of each 30 s."""
        samples = np.concatenate(clips)
        if clip_tokens(len(samples)) < tokens:  # Each clip's frames are rounded up.
            samples = np.pad(samples, (0, tokens * FRAMES_PER_TOKEN * HOP_LENGTH - len(samples)))
        bins = self._config.audio_config.num_mel_bins
        mels = [clip_mel(samples[at : at + SEGMENT_SAMPLES], bins) for at in range(0, len(samples), SEGMENT_SAMPLES)]
        return [(mel, content_key(mel)) for mel in mels]


def _audio_items(segments: Sequence[tuple[Tensor, bytes]], first: int, end: int) -> list[TokenInputs]:
    """Tokens `first` to `end`, as one item for each segment that they lie in. A segment's first item has its mel."""
    items = []
    while first < end:
        index, start = divmod(first, _SEGMENT_TOKENS)
        mel, key = segments[index]
        length, metadata = min(end - first, _SEGMENT_TOKENS - start), to_payload(AudioSlice(start))
        item = MultiModalItem(mel[:, :0] if start else mel, key + start.to_bytes(2), length=length, metadata=metadata)
        items.append(TokenInputs([Token.PLACEHOLDER] * length, [item]))
        first += length
    return items


def slice_grid(width: int, height: int, config: ImageProcessorConfig) -> tuple[int, int]:
    """The columns and rows of slices for an image; (0, 0) if the overview shows all its detail."""
    limit = config.max_slice_nums if config.slice_mode else 1
    count = min(math.ceil(width * height / config.scale_resolution**2), limit)
    if count == 1:
        return 0, 0
    counts = [each for each in (count - 1, count, count + 1) if 1 < each <= limit]
    grids = [(columns, each // columns) for each in counts for columns in range(1, each + 1) if not each % columns]
    return min(grids, key=lambda grid: abs(math.log(width / height) - math.log(grid[0] / grid[1])))


def best_resize(width: float, height: float, config: ImageProcessorConfig) -> tuple[int, int]:
    """A size in whole patches with the same aspect, and about the area that the vision encoder was trained on."""
    aspect, patch = width / height, config.patch_size
    height = max(1, int(config.scale_resolution / math.sqrt(aspect)))
    return _nearest_multiple(int(height * aspect), patch), _nearest_multiple(height, patch)


def slice_image(pixels: NDArray[np.uint8], config: ImageProcessorConfig) -> list[list[Tensor]]:
    """The rows of an image's slices, each [height, width, 3] uint8."""
    height, width, _ = pixels.shape
    columns, rows = slice_grid(width, height, config)
    if not rows:
        return []
    width, height = best_resize(
        _nearest_multiple(width, columns) / columns, _nearest_multiple(height, rows) / rows, config
    )
    resized = resize_image(pixels, columns * width, rows * height)
    return [
        [each.clone(memory_format=torch.contiguous_format) for each in row.split(width, 1)]
        for row in resized.split(height)
    ]


def _nearest_multiple(length: int, step: int) -> int:
    return max(1, round(length / step)) * step
