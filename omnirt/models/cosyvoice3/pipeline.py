"""The routes through CosyVoice3: its talker, and then its vocoder."""

from collections.abc import Sequence
from typing import NoReturn

from msgspec.structs import replace

from omnirt.errors import InvalidRequestError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.common.token2wav.voices import recording
from omnirt.models.cosyvoice3.script import load_normalizers
from omnirt.models.cosyvoice3.spec import TalkerSpec
from omnirt.models.cosyvoice3.vocoder import VocoderSpec
from omnirt.pipelines.tts import TTSPipeline
from omnirt.protocol.inputs import ReferenceAudio, SpeechInput
from omnirt.protocol.stage import EndInput, SamplingParams, Snapshot, StageRequest
from omnirt.text.pronunciations import NO_PRONUNCIATIONS, Pronunciations


class CosyVoice3Pipeline(TTSPipeline):
    takes_instructions = True

    def __init__(self, checkpoint: Checkpoint, pronunciations: Pronunciations = NO_PRONUNCIATIONS) -> None:
        self._talker = TalkerSpec(checkpoint, pronunciations)
        self.stages = [self._talker, VocoderSpec(checkpoint)]
        self.reference_rate = self._talker.reference_rate

    def warm_up(self) -> None:
        load_normalizers()
        self._talker.script.whole("Hello")

    def speak(self, utterance: SpeechInput, first: int, sampling: Sequence[SamplingParams]) -> list[StageRequest]:
        talk, sound = self._route(utterance.voice, utterance.instructions, first, sampling, utterance.normalize)
        assert talk.processor_options is not None
        texts = self._talker.script.whole(utterance.text, utterance.normalize)
        pieces = [Snapshot(talk.processor_options | {"text": text}) for text in texts]
        return [replace(talk, updates=[*pieces, EndInput()], processor_options=None), sound]

    def speak_upstream(
        self, voice: str | ReferenceAudio, first: int, sampling: Sequence[SamplingParams], normalize: bool
    ) -> list[StageRequest]:
        talk, sound = self._route(voice, None, first, sampling, normalize)
        assert talk.processor_options is not None
        return [replace(talk, processor_options=talk.processor_options | {"normalize": normalize}), sound]

    def voices(self) -> list[str]:
        return []

    def find_voice(self, name: str) -> NoReturn:
        cause = f"no voice is named {name[:100]!r}, and CosyVoice3 has none of its own"
        raise InvalidRequestError(f"{cause}; upload one to /v1/audio/voices, or give ref_audio", "voice")

    def set_default_voice(self, name: str) -> None:
        """It names a stored voice, which the engine finds."""

    def _route(
        self,
        voice: str | ReferenceAudio,
        instructions: str | None,
        first: int,
        sampling: Sequence[SamplingParams],
        normalize: bool,
    ) -> list[StageRequest]:
        if isinstance(voice, str):
            self.find_voice(voice)
        recorded = recording(voice.samples)
        conditioning = self._talker.script.prompt(voice, instructions, normalize) | {"voice": recorded["voice"]}
        return [
            StageRequest(first, sampling[first], processor_options=conditioning, prepare=recorded),
            StageRequest(first + 1, sampling[first + 1], processor_options={}, emits=True),
        ]
