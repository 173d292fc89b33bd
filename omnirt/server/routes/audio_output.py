"""Encodes a response's audio in the requested format, off the event loop."""

import asyncio
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, BeforeValidator

from omnirt.engine.outputs import Done, to_speech
from omnirt.media.encode import AudioFormat, AudioStreamEncoder, encode_audio
from omnirt.protocol.outputs import AudioChunk, OutputItem

PCM_RATE = 24000
_PIECE_BYTES = 24000  # Half a second of PCM, since some clients limit the length of a line.


class _Voice(BaseModel):
    id: str


VoiceName = Annotated[
    str, BeforeValidator(lambda value: value.get("id") if isinstance(value, dict) else value, str | _Voice)
]


@dataclass(frozen=True, slots=True)
class AudioOutput:
    format: AudioFormat
    rate: int = PCM_RATE
    speed: float = 1.0

    async def encode(self, events: Iterable[OutputItem | Done]) -> bytes:
        def run() -> bytes:
            speech = to_speech(events)
            return encode_audio(
                speech.samples, self.format, input_rate=speech.sample_rate, output_rate=self.rate, speed=self.speed
            )

        return await asyncio.to_thread(run)


class AudioStream:
    """Encodes a streamed response. Every piece but the last is a multiple of 6 bytes, which is whole samples and
    base64 without padding, so a client may join the pieces before or after decoding them."""

    def __init__(self, output: AudioOutput) -> None:
        self._output = output
        self._encoder: AudioStreamEncoder | None = None
        self._remainder = b""

    async def push(self, item: AudioChunk | Done) -> Iterator[bytes]:
        """Return the pieces that are ready. `Done` flushes the encoder."""
        if isinstance(item, Done):
            tail = await asyncio.to_thread(lambda: self._get_encoder(self._output.rate).finish())
            return _split(self._remainder + tail)
        data = await asyncio.to_thread(lambda: self._get_encoder(item.sample_rate).push(item.samples.numpy()))
        data = self._remainder + data
        aligned = len(data) - len(data) % 6
        self._remainder = data[aligned:]
        return _split(data[:aligned])

    def _get_encoder(self, rate: int) -> AudioStreamEncoder:
        if self._encoder is None:
            output = self._output
            self._encoder = AudioStreamEncoder(
                output.format, input_rate=rate, output_rate=output.rate, speed=output.speed
            )
        return self._encoder


def _split(data: bytes) -> Iterator[bytes]:
    return (data[offset : offset + _PIECE_BYTES] for offset in range(0, len(data), _PIECE_BYTES))
