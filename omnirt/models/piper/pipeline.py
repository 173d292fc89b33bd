"""Builds the stage requests for Piper, which has one stage."""

from collections.abc import Sequence

from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.piper.model import VoiceOptions
from omnirt.models.piper.spec import PiperSpec
from omnirt.pipelines.tts import TTSPipeline
from omnirt.protocol.inputs import ReferenceAudio, SpeechInput
from omnirt.protocol.payload import Payload, to_payload
from omnirt.protocol.sampling import SamplingParams
from omnirt.protocol.stage import EndInput, StageRequest
from omnirt.text.speech_cleanup import NO_PRONUNCIATIONS, Pronunciations


class PiperPipeline(TTSPipeline):
    """Text to speech with a collection of Piper voices."""

    def __init__(self, checkpoint: Checkpoint, pronunciations: Pronunciations = NO_PRONUNCIATIONS) -> None:
        self._spec = PiperSpec(checkpoint, pronunciations)
        self.stages = [self._spec]

    def speak(self, speech: SpeechInput, first_stage: int, sampling: Sequence[SamplingParams]) -> list[StageRequest]:
        options = self._options(speech.voice, speech.normalize)
        processor = self._spec.input_processor(options)
        updates = [*processor.write(speech.text), *processor.end(), EndInput()]
        return [StageRequest(first_stage, sampling[first_stage], updates, prepare=options, emits=True)]

    def speak_upstream(
        self, voice: str | ReferenceAudio, first_stage: int, sampling: Sequence[SamplingParams], normalize: bool
    ) -> list[StageRequest]:
        options = self._options(voice, normalize)
        return [
            StageRequest(first_stage, sampling[first_stage], processor_options=options, prepare=options, emits=True)
        ]

    def voices(self) -> list[str]:
        return self._spec.voices.names()

    def find_voice(self, name: str) -> str:
        return self._spec.voices.find(name)

    def voice_language(self, voice: str) -> str | None:
        return self._spec.language(self.find_voice(voice))

    def set_default_voice(self, name: str) -> None:
        self._spec.voices.set_default(name)

    def _options(self, voice: str | ReferenceAudio, normalize: bool) -> Payload:
        assert isinstance(voice, str)
        return to_payload(VoiceOptions(self.find_voice(voice), normalize))
