"""Recordings to clone from: checked, decoded and transcribed once for each content."""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from omnirt.errors import InvalidRequestError
from omnirt.media.decoder import MediaDecoder
from omnirt.pipelines.base import Pipeline
from omnirt.services.storage import io_errors

T = TypeVar("T")
Samples = NDArray[np.float32]
Hear = Callable[[bytes], Awaitable[str]]

_SAMPLE_BYTES = 128 * 2**20
_TRANSCRIPTS = 1024
_SILENCE = 1e-3  # -60 dB, in the loudest tenth of a second


class Recordings:
    def __init__(self, pipeline: Pipeline, decoder: MediaDecoder, hear: Hear) -> None:
        self._pipeline, self._decoder, self._hear = pipeline, decoder, hear
        self._samples = ByContent[Samples](self._decode, _SAMPLE_BYTES, lambda samples: samples.nbytes)
        self._transcripts = ByContent[str](self._transcribe, _TRANSCRIPTS, lambda _: 1)

    async def samples(self, data: bytes) -> Samples:
        """Shared between requests, so not to be written to."""
        return await self._samples.get(data)

    async def transcript(self, data: bytes) -> str:
        return await self._transcripts.get(data)

    async def _decode(self, data: bytes) -> Samples:
        rate, (least_s, most_s) = self._pipeline.reference_sample_rate, self._pipeline.reference_seconds
        with io_errors("the recording cannot be decoded now"):
            samples = await self._decoder.audio(data, sample_rate=rate, max_seconds=most_s)
        if len(samples) < least_s * rate:
            seconds = len(samples) * 100 // rate / 100
            raise InvalidRequestError(f"the recording lasts {seconds:g} s; a voice needs {least_s:g} to {most_s:g} s")
        if await asyncio.to_thread(_loudness, samples, rate) < _SILENCE:
            raise InvalidRequestError("the recording is silent")
        return samples

    async def _transcribe(self, data: bytes) -> str:
        if not (text := await self._hear(data)):
            raise InvalidRequestError("no words were heard in the recording; give them in ref_text")
        return text


class ByContent(Generic[T]):
    """What `make` gave for the files that were used last. A failure is not kept."""

    def __init__(self, make: Callable[[bytes], Awaitable[T]], room: int, size: Callable[[T], int]) -> None:
        self._make, self._room, self._size = make, room, size
        self._made = OrderedDict[bytes, T]()
        self._locks = WeakValueDictionary[bytes, asyncio.Lock]()

    async def get(self, data: bytes) -> T:
        key = (await asyncio.to_thread(hashlib.sha256, data)).digest()
        # Those who come together wait for the first, and one of them takes over if it leaves.
        async with self._locks.setdefault(key, asyncio.Lock()):
            if key not in self._made:
                self._made[key] = await self._make(data)
                self._room -= self._size(self._made[key])
            self._made.move_to_end(key)
            while self._room < 0 and len(self._made) > 1:
                self._room += self._size(self._made.popitem(last=False)[1])
            return self._made[key]


def _loudness(samples: Samples, rate: int) -> float:
    return max(float(piece.std()) for piece in np.array_split(samples, 1 + 10 * len(samples) // rate))
