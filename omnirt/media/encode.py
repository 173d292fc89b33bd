"""Encodes mono samples as the audio of a response, streamed or whole."""

import io
import math
import struct
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal, NamedTuple

import av
import numpy as np
import soxr
from numpy.typing import NDArray

from omnirt.errors import InvalidRequestError
from omnirt.media.protocol import Samples

AudioFormat = Literal["mp3", "opus", "aac", "flac", "wav", "pcm"]

CONTENT_TYPES: dict[AudioFormat, str] = {
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "aac": "audio/aac",
    "flac": "audio/flac",
    "wav": "audio/wav",
    "pcm": "audio/pcm",
}


class _Codec(NamedTuple):
    encoder: str
    muxer: str
    muxer_options: dict[str, str]
    bit_rate: int = 0  # at 24 kHz and above; 0 for lossless


_CODECS: dict[AudioFormat, _Codec] = {
    "mp3": _Codec("libmp3lame", "mp3", {"id3v2_version": "0"}, 96_000),
    "opus": _Codec("libopus", "ogg", {"page_duration": "20000"}, 48_000),  # An Ogg page would otherwise hold 1 s.
    "aac": _Codec("aac", "adts", {}, 72_000),
    "flac": _Codec("flac", "flac", {"metadata_header_padding": "0"}),
}
_LOSSLESS_RATES = range(8_000, 192_001)
_UNKNOWN_SIZE = 0xFFFFFFFF


def check_sample_rate(format: AudioFormat, rate: int) -> None:
    """Reject a sample rate that the format cannot carry."""
    rates = av.Codec(_CODECS[format].encoder, "w").audio_rates if format in _CODECS else None
    if rate not in (rates or _LOSSLESS_RATES):
        choices = ", ".join(map(str, sorted(rates))) if rates else f"{_LOSSLESS_RATES[0]} to {_LOSSLESS_RATES[-1]}"
        raise InvalidRequestError(f"{format} cannot carry {rate} Hz; it takes {choices} Hz", code="limit_exceeded")


def resample(samples: Samples, input_rate: int, output_rate: int) -> Samples:
    samples = np.asarray(samples, np.float32)
    return samples if input_rate == output_rate else np.asarray(soxr.resample(samples, input_rate, output_rate))


class AudioStreamEncoder:
    """Encodes one streamed response: join what `push` and `finish` return. Use it from one thread at a time."""

    def __init__(self, format: AudioFormat, *, input_rate: int, output_rate: int, speed: float = 1.0) -> None:
        check_sample_rate(format, output_rate)
        self._resampler = _SpeedResampler(input_rate, output_rate, speed)
        self._pipe = _Pipe()
        self._compressor = _Compressor(_CODECS[format], output_rate, self._pipe) if format in _CODECS else None
        if format == "wav":
            self._pipe.write(wav_header(output_rate, _UNKNOWN_SIZE))

    def push(self, samples: Samples) -> bytes:
        self._write(self._resampler.push(samples))
        return self._pipe.take()

    def finish(self) -> bytes:
        self._write(self._resampler.finish())
        if self._compressor:
            self._compressor.close()
        return self._pipe.take()

    def _write(self, samples: Samples) -> None:
        if self._compressor:
            self._compressor.write(samples)
        else:
            self._pipe.write(_to_int16(samples).tobytes())


def encode_audio(
    samples: Samples, format: AudioFormat, *, input_rate: int, output_rate: int, speed: float = 1.0
) -> bytes:
    """Encode a whole file, whose header gives its true size and duration."""
    check_sample_rate(format, output_rate)
    resampler = _SpeedResampler(input_rate, output_rate, speed)
    samples = np.concatenate([resampler.push(samples), resampler.finish()])
    if format not in _CODECS:
        pcm = _to_int16(samples).tobytes()
        return wav_header(output_rate, len(pcm)) + pcm if format == "wav" else pcm
    file = io.BytesIO()
    compressor = _Compressor(_CODECS[format], output_rate, file)
    compressor.write(samples)
    compressor.close()
    return file.getvalue()


class _SpeedResampler:
    """Changes speed and rate as samples arrive. It uses FFmpeg, since soxr holds back tens of milliseconds."""

    def __init__(self, input_rate: int, output_rate: int, speed: float) -> None:
        if not 0.25 <= speed <= 4:
            raise InvalidRequestError(f"a speed of {speed:g} is outside 0.25 to 4", code="limit_exceeded")
        self._rate = input_rate
        self._ratio = output_rate / input_rate / speed
        self._samples_in = self._samples_out = 0
        self._graph: av.filter.Graph | None = None
        # One atempo goes no slower than 0.5, and above 2 it skips samples instead of blending them.
        tempos = [] if speed == 1 else [speed] if 0.5 <= speed <= 2 else [math.sqrt(speed)] * 2
        if tempos or input_rate != output_rate:
            graph = self._graph = av.filter.Graph()
            graph.threads = 1
            graph.link_nodes(
                graph.add_abuffer(sample_rate=input_rate, format="flt", layout="mono"),
                *(graph.add("atempo", str(tempo)) for tempo in tempos),
                graph.add("aresample", f"{output_rate}:filter_size=64:cutoff=0.92:out_sample_fmt=flt"),
                graph.add("abuffersink"),
            ).configure()

    def push(self, samples: Samples) -> Samples:
        output = self._filter(np.nan_to_num(np.asarray(samples, np.float32)).clip(-1, 1))
        self._samples_in += len(samples)
        self._samples_out += len(output)
        return output

    def finish(self) -> Samples:
        """Return the rest, to the exact length. Silence pushes it out, since flushing the filter drops a short tail."""
        remaining = max(0, round(self._samples_in * self._ratio) - self._samples_out)
        tail = np.empty(0, np.float32)
        while len(tail) < remaining:
            tail = np.concatenate([tail, self._filter(np.zeros(self._rate // 10, np.float32))])
        self._samples_out += remaining
        return tail[:remaining]

    def _filter(self, samples: Samples) -> Samples:
        if self._graph is None or not samples.size:
            return samples
        self._graph.push(_frame(samples, "flt", self._rate))
        pieces = [np.empty(0, np.float32)]
        try:
            while True:
                pieces.append(self._graph.pull().to_ndarray()[0])
        except av.BlockingIOError:
            return np.concatenate(pieces)


class _Pipe:
    """A file that cannot seek, so that a muxer writes a stream and never goes back to patch its header."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def write(self, data: bytes) -> None:
        self._pieces.append(data)

    def take(self) -> bytes:
        pieces, self._pieces = self._pieces, []
        return b"".join(pieces)


class _Compressor:
    def __init__(self, codec: _Codec, rate: int, file: _Pipe | io.BytesIO) -> None:
        self._container = av.open(
            file, "w", codec.muxer, container_options=codec.muxer_options | {"flush_packets": "1"}
        )
        stream = self._container.add_stream(codec.encoder, rate, layout="mono")
        assert isinstance(stream, av.AudioStream)
        self._lossy = bool(codec.bit_rate)
        if self._lossy:
            stream.bit_rate = codec.bit_rate * min(rate, 24_000) // 24_000
        self._stream = stream
        self._rate = rate
        self._written = 0
        self._container.start_encoding()

    def write(self, samples: Samples) -> None:
        if samples.size:
            frame = _frame(_to_int16(samples), "s16", self._rate)
            frame.pts, frame.time_base = self._written, Fraction(1, self._rate)
            self._written += len(samples)
            self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        if self._lossy and not self._written:  # Players do not recognise these formats without a few frames.
            self.write(np.zeros(self._rate // 20, np.float32))
        packets = self._stream.encode(None)
        if self._stream.codec.name == "libmp3lame":
            _merge_mp3_padding(packets)
        self._container.mux(packets)
        self._container.close()


def _merge_mp3_padding(packets: "Sequence[av.Packet[av.AudioStream]]") -> None:
    """The padding at the end may span two packets, and the MP3 muxer records only the last one's share."""
    marked = [packet for packet in packets if packet.has_sidedata("skip_samples")]
    if len(marked) > 1:
        marks = [packet.get_sidedata("skip_samples") for packet in marked]  # samples to skip at the start, and the end
        struct.pack_into("<I", marks[-1], 4, sum(struct.unpack_from("<I", mark, 4)[0] for mark in marks))
        marked[-1].set_sidedata(marks[-1])


def _frame(samples: Samples | NDArray[np.int16], format: str, rate: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(samples[None], format=format, layout="mono")
    frame.sample_rate = rate
    return frame


def _to_int16(samples: Samples) -> NDArray[np.int16]:
    return np.rint(samples * 32768).clip(-32768, 32767).astype("<i2")


def wav_header(rate: int, data_size: int) -> bytes:
    riff = struct.pack("<4sI4s", b"RIFF", min(data_size + 36, _UNKNOWN_SIZE), b"WAVE")
    mono_16_bit = struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, 1, rate, 2 * rate, 2, 16)
    return riff + mono_16_bit + struct.pack("<4sI", b"data", data_size)
