"""The thinker as a stage: its sizes, how to load it, and its prompt for a chat."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from omnirt.core.scheduler import SchedulerConfig
from omnirt.device.platform import Platform
from omnirt.errors import ConfigError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.loader.weights import Weights
from omnirt.models.causal_lm.spec import CausalLMSpec
from omnirt.models.common.multimodal import VideoInput, check_audio_fits, gather_videos, texts_around_media
from omnirt.models.minicpm_o.config import MiniCpmCheckpoint, Token, read_config
from omnirt.models.minicpm_o.hearing import Hearing
from omnirt.models.minicpm_o.mel import SAMPLE_RATE, clip_rows
from omnirt.models.minicpm_o.prompt import Processor, joined
from omnirt.models.minicpm_o.sight import Sight
from omnirt.models.minicpm_o.slicing import read_preprocessing
from omnirt.models.minicpm_o.thinker import Thinker
from omnirt.protocol.inputs import AudioInput, ChatInput, ImageInput, ReasoningEffort
from omnirt.protocol.stage import Append, TokenInputs, Update

IMAGE_EDGE = 4096
_PARTS = ("llm.", "vpm.", "resampler.", "apm.", "audio_projection_layer.")
_Part = str | AudioInput | ImageInput


class ThinkerSpec(CausalLMSpec):
    name = "thinker"
    image_edge = IMAGE_EDGE
    _prefix, _head = "llm.model.", "llm.lm_head"
    _model_class = Thinker

    def __init__(self, checkpoint: Checkpoint) -> None:
        if not isinstance(checkpoint, MiniCpmCheckpoint):
            checkpoint = MiniCpmCheckpoint(checkpoint.pinned)
        self.config = read_config(checkpoint)
        super().__init__(checkpoint, self.config.thinker())
        self._preprocessing = read_preprocessing(checkpoint)
        if self._preprocessing.patch_size != self.config.vision_config.patch_size:
            raise ConfigError(f"the two configs of {checkpoint.source} differ in patch_size")

    @cached_property
    def processor(self) -> Processor:
        return Processor(self.config, self._preprocessing, self.prompt_tokenizer)

    def tokens(self, trusted: str) -> list[int]:
        """Of a text in which control tokens are meant, and so never of a caller's."""
        return self.prompt_tokenizer.encode(self.prompt_tokenizer.parse(trusted))

    def default_sampling(self) -> dict[str, Any]:
        """Those of the makers' `chat`, which does not read its generation config."""
        return {"temperature": 0.7, "top_k": 100, "top_p": 0.8, "repetition_penalty": 1.02, "max_tokens": 4096}

    def end_tokens(self) -> set[int]:
        return super().end_tokens() | {Token.IM_END, Token.END_OF_TEXT, Token.TTS_EOS}

    def _parameters(self) -> int:
        return self.checkpoint.parameter_counts(_PARTS).total()

    def working_bytes(self, dtype: torch.dtype, requests: int, rows: int) -> int:
        vision, audio, width = self.config.vision_config, self.config.audio_config, self.config.hidden_size
        patches = Thinker.encode_batch * (self._preprocessing.scale_resolution // vision.patch_size) ** 2
        seeing = patches * (8 * vision.hidden_size + 2 * vision.intermediate_size + 5 * width)
        frames = audio.max_source_positions
        hearing = frames * (8 * audio.d_model + 2 * audio.encoder_ffn_dim + 2 * width + frames)
        return super().working_bytes(dtype, requests, rows) + max(seeing, hearing) * dtype.itemsize

    def load(self, platform: Platform, dtype: torch.dtype) -> Thinker:
        thinker, weights = super().load(platform, dtype), Weights(self.checkpoint, platform, dtype)
        assert isinstance(thinker, Thinker)
        thinker.hearing = Hearing(self.config, weights)
        thinker.sight = Sight(self.config, weights, self._preprocessing)
        return thinker

    def warm_up_input(self) -> Append:
        sound, pixels = np.zeros(SAMPLE_RATE, np.float32), np.zeros((1, 1, 3), np.uint8)
        return Append(joined(*self.processor.sounds([sound]), self.processor.frame(pixels)))

    def profile_inputs(self, scheduler_config: SchedulerConfig) -> list[Update]:
        frame = self.processor.frame(np.zeros((1, 1, 3), np.uint8))
        frames = min(Thinker.encode_batch, (scheduler_config.max_model_len - 1) // len(frame.token_ids))
        return [Append(joined(*[frame] * frames, [0])), *super().profile_inputs(scheduler_config)[1:]]

    def default_effort(self, chat: ChatInput) -> ReasoningEffort:
        return "none"  # as in the makers' `chat`

    def prompt(self, chat: ChatInput) -> TokenInputs:
        sounds = [part for turn in chat.messages for part in turn.parts if isinstance(part, AudioInput)]
        check_audio_fits(sum(clip_rows(len(sound.samples)) for sound in sounds), self.max_context)
        messages = [_in_order(turn.parts) for turn in chat.messages]
        # The makers put nothing between the parts of a conversation that has a video with its sound.
        between = "" if any(sound.soundtrack for sound in sounds) else "\n"
        contents = [
            [piece for part in parts for piece in (between, part if isinstance(part, str) else None)][1:]
            for parts in messages
        ]
        arguments = {"use_tts_template": bool(sounds), **chat.template_arguments}
        arguments["use_tts_template"] = chat.voice is not None or arguments["use_tts_template"]
        first, *rest = texts_around_media(self, replace(chat, template_arguments=arguments), contents)
        encode = self.prompt_tokenizer.encode
        after = zip(self._media(messages), map(encode, rest), strict=True)
        return joined(encode(first), *(part for pair in after for part in pair))

    def _media(self, messages: Sequence[Sequence[_Part]]) -> list[TokenInputs]:
        media, pictures = [], 0
        for parts in messages:
            heard = iter(self.processor.sounds([part.samples for part in parts if isinstance(part, AudioInput)]))
            for part in parts:
                if isinstance(part, AudioInput):
                    media.append(next(heard))
                elif isinstance(part, ImageInput) and part.time is not None:
                    media.append(self.processor.frame(part.pixels))
                elif isinstance(part, ImageInput):
                    media.append(self.processor.picture(part.pixels, pictures))
                    pictures += 1
        return media


def _in_order(parts: Sequence[_Part]) -> list[_Part]:
    """A video with sound goes second by second: that second's frames, and then its sound."""
    ordered: list[_Part] = []
    for part in gather_videos(parts):
        if not isinstance(part, VideoInput):
            ordered.append(part)
            continue
        timed: list[tuple[int, _Part]] = [(int(frame.time or 0), frame) for frame in part.frames]
        samples = part.sound.samples if part.sound else np.zeros(0, np.float32)
        for second, at in enumerate(range(0, len(samples), SAMPLE_RATE)):
            if clip_rows(len(clip := samples[at : at + SAMPLE_RATE])):
                timed.append((second, AudioInput(clip)))
        ordered += [each for _, each in sorted(timed, key=lambda pair: pair[0])]
    return ordered
