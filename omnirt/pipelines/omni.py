"""The interface of an omni family: a whole pipeline whose chat model takes audio directly."""

from collections.abc import Sequence

import numpy as np

from omnirt.pipelines.asr import ASRSpec
from omnirt.pipelines.base import Pipeline, StageSpec
from omnirt.pipelines.chat import ChatSpec
from omnirt.pipelines.tts import VoiceNames
from omnirt.protocol.inputs import AudioInput, ChatInput, ChatMessage, ImageInput, TranscriptionParams
from omnirt.protocol.sampling import SamplingParams
from omnirt.protocol.stage import StageRequest

THINKER, TALKER, CODE2WAV = range(3)  # stage ids


class OmniPipeline(Pipeline):
    """A thinker that chats without transcripts, and the stages that speak. It transcribes only with an ASR stage."""

    inputs = frozenset(("text", "audio", "image", "video"))
    end_to_end = True

    def __init__(
        self, thinker: ChatSpec, speech_stages: Sequence[StageSpec] = (), voices: VoiceNames | None = None
    ) -> None:
        self.name, self.max_image_size = thinker.checkpoint.source, thinker.max_image_size
        self.stages = [thinker, *speech_stages]
        self.tasks = {"chat": THINKER, "speech": TALKER} if speech_stages else {"chat": THINKER}
        self._chat_spec, self._voices = thinker, voices
        self._asr: ASRSpec | None = None

    def add_asr(self, asr: ASRSpec) -> None:
        """Add it as the last stage, so that the model's own stages keep their ids in deploy files."""
        self._asr = asr
        self.tasks = {**self.tasks, "transcription": len(self.stages)}
        self.stages = [*self.stages, asr]

    def warm_up(self) -> None:
        if self._asr:
            self._asr.warm_up()
        media = AudioInput(np.zeros(self.input_sample_rate, np.float32)), ImageInput(np.zeros((1, 1, 3), np.uint8))
        chat = ChatInput([ChatMessage("user", [*media, "Hello"])], self._voices.default if self._voices else None)
        self.chat(chat, [SamplingParams()] * len(self.stages))

    def transcribe(
        self, audio: AudioInput, params: TranscriptionParams, sampling: Sequence[SamplingParams]
    ) -> list[StageRequest]:
        assert self._asr is not None
        stage = self.tasks["transcription"]
        return [self._asr.stage_request(stage, audio, params, sampling[stage])]

    def voices(self) -> list[str]:
        return self._voices.names() if self._voices else []

    def find_voice(self, name: str) -> str:
        assert self._voices is not None
        return self._voices.find(name)

    def token_bytes(self, token_id: int) -> bytes:
        return self._chat_spec.token_bytes(token_id)
