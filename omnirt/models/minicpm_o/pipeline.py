"""The routes through MiniCPM-o."""

from collections.abc import Sequence
from dataclasses import replace

import msgspec
import numpy as np
from numpy.typing import NDArray

from omnirt.errors import InvalidRequestError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.media.encode import resample
from omnirt.models.common.multimodal import FeatureCache
from omnirt.models.minicpm_o.code2wav import Code2WavSpec
from omnirt.models.minicpm_o.duplex import THINKER_SAMPLING, MiniCpmDuplex
from omnirt.models.minicpm_o.duplex_thinker import DuplexThinkerSpec
from omnirt.models.minicpm_o.mel import SAMPLE_RATE
from omnirt.models.minicpm_o.talker_spec import TalkerSpec
from omnirt.models.minicpm_o.thinker_spec import IMAGE_EDGE
from omnirt.pipelines.base import DuplexProcessor
from omnirt.pipelines.omni import OmniPipeline
from omnirt.protocol.inputs import (
    AudioInput,
    ChatInput,
    ChatMessage,
    DuplexConfig,
    ImageInput,
    ReferenceAudio,
    SpeechInput,
)
from omnirt.protocol.stage import Append, EndInput, SamplingParams, StageRequest

_THINKER, _TALKER, _CODE2WAV = range(3)
# The talker knows a voice only from the thinker's states. These stand around its recording in the makers' prompts:
# for an assistant, and for reading aloud in any language.
_ASSISTING = "Clone the voice in the provided audio prompt.", "As an assistant, you will speak using this voice style."
_READING = "模仿音频样本的音色并生成新的内容。", "请用这种声音风格来为用户提供帮助。 直接作答，不要有冗余内容"
_READ_THIS = "请朗读以下内容。 "


class MiniCpmOPipeline(OmniPipeline):
    inputs = frozenset(("text", "audio", "image", "video"))
    input_rate = SAMPLE_RATE
    image_edge = IMAGE_EDGE
    video_edge = 1280
    reference_rate = Code2WavSpec.reference_rate
    needs_transcript = False
    natively_duplex = True
    duplex_sampling = (THINKER_SAMPLING,)

    def __init__(self, checkpoint: Checkpoint, voice: str | None) -> None:
        self.name = checkpoint.source
        self._thinker = DuplexThinkerSpec(checkpoint)
        self._code2wav = Code2WavSpec(self._thinker.checkpoint)
        self.stages = [self._thinker, TalkerSpec(self._thinker.checkpoint), self._code2wav]
        self.tasks = {"chat": _THINKER, "speech": _TALKER}
        self._derived = FeatureCache()
        if voice is not None:
            self._code2wav.prefer(voice)

    def warm_up(self) -> None:
        super().warm_up()
        turns = [ChatMessage("user", [ImageInput(np.zeros((1, 1, 3), np.uint8)), "Hello"])]
        self.chat(ChatInput(turns, self.voices()[0]), [SamplingParams()] * len(self.stages))

    def chat(self, chat: ChatInput, sampling: Sequence[SamplingParams]) -> list[StageRequest]:
        answer, speech = self._thinker.stage_request(_THINKER, chat, sampling[_THINKER]), []
        if chat.voice is not None:
            speech = self._speech(chat.voice, sampling)
            chat = replace(chat, messages=self._in_voice(chat.messages, chat.voice, _ASSISTING))
        rows = self._thinker.prompt(chat)
        updates = [Append(rows, {"speaks": bool(speech)}), EndInput()]
        return [msgspec.structs.replace(answer, updates=updates, min_prompt_tokens=len(rows.token_ids)), *speech]

    def speak(self, utterance: SpeechInput, sampling: Sequence[SamplingParams]) -> list[StageRequest]:
        text, voice = utterance.text.strip(), utterance.voice
        turns = self._in_voice([ChatMessage("user", [_READ_THIS + text])], voice, _READING)
        rows, script = self._thinker.prompt(ChatInput(turns, voice)), self._thinker.prompt_tokenizer.encode([text])
        if (length := len(rows.token_ids) + len(script)) > (context := self._thinker.max_context):
            cause = f"reading it takes {length} tokens, and the model's context is {context}; send it in parts"
            raise InvalidRequestError(cause, "input", "context_length_exceeded")
        reading = StageRequest(_THINKER, SamplingParams(temperature=0), [Append(rows, {"script": script}), EndInput()])
        return [reading, *self._speech(voice, sampling)]

    def duplex(self, opening: DuplexConfig, sampling: Sequence[SamplingParams]) -> DuplexProcessor:
        stage_requests, voice = [StageRequest(_THINKER, sampling[_THINKER], emits=True)], opening.voice
        if voice is not None:
            stage_requests.append(
                StageRequest(
                    _TALKER, sampling[_TALKER], processor_options={"duplex": True, "rollover": opening.rollover}
                )
            )
            stage_requests.append(self._code2wav.hop(_CODE2WAV, voice, True, sampling[_CODE2WAV]))
        return MiniCpmDuplex(self._thinker, opening, None if voice is None else self._heard(voice), stage_requests)

    def voices(self) -> list[str]:
        return self._code2wav.voices()

    def find_voice(self, name: str) -> str:
        return self._code2wav.find_voice(name)

    def token_bytes(self, token_id: int) -> bytes:
        return self._thinker.token_bytes(token_id)

    def _heard(self, voice: str | ReferenceAudio) -> NDArray[np.float32]:
        """Its recording at the thinker's rate; the same array for as long as the recording lives."""
        samples = self._code2wav.reference(voice).samples
        return self._derived.once("heard", [samples], lambda: resample(samples, self.reference_rate, SAMPLE_RATE))

    def _speech(self, voice: str | ReferenceAudio, sampling: Sequence[SamplingParams]) -> list[StageRequest]:
        talking = StageRequest(_TALKER, sampling[_TALKER], processor_options={"duplex": False})
        return [talking, self._code2wav.hop(_CODE2WAV, voice, False, sampling[_CODE2WAV])]

    def _in_voice(
        self, turns: list[ChatMessage], voice: str | ReferenceAudio, around: tuple[str, str]
    ) -> list[ChatMessage]:
        """A caller whose system message has a recording has written this prompt in the makers' way already."""
        given, rest = (turns[0].parts, turns[1:]) if turns and turns[0].role == "system" else ([], turns)
        if any(isinstance(part, AudioInput) for part in given):
            return turns
        return [ChatMessage("system", [around[0], AudioInput(self._heard(voice)), around[1], *given]), *rest]
