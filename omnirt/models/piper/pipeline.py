"""The routes through Piper."""

from collections.abc import Sequence

from omnirt.errors import ConfigError, InvalidRequestError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.piper.spec import CATALOGUE, PiperSpec
from omnirt.pipelines.tts import TTSPipeline
from omnirt.protocol.inputs import ReferenceAudio, SpeechInput
from omnirt.protocol.stage import EndInput, SamplingParams, StageRequest
from omnirt.text.pronunciations import NO_PRONUNCIATIONS, Pronunciations


class PiperPipeline(TTSPipeline):
    @staticmethod
    def recognises(checkpoint: Checkpoint, download: bool) -> bool:
        if checkpoint.folder is not None:
            return not checkpoint.find("config.json") and any(checkpoint.folder.rglob("*.onnx.json"))
        return checkpoint.find(CATALOGUE, download) is not None

    def __init__(self, checkpoint: Checkpoint, pronunciations: Pronunciations = NO_PRONUNCIATIONS) -> None:
        self._spec = PiperSpec(checkpoint, pronunciations)
        self.stages = [self._spec]

    def speak(self, utterance: SpeechInput, first: int, sampling: Sequence[SamplingParams]) -> list[StageRequest]:
        assert isinstance(utterance.voice, str)
        voice = self.find_voice(utterance.voice)
        edge = self._spec.input_processor({"voice": voice, "normalize": utterance.normalize})
        clauses = [*edge.write(utterance.text), *edge.end(), EndInput()]
        return [StageRequest(first, sampling[first], clauses, prepare={"voice": voice}, emits=True)]

    def speak_upstream(
        self, voice: str | ReferenceAudio, first: int, sampling: Sequence[SamplingParams], normalize: bool
    ) -> list[StageRequest]:
        assert isinstance(voice, str)
        named = {"voice": self.find_voice(voice)}
        return [
            StageRequest(
                first, sampling[first], processor_options=named | {"normalize": normalize}, prepare=named, emits=True
            )
        ]

    def voices(self) -> list[str]:
        return self._spec.voices()

    def find_voice(self, name: str) -> str:
        return self._spec.find_voice(name)

    def language(self, voice: str) -> str | None:
        return self._spec.language(self.find_voice(voice))

    def set_default_voice(self, name: str) -> None:
        try:
            self._spec.default_voice = self.find_voice(name)
        except InvalidRequestError as error:
            raise ConfigError(str(error)) from error
