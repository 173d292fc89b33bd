"""The cascade: ASR, a chat model and TTS in a row, with an independent diffusion stage after them. Each is optional."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from omnirt.errors import ConfigError
from omnirt.pipelines.asr import ASR_SAMPLE_RATE, ASRSpec
from omnirt.pipelines.base import Pipeline, StageSpec
from omnirt.pipelines.chat import ChatSpec
from omnirt.pipelines.diffusion import DiffusionSpec
from omnirt.pipelines.tts import TTSPipeline
from omnirt.protocol.inputs import (
    AudioInput,
    ChatInput,
    ChatMessage,
    ImageInput,
    SpeechInput,
    Task,
    TranscriptionParams,
)
from omnirt.protocol.payload import to_payload
from omnirt.protocol.sampling import SamplingParams
from omnirt.protocol.stage import Append, EndInput, StageRequest


class CascadePipeline(Pipeline):
    """A pipeline of independent models. A stage's id is its position among those that are present."""

    input_sample_rate = ASR_SAMPLE_RATE
    normalizes_text = True

    def __init__(
        self,
        asr: ASRSpec | None = None,
        llm: ChatSpec | None = None,
        tts: TTSPipeline | None = None,
        diffusion: DiffusionSpec | None = None,
        voice: str | None = None,
    ) -> None:
        self._asr, self._llm, self._tts = asr, llm, tts
        self.stages, self.tasks = [], {}
        self.inputs = frozenset({"text"})
        self.max_image_size = llm.max_image_size if llm else 0
        if asr:
            self._add_stages("transcription", asr)
            self.inputs |= {"audio"}
        if llm:
            self._add_stages("chat", llm)
            if llm.max_image_size:
                self.inputs |= {"image", "video"}
        if tts:
            self._add_stages("speech", *tts.stages)
            self.reference_sample_rate, self.takes_instructions = tts.reference_sample_rate, tts.takes_instructions
        if diffusion:
            self._add_stages(diffusion.medium, diffusion)
        self.name = (llm or self.stages[0]).checkpoint.source
        if voice is not None:
            if tts is None:
                raise ConfigError(f"the voice {voice} is set, but no model speaks; add --tts")
            tts.set_default_voice(voice)

    def _add_stages(self, task: Task, *stages: StageSpec) -> None:
        self.tasks = {**self.tasks, task: len(self.stages)}
        self.stages = [*self.stages, *stages]

    def warm_up(self) -> None:
        if self._asr:
            self._asr.warm_up()
        if self._llm:
            images = [ImageInput(np.zeros((1, 1, 3), np.uint8))] if self.max_image_size else []
            self._llm.render(ChatInput([ChatMessage("user", [*images, "Hello"])]))
        if self._tts:
            self._tts.warm_up()

    def chat(self, chat: ChatInput, sampling: Sequence[SamplingParams]) -> list[StageRequest]:
        assert self._llm is not None
        stage, tts_requests = self.tasks["chat"], []
        if chat.voice is not None:
            assert self._tts is not None
            tts_requests = self._tts.speak_upstream(chat.voice, stage + 1, sampling, chat.normalize)
        llm_request, template = self._llm.process_chat(stage, chat, sampling[stage])
        prompt = self._llm.tokenize([part for piece in template.pieces for part in piece], template.media)
        llm_request = replace(llm_request, min_prompt_tokens=len(prompt.token_ids))

        clips = [part for message in chat.messages for part in message.parts if isinstance(part, AudioInput)]
        if not clips:
            return [replace(llm_request, updates=[Append(prompt), EndInput()]), *tts_requests]
        # The chat stage's input processor fills the template in with the transcripts.
        assert self._asr is not None
        recordings = [self._asr.make_input(clip, TranscriptionParams(chat.language)) for clip in clips]
        asr_request = StageRequest(0, sampling[0], [*recordings, EndInput()])
        return [asr_request, replace(llm_request, processor_options=to_payload(template)), *tts_requests]

    def speak(self, speech: SpeechInput, sampling: Sequence[SamplingParams]) -> list[StageRequest]:
        assert self._tts is not None
        return self._tts.speak(speech, self.tasks["speech"], sampling)

    def transcribe(
        self, audio: AudioInput, params: TranscriptionParams, sampling: Sequence[SamplingParams]
    ) -> list[StageRequest]:
        assert self._asr is not None
        return [self._asr.stage_request(0, audio, params, sampling[0])]

    def voices(self) -> list[str]:
        return self._tts.voices() if self._tts else []

    def find_voice(self, name: str) -> str:
        assert self._tts is not None
        return self._tts.find_voice(name)

    def voice_language(self, name: str) -> str | None:
        assert self._tts is not None
        return self._tts.voice_language(name)

    def token_bytes(self, token_id: int) -> bytes:
        assert self._llm is not None
        return self._llm.token_bytes(token_id)
