"""Builds the stage requests for CosyVoice3: its talker, and then its vocoder."""

from collections.abc import Sequence
from typing import NoReturn

from msgspec.structs import replace

from omnirt.errors import InvalidRequestError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.common.token2wav.voices import VoiceRecording
from omnirt.models.cosyvoice3.payloads import SentenceOptions, TalkerInput
from omnirt.models.cosyvoice3.talker.spec import TalkerSpec
from omnirt.models.cosyvoice3.talker.text import load_normalizers
from omnirt.models.cosyvoice3.vocoder.spec import VocoderSpec
from omnirt.pipelines.tts import TTSPipeline
from omnirt.protocol.inputs import ReferenceAudio, SpeechInput
from omnirt.protocol.payload import Payload, to_payload
from omnirt.protocol.sampling import SamplingParams
from omnirt.protocol.stage import EndInput, Snapshot, StageRequest
from omnirt.text.speech_cleanup import NO_PRONUNCIATIONS, Pronunciations


class CosyVoice3Pipeline(TTSPipeline):
    """Speaks in the voice of a recording. It has no built-in voices."""

    takes_instructions = True

    def __init__(self, checkpoint: Checkpoint, pronunciations: Pronunciations = NO_PRONUNCIATIONS) -> None:
        self._talker = TalkerSpec(checkpoint, pronunciations)
        self.stages = [self._talker, VocoderSpec(checkpoint)]
        self.reference_sample_rate = self._talker.reference_sample_rate

    def warm_up(self) -> None:
        load_normalizers()
        self._talker.text_frontend.split("Hello")

    def speak(self, speech: SpeechInput, first_stage: int, sampling: Sequence[SamplingParams]) -> list[StageRequest]:
        template, recording = self._condition_on(speech.voice, speech.instructions, speech.normalize)
        texts = self._talker.text_frontend.split(speech.text, speech.normalize)
        pieces = [Snapshot(to_payload(replace(template, text=text))) for text in texts]
        talker = StageRequest(first_stage, sampling[first_stage], [*pieces, EndInput()], prepare=recording)
        return [talker, _vocoder_request(first_stage + 1, sampling)]

    def speak_upstream(
        self, voice: str | ReferenceAudio, first_stage: int, sampling: Sequence[SamplingParams], normalize: bool
    ) -> list[StageRequest]:
        template, recording = self._condition_on(voice, None, normalize)
        options = to_payload(SentenceOptions(template, normalize))
        talker = StageRequest(first_stage, sampling[first_stage], processor_options=options, prepare=recording)
        return [talker, _vocoder_request(first_stage + 1, sampling)]

    def voices(self) -> list[str]:
        return []

    def find_voice(self, name: str) -> NoReturn:
        cause = f"no voice is named {name[:100]!r}, and CosyVoice3 has none of its own"
        raise InvalidRequestError(f"{cause}; upload one to /v1/audio/voices, or give ref_audio", "voice")

    def set_default_voice(self, name: str) -> None:
        """Nothing to do: the name is a stored voice's, which the engine resolves."""

    def _condition_on(
        self, voice: str | ReferenceAudio, instructions: str | None, normalize: bool
    ) -> tuple[TalkerInput, Payload]:
        """The fields that all of a request's pieces share, and the recording that the talker must prepare."""
        if isinstance(voice, str):
            self.find_voice(voice)
        recording = VoiceRecording.from_samples(voice.samples)
        prompt = self._talker.text_frontend.build_prompt(voice, instructions, normalize)
        return replace(prompt, voice=recording.key), to_payload(recording)


def _vocoder_request(stage: int, sampling: Sequence[SamplingParams]) -> StageRequest:
    return StageRequest(stage, sampling[stage], processor_options={}, emits=True)
