"""The interface of a text-to-speech family, and the lookup of a model's built-in voices."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence

from omnirt.errors import ConfigError, InvalidRequestError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.pipelines.base import OPENAI_VOICES, StageSpec
from omnirt.protocol.inputs import ReferenceAudio, SpeechInput
from omnirt.protocol.sampling import SamplingParams
from omnirt.protocol.stage import StageRequest
from omnirt.text.speech_cleanup import NO_PRONUNCIATIONS, Pronunciations


class VoiceNames:
    """The names of a model's built-in voices. They match in any case, and OpenAI's names all mean the default."""

    def __init__(self, names: Collection[str], preferred_default: str = "") -> None:
        self._names = {name.casefold(): name for name in names}
        self.default = preferred_default if preferred_default in names else next(iter(names))

    def names(self) -> list[str]:
        """The default comes first."""
        return sorted(self._names.values(), key=lambda name: name != self.default)

    def find(self, name: str) -> str:
        known = dict.fromkeys(OPENAI_VOICES, self.default) | self._names
        if (key := name.strip().casefold()) not in known:
            hint = self._suggest(key[:100], known)
            raise InvalidRequestError(f"no voice is named {name[:100]!r}; {hint}", "voice")
        return known[key]

    def set_default(self, name: str) -> None:
        try:
            self.default = self.find(name)
        except InvalidRequestError as error:
            raise ConfigError(str(error)) from error

    def _suggest(self, query: str, known: Mapping[str, str]) -> str:
        return f"choose from {', '.join(self._names.values())}"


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
