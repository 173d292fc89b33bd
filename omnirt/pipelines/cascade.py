"""The routes through a cascade, any of whose three parts may be absent. A diffusion stage may stand beside it."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from msgspec.structs import asdict, replace

from omnirt.errors import ConfigError
from omnirt.models.whisper.network import SAMPLE_RATE
from omnirt.models.whisper.spec import WhisperSpec
from omnirt.pipelines.base import Pipeline, StageSpec
from omnirt.pipelines.chat import ChatSpec
from omnirt.pipelines.diffusion import DiffusionSpec
from omnirt.pipelines.tts import TTSPipeline
from omnirt.protocol.inputs import (
    AudioInput,
    ChatInput,
    ChatMessage,
    ImageInput,
    Modality,
    SpeechInput,
    Task,
    TranscriptionParams,
)
from omnirt.protocol.stage import Append, EndInput, SamplingParams, StageRequest

SpecT = TypeVar("SpecT", bound=StageSpec)

_TASKS: dict[str, Task] = {"asr": "transcription", "llm": "chat"}


class CascadePipeline(Pipeline):
    input_rate = SAMPLE_RATE
    normalizes = True

    def __init__(
        self,
        writers: Sequence[StageSpec],
        speaker: TTSPipeline | None,
        voice: str | None,
        painter: DiffusionSpec | None = None,
    ) -> None:
        """`writers` are the stages that give text, in their order."""
        tasks = {_TASKS[stage.name]: index for index, stage in enumerate(writers)}
        self.stages, self.tasks, self._speaker = [*writers, *(speaker.stages if speaker else ())], tasks, speaker
        if speaker:
            tasks["speech"] = len(writers)
            self.reference_rate, self.takes_instructions = speaker.reference_rate, speaker.takes_instructions
        if painter:
            tasks[painter.medium], self.stages = len(self.stages), [*self.stages, painter]
        self.name = self.stages[self.tasks.get("chat", 0)].checkpoint.source
        self.image_edge = self._llm.image_edge if "chat" in self.tasks else 0
        inputs: dict[Modality, object] = {
            "text": True,
            "audio": "transcription" in self.tasks,
            "image": self.image_edge,
            "video": self.image_edge,
        }
        self.inputs = frozenset(modality for modality, taken in inputs.items() if taken)
        if voice is not None:
            if speaker is None:
                raise ConfigError(f"the voice {voice} is set, but no model speaks; add --tts")
            speaker.set_default_voice(voice)

    def warm_up(self) -> None:
        if "transcription" in self.tasks:
            self._stage(WhisperSpec).make_input(AudioInput(np.zeros(1, np.float32)), TranscriptionParams("en"))
        if "chat" in self.tasks:
            pictures = [ImageInput(np.zeros((1, 1, 3), np.uint8))] if self.image_edge else []
            self._llm.render(ChatInput([ChatMessage("user", [*pictures, "Hello"])]))
        if self._speaker:
            self._speaker.warm_up()

    def chat(self, chat: ChatInput, sampling: Sequence[SamplingParams]) -> list[StageRequest]:
        llm, stage = self._llm, self.tasks["chat"]
        speech = [] if chat.voice is None else self._tts.speak_upstream(chat.voice, stage + 1, sampling, chat.normalize)
        answer, draft = llm.process_chat(stage, chat, sampling[stage])
        written = llm.tokenize([part for piece in draft.pieces for part in piece], draft.media)
        answer = replace(answer, min_prompt_tokens=len(written.token_ids))
        if sounds := [part for turn in chat.messages for part in turn.parts if isinstance(part, AudioInput)]:
            clips = [self._stage(WhisperSpec).make_input(sound, TranscriptionParams(chat.language)) for sound in sounds]
            route = [
                StageRequest(0, sampling[0], [*clips, EndInput()]),
                replace(answer, processor_options=asdict(draft)),
            ]
        else:
            route = [replace(answer, updates=[Append(written), EndInput()])]
        return route + speech

    def speak(self, utterance: SpeechInput, sampling: Sequence[SamplingParams]) -> list[StageRequest]:
        return self._tts.speak(utterance, self.tasks["speech"], sampling)

    def transcribe(
        self, sound: AudioInput, options: TranscriptionParams, sampling: Sequence[SamplingParams]
    ) -> list[StageRequest]:
        return [
            StageRequest(0, sampling[0], [self._stage(WhisperSpec).make_input(sound, options), EndInput()], emits=True)
        ]

    def voices(self) -> list[str]:
        return self._speaker.voices() if self._speaker else []

    def find_voice(self, name: str) -> str:
        return self._tts.find_voice(name)

    def voice_language(self, name: str) -> str | None:
        return self._tts.language(name)

    def token_bytes(self, token_id: int) -> bytes:
        return self._llm.token_bytes(token_id)

    @property
    def _llm(self) -> ChatSpec:
        return next(stage for stage in self.stages if isinstance(stage, ChatSpec))

    @property
    def _tts(self) -> TTSPipeline:
        assert self._speaker is not None
        return self._speaker

    def _stage(self, kind: type[SpecT]) -> SpecT:
        return next(stage for stage in self.stages if isinstance(stage, kind))
