"""The thinker as a stage: its sizes, how to load it, and its prompt for a chat."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from omnirt.core.scheduler import SchedulerConfig
from omnirt.errors import InvalidRequestError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.loader.weights import Weights
from omnirt.models.causal_lm.spec import CausalLMSpec
from omnirt.models.common.multimodal import VideoInput, check_audio_fits, gather_videos, texts_around_media
from omnirt.models.qwen3_omni.encoders import AudioEncoder, vision_encoder
from omnirt.models.qwen3_omni.features import HOP, SAMPLE_RATE, Features
from omnirt.models.qwen3_omni.prompt import Block, Blocks, lay_out
from omnirt.models.qwen3_omni.taps import KEPT_ROWS
from omnirt.models.qwen3_omni.thinker import Thinker, ThinkerDecoder
from omnirt.protocol.inputs import AudioInput, ChatInput, ImageInput
from omnirt.protocol.stage import Append, MultiModalItem, Update
from omnirt.runner.interfaces import EncoderSteps
from omnirt.text.chat_template import Trusted

IMAGE_EDGE = 4096
_MAX_TOKENS = 2048  # vLLM-Omni's. A greedy answer that loops would otherwise fill the context.


class ThinkerSpec(CausalLMSpec):
    name = "thinker"
    _head = "thinker.lm_head"
    _model_class = Thinker

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._whole: Any = checkpoint.config
        self._thinker = self._whole.thinker_config
        super().__init__(checkpoint, self._thinker.text_config)
        self._preprocessing = checkpoint.json("preprocessor_config.json")
        self.image_edge = IMAGE_EDGE

    def default_sampling(self) -> dict[str, Any]:
        stated = self._generation.get("thinker_max_new_tokens") or self._generation.get("max_new_tokens")
        return {"temperature": 0.0, "max_tokens": stated or _MAX_TOKENS} | super().default_sampling()

    def default_effort(self, chat: ChatInput) -> None:
        """The checkpoint that speaks does not think, and its makers leave the template's switch unset."""

    def end_tokens(self) -> set[int]:
        return super().end_tokens() | {self._whole.im_end_token_id}

    def _parameters(self) -> int:
        return self.checkpoint.parameter_counts("thinker.").total()

    def working_bytes(self, dtype: torch.dtype, requests: int, rows: int) -> int:
        text, vision, cells = self._config, self._thinker.vision_config, self._features.most_rows
        experts: int = text.num_experts_per_tok * (text.hidden_size + 3 * text.moe_intermediate_size)
        per_cell: int = vision.spatial_merge_size**2 * (8 * vision.hidden_size + 2 * vision.intermediate_size)
        encoded: int = (1 + len(vision.deepstack_visual_indexes)) * text.hidden_size
        kept: int = KEPT_ROWS * text.hidden_size
        own = rows * (experts + encoded) + cells * (per_cell + Thinker.encode_batch * encoded) + kept
        return super().working_bytes(dtype, requests, rows) + own * dtype.itemsize

    def profile_inputs(self, scheduler_config: SchedulerConfig) -> list[Update]:
        side = int(min(self._features.most_rows, scheduler_config.max_model_len // 2) ** 0.5) * self._features.cell
        return [
            self._prompt_of(ImageInput(np.zeros((side, side, 3), np.uint8), True)),
            *super().profile_inputs(scheduler_config)[1:],
        ]

    def warm_up_input(self) -> Append:
        picture = ImageInput(np.zeros((1, 1, 3), np.uint8))
        return self._prompt_of(AudioInput(np.zeros(SAMPLE_RATE + HOP, np.float32)), picture)

    def pieces(self, chat: ChatInput) -> list[list[int] | Block]:
        """The prompt: tokens, and between each two lists of them a sound, a picture or a video."""
        turns = [gather_videos(turn.parts) for turn in chat.messages]
        media = [part for parts in turns for part in parts if not isinstance(part, str)]
        first, *rest = texts_around_media(self, chat, [_content(parts) for parts in turns])
        self._check_sounds(media)
        pieces: list[list[int] | Block] = [self.tokenize(first, []).token_ids]
        rows = 0
        for part, after in zip(media, rest, strict=True):
            pieces += [block := self._blocks.of(part), self.tokenize(after, []).token_ids]
            # At once, since a small file may hold frames that take a hundred megabytes when they are resized.
            if (rows := rows + sum(run.media.length for run in block)) > self.max_context:
                cause = f"the media take at least {rows} tokens, and the model's context is {self.max_context}"
                raise InvalidRequestError(f"{cause}; send fewer", "messages", "context_length_exceeded")
        return pieces

    def _check_sounds(self, media: Sequence[AudioInput | ImageInput | VideoInput]) -> None:
        sounds = [part.sound if isinstance(part, VideoInput) else part for part in media]
        rows = sum(
            self._blocks.sound_rows(len(sound.samples) // HOP) for sound in sounds if isinstance(sound, AudioInput)
        )
        check_audio_fits(rows, self.max_context)

    def _prompt_of(self, *parts: AudioInput | ImageInput) -> Append:
        return Append(lay_out([*map(self._blocks.of, parts), [0]]))

    @cached_property
    def _features(self) -> Features:
        return Features(self._thinker, self._preprocessing)

    @cached_property
    def _blocks(self) -> Blocks:
        return Blocks(self._thinker, self._features)

    def _load_decoder(self, weights: Weights) -> ThinkerDecoder:
        return ThinkerDecoder(self._whole, weights, self._group, self.int8)

    def _load_encoder(self, weights: Weights) -> Callable[[MultiModalItem], EncoderSteps]:
        hear = AudioEncoder(self._thinker.audio_config, weights)
        see = vision_encoder(self._thinker.vision_config, weights, self._preprocessing)

        def encode(media: MultiModalItem) -> EncoderSteps:
            if media.data.dtype is torch.uint8:
                return (yield from see.in_parts(media.data))
            return (yield from hear.in_parts(media.data, media.metadata["chunk"])).narrow(
                0, media.metadata["skip"], media.length
            )

        return encode


def _content(parts: Sequence[str | AudioInput | ImageInput | VideoInput]) -> list[str | None]:
    pieces: list[str | None] = []
    for before, part in zip([None, *parts], parts, strict=False):
        if isinstance(part, str):
            pieces.append("\n" * isinstance(before, str) + part)
            continue
        heard = isinstance(part, AudioInput) or (isinstance(part, VideoInput) and part.sound)
        inner = [Trusted("<|audio_start|>"), None, Trusted("<|audio_end|>")] if heard else [None]
        pieces += (
            inner if isinstance(part, AudioInput) else [Trusted("<|vision_start|>"), *inner, Trusted("<|vision_end|>")]
        )
    return pieces
