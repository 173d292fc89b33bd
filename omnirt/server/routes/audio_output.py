"""A reply's audio in the format that was asked for. The encoding runs off the event loop."""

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
    str, BeforeValidator(lambda given: given.get("id") if isinstance(given, dict) else given, str | _Voice)
]


@dataclass(frozen=True, slots=True)
class AudioOutput:
    format: AudioFormat
    rate: int = PCM_RATE
    speed: float = 1.0

    async def file(self, events: Iterable[OutputItem | Done]) -> bytes:
        def encode() -> bytes:
            speech = to_speech(events)
            return encode_audio(
                speech.samples, self.format, input_rate=speech.sample_rate, output_rate=self.rate, speed=self.speed
            )

        return await asyncio.to_thread(encode)


class AudioStream:
    """One encoder for a whole response. Every piece but the last is a multiple of 6 bytes, which is whole samples and
    base64 without padding, so a client may join the pieces before or after decoding them."""

    def __init__(self, output: AudioOutput) -> None:
        self._output = output
        self._encoder: AudioStreamEncoder | None = None
        self._rest = b""

    async def push(self, audio: AudioChunk) -> Iterator[bytes]:
        data = self._rest + await asyncio.to_thread(lambda: self._open(audio.sample_rate).push(audio.samples.numpy()))
        whole = len(data) - len(data) % 6
        self._rest = data[whole:]
        return _pieces(data[:whole])

    async def finish(self) -> Iterator[bytes]:
        return _pieces(self._rest + await asyncio.to_thread(lambda: self._open(self._output.rate).finish()))

    def _open(self, rate: int) -> AudioStreamEncoder:
        if self._encoder is None:
            output = self._output
            self._encoder = AudioStreamEncoder(
                output.format, input_rate=rate, output_rate=output.rate, speed=output.speed
            )
        return self._encoder


def _pieces(data: bytes) -> Iterator[bytes]:
    return (data[at : at + _PIECE_BYTES] for at in range(0, len(data), _PIECE_BYTES))
