"""Headerless mono audio (PCM and G.711), as a realtime connection carries it in chunks of any size."""

from functools import cache
from typing import Literal

import av
import numpy as np
import soxr
from numpy.typing import NDArray

from omnirt.media.protocol import Samples

RawCodec = Literal["pcm_s16le", "pcm_f32le", "pcm_mulaw", "pcm_alaw"]
G711_RATE = 8000
SAMPLE_BYTES: dict[RawCodec, int] = {"pcm_s16le": 2, "pcm_f32le": 4, "pcm_mulaw": 1, "pcm_alaw": 1}


class RawDecoder:
    """Decodes and resamples a stream. The result does not depend on where the chunks were cut."""

    def __init__(self, codec: RawCodec, input_rate: int, output_rate: int) -> None:
        self.codec, self.input_rate = codec, input_rate
        self._resampler = soxr.ResampleStream(input_rate, output_rate, 1) if input_rate != output_rate else None
        self._rest = b""

    def push(self, data: bytes) -> Samples:
        data = self._rest + data
        whole = len(data) - len(data) % SAMPLE_BYTES[self.codec]
        data, self._rest = data[:whole], data[whole:]
        if self.codec == "pcm_f32le":
            samples = np.nan_to_num(np.frombuffer(data, "<f4")).clip(-1, 1)
        else:
            levels = (
                np.frombuffer(data, "<i2") if self.codec == "pcm_s16le" else _g711_decode_table(self.codec)[list(data)]
            )
            samples = levels.astype(np.float32) / 32768
        return np.asarray(self._resampler.resample_chunk(samples)) if self._resampler else samples

    def flush(self) -> Samples:
        """Return what the resampler holds back. An incomplete sample stays, since its remaining bytes may follow."""
        nothing = np.zeros(0, np.float32)
        if self._resampler is None:
            return nothing
        tail: Samples = self._resampler.resample_chunk(nothing, last=True)
        self._resampler.clear()
        return tail


def encode_g711(pcm: bytes, codec: RawCodec) -> bytes:
    """Encode 16-bit samples as G.711."""
    return bytes(_g711_encode_table(codec)[np.frombuffer(pcm, "<u2")])


def _g711_codec(codec: RawCodec, mode: Literal["r", "w"]) -> av.AudioCodecContext:
    context = av.CodecContext.create(codec, mode)
    assert isinstance(context, av.AudioCodecContext)
    context.sample_rate, context.layout, context.format = G711_RATE, "mono", "s16"
    return context


@cache
def _g711_decode_table(codec: RawCodec) -> NDArray[np.int16]:
    (frame,) = _g711_codec(codec, "r").decode(av.Packet(bytes(range(256))))
    levels: NDArray[np.int16] = frame.to_ndarray()[0].astype(np.int16)
    return levels


@cache
def _g711_encode_table(codec: RawCodec) -> NDArray[np.uint8]:
    frame = av.AudioFrame.from_ndarray(np.arange(2**16).astype(np.int16)[None], format="s16", layout="mono")
    frame.sample_rate = G711_RATE
    return np.frombuffer(b"".join(map(bytes, _g711_codec(codec, "w").encode(frame))), np.uint8)
