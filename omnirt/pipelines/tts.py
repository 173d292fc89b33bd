"""The part of a cascade that speaks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from omnirt.loader.checkpoint import Checkpoint
from omnirt.pipelines.base import StageSpec
from omnirt.protocol.inputs import ReferenceAudio, SpeechInput
from omnirt.protocol.stage import SamplingParams, StageRequest
from omnirt.text.pronunciations import NO_PRONUNCIATIONS, Pronunciations


class TTSPipeline(ABC):
    """One stage or several, the last of their pipeline. `first` is where they begin in it, and in `sampling`."""

    stages: Sequence[StageSpec]
    reference_rate = 0
    takes_instructions = False

    @staticmethod
    @abstractmethod
    def recognises(checkpoint: Checkpoint, download: bool) -> bool: ...

    @abstractmethod
    def __init__(self, checkpoint: Checkpoint, pronunciations: Pronunciations = NO_PRONUNCIATIONS) -> None: ...

    @abstractmethod
    def speak(self, utterance: SpeechInput, first: int, sampling: Sequence[SamplingParams]) -> list[StageRequest]:
        """The route for a whole text."""

    @abstractmethod
    def speak_upstream(
        self, voice: str | ReferenceAudio, first: int, sampling: Sequence[SamplingParams], normalize: bool
    ) -> list[StageRequest]:
        """The hops that speak what the hop before them writes."""

    @abstractmethod
    def voices(self) -> list[str]: ...

    @abstractmethod
    def find_voice(self, name: str) -> str: ...

    @abstractmethod
    def set_default_voice(self, name: str) -> None:
        """Take note of the deployment's default voice."""

    def language(self, voice: str) -> str | None:
        """A code such as `de_DE`, if the voice speaks only one."""
        return None

    def warm_up(self) -> None:  # noqa: B027
        """Load what the routes need."""
