import io
import struct
import wave

import av
import numpy as np
import pytest

from omnirt.errors import InvalidRequestError
from omnirt.media.encode import CONTENT_TYPES, AudioStreamEncoder, check_sample_rate, encode_audio, resample

RATES = {"input_rate": 22_050, "output_rate": 24_000}
DEMUXERS = {"mp3": "mp3", "opus": "ogg", "aac": "aac", "flac": "flac", "wav": "wav"}


def tone(rate, seconds=1.0):
    return (0.5 * np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate)).astype(np.float32)


def stream(samples, format, cuts=(0, 1, 8, 700, 701, 5000, 13_001), **settings):
    encoder = AudioStreamEncoder(format, **RATES | settings)
    return b"".join([*(encoder.push(piece) for piece in np.split(samples, cuts)), encoder.finish()])


def play(data, format):
    """The samples at 24 kHz."""
    if format == "pcm":
        return np.frombuffer(data, "<i2") / 32768
    with av.open(io.BytesIO(data)) as container:
        assert container.format.name == DEMUXERS[format]
        resampler = av.AudioResampler("flt", rate=24_000)
        frames = [out for frame in [*container.decode(audio=0), None] for out in resampler.resample(frame)]
    return np.concatenate([[], *(frame.to_ndarray()[0] for frame in frames)])


@pytest.mark.parametrize("format", CONTENT_TYPES)
@pytest.mark.parametrize("streamed", [False, True])
def test_every_sample_arrives_without_clicks(format, streamed):
    samples = tone(22_050)
    decoded = play(stream(samples, format) if streamed else encode_audio(samples, format, **RATES), format)
    padded = format == "aac" or (format == "mp3" and streamed)  # These have no place to record the codec's delay.
    assert 0 <= len(decoded) - 24_000 <= (2048 if padded else 0)
    delay = np.correlate(decoded, tone(24_000)).argmax()
    error = decoded[delay : delay + 24_000] - tone(24_000)
    assert np.abs(error[1000:-1000]).max() < (0.06 if format in ("mp3", "opus", "aac") else 2e-4)


@pytest.mark.parametrize("speed", [1, 0.7])
def test_the_stream_does_not_depend_on_how_it_was_cut(speed):
    samples = tone(22_050)
    streamed, whole = stream(samples, "pcm", speed=speed), encode_audio(samples, "pcm", **RATES, speed=speed)
    np.testing.assert_allclose(play(streamed, "pcm"), play(whole, "pcm"), rtol=0, atol=0 if speed == 1 else 2e-3)


def test_wav_has_unknown_sizes_when_streamed_and_true_ones_when_whole():
    samples = tone(22_050)
    streamed, whole = stream(samples, "wav"), encode_audio(samples, "wav", **RATES)
    assert streamed[4:8] == streamed[40:44] == b"\xff" * 4
    assert streamed[44:] == whole[44:] == stream(samples, "pcm")
    assert struct.unpack_from("<I", whole, 4) == (len(whole) - 8,)
    with wave.open(io.BytesIO(whole)) as file:
        assert file.getparams()[:4] == (1, 2, 24_000, 24_000)


@pytest.mark.parametrize("format", ["mp3", "opus", "flac"])
def test_a_whole_file_states_its_duration(format):
    with av.open(io.BytesIO(encode_audio(tone(22_050), format, **RATES))) as container:
        assert container.duration / av.time_base == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(("format", "frame"), [("mp3", 576), ("opus", 480), ("flac", 2304)])
def test_a_whole_file_holds_exactly_its_samples_wherever_its_last_frame_ends(format, frame):
    for count in (*range(10 * frame - 2, 10 * frame + 50), *range(10 * frame + 50, 11 * frame, 37)):
        data = encode_audio(tone(24_000, 2)[:count], format, input_rate=24_000, output_rate=24_000)
        assert len(play(data, format)) == count


@pytest.mark.parametrize("format", CONTENT_TYPES)
def test_streaming_holds_back_little_audio(format):
    early = AudioStreamEncoder(format, **RATES).push(tone(22_050, 0.5))
    held_back = 0.5 - len(play(early, format)) / 24_000
    assert held_back < (0.003 if format in ("pcm", "wav") else 0.12)


@pytest.mark.parametrize("format", CONTENT_TYPES)
@pytest.mark.parametrize("count", [0, 1, 30])
def test_next_to_no_samples_still_make_a_file(format, count):
    samples = np.zeros(count, np.float32)
    for data in (stream(samples, format), encode_audio(samples, format, **RATES)):
        decoded = play(data, format)
        assert len(decoded) < 4000 and np.abs(decoded).max(initial=0) < 1e-3


def test_loud_and_non_finite_samples_clip():
    samples = np.array([1, 1.5, -1.5, np.inf, np.nan, 0.5], np.float32)
    data = stream(samples, "pcm", input_rate=24_000)
    assert np.frombuffer(data, "<i2").tolist() == [32767, 32767, -32768, 32767, 0, 16384]


@pytest.mark.parametrize("speed", [0.25, 0.5, 1.3, 2, 4])
def test_speed_changes_the_length_and_keeps_the_pitch(speed):
    decoded = play(stream(tone(22_050), "pcm", speed=speed), "pcm")
    assert len(decoded) == round(24_000 / speed)
    assert np.abs(np.fft.rfft(decoded, 96_000)).argmax() / 4 == pytest.approx(440, abs=3)


@pytest.mark.parametrize("speed", [0.25, 0.8, 1.5, 4])
def test_speed_keeps_the_end_of_the_audio(speed):
    ending = np.r_[np.zeros(20_000, np.float32), tone(22_050, 0.05)]
    abrupt, roomy = (play(stream(np.pad(ending, (0, n)), "pcm", speed=speed), "pcm") for n in (0, 9000))
    assert (abrupt**2).sum() == pytest.approx((roomy**2).sum(), rel=0.01)


@pytest.mark.parametrize("speed", [0.2, 4.1, float("nan")])
def test_a_speed_out_of_range_is_refused(speed):
    with pytest.raises(InvalidRequestError, match="speed"):
        AudioStreamEncoder("pcm", **RATES, speed=speed)


@pytest.mark.parametrize(("format", "rate"), [("opus", 44_100), ("mp3", 96_000), ("aac", 23_000), ("wav", 0)])
def test_a_rate_that_the_format_cannot_carry_is_refused(format, rate):
    with pytest.raises(InvalidRequestError, match=f"{format} cannot carry {rate} Hz; it takes .*8000"):
        check_sample_rate(format, rate)


@pytest.mark.parametrize("format", DEMUXERS)
@pytest.mark.parametrize("rate", [8_000, 48_000])
def test_the_output_rate_keeps_the_duration(format, rate):
    assert 0.999 < len(play(stream(tone(22_050), format, output_rate=rate), format)) / 24_000 < 1.2


def test_resampling_keeps_the_tone():
    samples = resample(tone(44_100), 44_100, 16_000)
    assert samples.dtype == np.float32
    np.testing.assert_allclose(samples[200:-200], tone(16_000)[200:-200], atol=1e-4)
