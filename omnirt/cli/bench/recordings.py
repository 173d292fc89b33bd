"""Decodes the audio of a question for a realtime session."""

from omnirt.cli.bench.outcome import PCM_BYTES_PER_SECOND
from omnirt.errors import ConfigError, InvalidRequestError
from omnirt.media.audio import decode_audio
from omnirt.media.protocol import AudioJob


def to_pcm(file: bytes) -> bytes:
    """Decode any audio file to 24 kHz 16-bit mono PCM."""
    try:
        samples = decode_audio(file, AudioJob(PCM_BYTES_PER_SECOND // 2, max_seconds=3600))
    except InvalidRequestError as error:
        raise ConfigError(f"--audio: {error}") from None
    return (samples * 32767).round().astype("<i2").tobytes()
