"""The server's own settings. The CLI reads them for `--help`, so this module imports no library."""

import re
from dataclasses import dataclass
from typing import Literal

StreamForm = Literal["auto", "openai", "vllm-omni"]
SpeechFormat = Literal["mp3", "wav"]

_HOST = r"(?P<name>\[[0-9a-f:.]+\]|[a-z0-9._-]+)(?::(?P<port>[0-9]{1,5}))?"
_DEFAULT_PORTS = {"http": "80", "https": "443"}


@dataclass(frozen=True)
class ServerOptions:
    api_key: str | None = None
    audio_stream_form: StreamForm = "auto"
    speech_format: SpeechFormat = "mp3"
    allowed_origins: tuple[str, ...] = ()  # besides the server's own; as `normal_origin` returns them
    drain_timeout_s: float = 10.0
    allowed_hosts: tuple[str, ...] | None = ()  # likewise, from `host_name`; None allows any


def host_name(host: str) -> str | None:
    """Return a `Host` header's name without its port, or None if it is malformed."""
    match = re.fullmatch(_HOST, host.lower())
    return match["name"].strip("[]").removesuffix(".") if match else None


def normal_origin(origin: str) -> str | None:
    """Return `origin` as a browser would send it, or None if it is malformed."""
    if origin in ("null", "file://"):  # of sandboxed frames and local files
        return origin
    if not (match := re.fullmatch(rf"(?P<scheme>[a-z][a-z0-9+.-]*)://{_HOST}/*", origin.lower())):
        return None
    port = "" if match["port"] in (None, _DEFAULT_PORTS.get(match["scheme"])) else f":{match['port']}"
    return f"{match['scheme']}://{match['name']}{port}"
