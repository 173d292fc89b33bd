"""The interface of a text-to-speech family."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from omnirt.loader.checkpoint import Checkpoint
from omnirt.pipelines.base import StageSpec
from omnirt.protocol.inputs import ReferenceAudio, SpeechInput
from omnirt.protocol.sampling import SamplingParams
from omnirt.protocol.stage import StageRequest
from omnirt.text.speech_cleanup import NO_PRONUNCIATIONS, Pronunciations


class TTSPipeline(ABC):
    """The stages that turn text into audio at the end of a cascade.

    `first_stage` is the id of the first of them in the cascade, and `sampling` is indexed by stage id.
    """

    stages: Sequence[StageSpec]
    reference_sample_rate = 0  # the sample rate of reference audio; 0 if it cannot clone voices
    takes_instructions = False

    @abstractmethod
    def __init__(self, checkpoint: Checkpoint, pronunciations: Pronunciations = NO_PRONUNCIATIONS) -> None: ...

    @abstractmethod
    def speak(self, speech: SpeechInput, first_stage: int, sampling: Sequence[SamplingParams]) -> list[StageRequest]:
        """Build the stage requests that speak a complete text."""

    @abstractmethod
    def speak_upstream(
        self, voice: str | ReferenceAudio, first_stage: int, sampling: Sequence[SamplingParams], normalize: bool
    ) -> list[StageRequest]:
        """Build the stage requests that speak the previous stage's text as it is generated."""

    @abstractmethod
    def voices(self) -> list[str]:
        """The built-in voices, with the default first."""

    @abstractmethod
    def find_voice(self, name: str) -> str:
        """Resolve a client's name for a built-in voice, or reject the request."""

    @abstractmethod
    def set_default_voice(self, name: str) -> None: ...

    def voice_language(self, voice: str) -> str | None:
        """The voice's language, such as `de_DE`, if it speaks only one."""
        return None

    def warm_up(self) -> None:  # noqa: B027
        """Load what building stage requests needs."""
