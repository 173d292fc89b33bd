"""The recordings that come with the checkpoint."""

from omnirt.errors import ConfigError, InvalidRequestError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.media.audio import decode_audio
from omnirt.media.protocol import AudioJob
from omnirt.models.minicpm_o.code2wav_config import SAMPLE_RATE, VOICE_FILES
from omnirt.pipelines.base import STOCK_VOICES, Pipeline
from omnirt.protocol.inputs import ReferenceAudio


class OwnVoices:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._read: dict[str, ReferenceAudio] = {}
        self.default = next(iter(VOICE_FILES))

    def names(self) -> list[str]:
        return sorted(VOICE_FILES, key=lambda name: name != self.default)

    def find(self, name: str) -> str:
        known = dict.fromkeys(STOCK_VOICES, self.default) | {own.casefold(): own for own in VOICE_FILES}
        if (found := known.get(name.strip().casefold())) is None:
            raise InvalidRequestError(f"no voice is named {name[:100]!r}; use {' or '.join(self.names())}", "voice")
        return found

    def reference(self, name: str) -> ReferenceAudio:
        if (name := self.find(name)) not in self._read:
            path, (least_s, most_s) = self._checkpoint.file(VOICE_FILES[name]), Pipeline.reference_seconds
            try:
                samples = decode_audio(path.read_bytes(), AudioJob(sample_rate=SAMPLE_RATE, max_seconds=most_s))
            except InvalidRequestError as error:
                raise ConfigError(f"the voice {path} cannot be used: {error}") from error
            if len(samples) < least_s * SAMPLE_RATE:
                raise ConfigError(f"the voice {path} cannot be used: it lasts less than {least_s:g} s")
            self._read[name] = ReferenceAudio(samples)
        return self._read[name]
