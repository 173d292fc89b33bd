"""Any audio file as a Realtime session takes it."""

from omnirt.cli.bench.outcome import PCM_BYTES_PER_SECOND
from omnirt.errors import ConfigError, InvalidRequestError
from omnirt.media.audio import decode_audio
from omnirt.media.protocol import AudioJob


def to_pcm(file: bytes) -> bytes:
    try:
        samples = decode_audio(file, AudioJob(PCM_BYTES_PER_SECOND // 2, max_seconds=3600))
    except InvalidRequestError as error:
        raise ConfigError(f"--audio: {error}") from None
    return (samples * 32767).round().astype("<i2").tobytes()
