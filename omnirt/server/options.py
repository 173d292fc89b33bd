"""The server's own settings. It imports nothing heavy, since the command line reads it for `--help`."""

from dataclasses import dataclass
from typing import Literal

StreamForm = Literal["auto", "openai", "vllm-omni"]
SpeechFormat = Literal["mp3", "wav"]


@dataclass(frozen=True)
class ServerOptions:
    api_key: str | None = None
    audio_stream_form: StreamForm = "auto"
    speech_format: SpeechFormat = "mp3"
    allowed_origins: tuple[str, ...] = ()  # of pages that may open a WebSocket, beside the server's own
    drain_timeout_s: float = 10.0
