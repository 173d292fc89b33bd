import io
import socket
import struct

import av
import numpy as np
import pytest
from PIL import Image

from omnirt.errors import InvalidRequestError

pytestmark = pytest.mark.asyncio(loop_scope="module")
RATE = 16_000


def sweep(rate=RATE, seconds=1.0):
    """A rising tone that fades in and out, so that a shift, a gain or a wrong rate all show."""
    t = np.arange(round(rate * seconds)) / rate
    return (0.5 * np.sin(np.pi * t / seconds) * np.sin(2 * np.pi * (200 * t + 300 * t * t))).astype(np.float32)


class Unseekable:
    def __init__(self, file):
        self.write = file.write


def save(muxer, codec, channels=None, *, rate=RATE, layout="mono", live=False, video_codec=None, **options):
    channels = np.stack([sweep(rate)] * av.AudioLayout(layout).nb_channels if channels is None else channels)
    file = io.BytesIO()
    with av.open(Unseekable(file) if live else file, "w", muxer, container_options=options) as container:
        video = container.add_stream(video_codec, 5, width=32, height=32) if video_codec else None
        audio = container.add_stream(codec, rate, {"strict": "experimental"}, layout=layout)
        if video_codec == "png":
            video.pix_fmt, video.disposition = "rgb24", av.stream.Disposition.attached_pic
        if video:
            container.mux(video.encode(av.VideoFrame.from_image(Image.new("RGB", (32, 32)))) + video.encode())
        frame = av.AudioFrame.from_ndarray(channels.T.reshape(1, -1).copy(), "flt", layout)
        frame.rate, frame.pts = rate, 0
        container.mux(audio.encode(frame) + audio.encode())
    return file.getvalue()


def wav(samples=None, *, size=None, before=b"", after=b"", rate=RATE):
    body = (sweep() if samples is None else np.asarray(samples, "<f4")).tobytes()
    fmt = struct.pack("<4sIHHIIHH", b"fmt ", 16, 3, 1, rate, 4 * rate, 4, 32)
    rest = b"WAVE" + fmt + before + b"data" + struct.pack("<I", len(body) if size is None else size) + body + after
    return b"RIFF" + struct.pack("<I", len(rest) if size is None else size) + rest


async def decode(decoder, data, max_seconds=10):
    return await decoder.audio(data, sample_rate=RATE, max_seconds=max_seconds)


async def refusal(decoder, data, max_seconds=10):
    with pytest.raises(InvalidRequestError) as caught:
        await decode(decoder, data, max_seconds)
    assert caught.value.param is None
    return caught.value.code, str(caught.value)


EXACT = {
    "wav 16": (1e-4, lambda: save("wav", "pcm_s16le")),
    "wav 8": (1e-2, lambda: save("wav", "pcm_u8")),
    "wav 24 extensible 96 kHz": (1e-4, lambda: save("wav", "pcm_s24le", rate=96_000, layout="stereo")),
    "wav 32": (1e-6, lambda: save("wav", "pcm_s32le")),
    "wav double": (0, lambda: save("wav", "pcm_f64le")),
    "wav A-law": (2e-2, lambda: save("wav", "pcm_alaw", rate=8_000)),
    "wav mu-law": (2e-2, lambda: save("wav", "pcm_mulaw", rate=8_000)),
    "rf64": (1e-4, lambda: save("wav", "pcm_s16le", rf64="always")),
    "wav size 0": (0, lambda: wav(size=0)),
    "wav size unknown": (0, lambda: wav(size=0xFFFFFFFF)),
    "wav size too big": (0, lambda: wav(size=0x7FFFF000)),
    "wav extra chunks": (
        0,
        lambda: wav(before=b"JUNK\3\0\0\0abc\0", after=b"LIST\x10\0\0\0INFOINAM\4\0\0\0\xe9\xff\0\0"),
    ),
    "flac": (1e-4, lambda: save("flac", "flac", rate=44_100)),
    "flac streamed": (1e-4, lambda: save("flac", "flac", live=True)),
    "flac 7.1": (1e-4, lambda: save("flac", "flac", layout="7.1")),
    "aiff": (1e-4, lambda: save("aiff", "pcm_s16be")),
    "caf": (1e-4, lambda: save("caf", "pcm_s16le")),
    "alac": (1e-4, lambda: save("ipod", "alac")),
}
LOSSY = {
    "mp3 with cover": lambda: save("mp3", "libmp3lame", rate=44_100, layout="stereo", video_codec="png"),
    "mp3 with trailing tag": lambda: save("mp3", "libmp3lame", live=True) + b"TAG" + b"x" * 125,
    "m4a moov last": lambda: save("ipod", "aac"),
    "fragmented mp4": lambda: save("mp4", "aac", live=True, movflags="empty_moov", frag_duration="200000"),
    "adts": lambda: save("adts", "aac"),
    "3gp": lambda: save("3gp", "aac"),
    "ogg opus": lambda: save("ogg", "libopus", rate=48_000),
    "ogg vorbis": lambda: save("ogg", "vorbis", rate=44_100, layout="stereo"),
    "live webm": lambda: save("webm", "libopus", rate=48_000, live=True),
    "video": lambda: save("mp4", "aac", video_codec="libx264"),
}


@pytest.mark.parametrize("name", EXACT)
async def test_lossless_variant_gives_the_clean_samples(decoder, name):
    tolerance, make = EXACT[name]
    samples = await decode(decoder, make(), max_seconds=1)
    assert samples.dtype == np.float32
    np.testing.assert_allclose(samples, sweep(), rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", LOSSY)
async def test_lossy_variant_gives_the_clean_audio(decoder, name):
    samples = await decode(decoder, LOSSY[name]())
    assert RATE <= len(samples) < 1.15 * RATE
    delay = np.correlate(samples, sweep()).argmax()
    assert np.std(samples[delay : delay + RATE] - sweep()) < 0.1 * np.std(sweep())


async def test_amr_is_read(decoder):
    frame_of_20_ms = b"\x3c" + bytes(range(31))
    assert len(await decode(decoder, b"#!AMR\n" + frame_of_20_ms * 50)) == RATE


@pytest.mark.parametrize(
    ("layout", "gains", "level"),
    [
        ("stereo", [1, 0], 1),
        ("stereo", [0, 1], 1),
        ("stereo", [1, -1], 1),
        ("stereo", [1, 0.5], 0.75),
        ("stereo", [0, 0], 0),
        ("5.1", [0, 0, 1, 0, 0, 0], 1),
        ("5.1", [0.5, 0.5, 0.5, 1, 0, 0], 0.5),
    ],
)
async def test_channels_mix_without_losing_level(decoder, layout, gains, level):
    data = save("wav", "pcm_f32le", [gain * sweep() for gain in gains], layout=layout)
    np.testing.assert_allclose(await decode(decoder, data), level * sweep(), atol=1e-6)


async def test_a_quiet_speaker_on_the_other_channel_is_kept(decoder):
    loud, quiet = np.r_[sweep(), 0 * sweep()], np.r_[0 * sweep(), 0.01 * sweep()]
    data = save("wav", "pcm_f32le", [loud, quiet], layout="stereo")
    np.testing.assert_allclose(await decode(decoder, data), loud + quiet, atol=1e-6)


async def test_joined_files_of_different_formats_are_decoded_in_full(decoder):
    parts = [save("adts", "aac"), save("adts", "aac", rate=44_100, layout="stereo")]
    first, second = [await decode(decoder, part) for part in parts]
    np.testing.assert_allclose(await decode(decoder, b"".join(parts)), np.r_[first, second], atol=0.02)


@pytest.mark.parametrize("name", ["live webm", "fragmented mp4", "adts"])
async def test_a_recording_that_was_cut_off_is_good_up_to_the_cut(decoder, name):
    data = LOSSY[name]()
    whole, cut = await decode(decoder, data), await decode(decoder, data[: len(data) * 3 // 4])
    np.testing.assert_allclose(cut[: RATE // 2], whole[: RATE // 2], atol=1e-4)


async def test_damage_throughout_is_refused_rather_than_skipped(decoder):
    data = bytearray(save("ipod", "aac", rate=44_100))
    data[1000:5000] = b"\xff" * 4000
    code, message = await refusal(decoder, bytes(data))
    assert code == "invalid_media" and "damaged" in message


async def test_float_samples_beyond_full_scale_are_clipped(decoder):
    assert (await decode(decoder, wav([3e38, -2, 0.5]))).tolist() == [1, -1, 0.5]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "22 bytes"),
        (wav([]), "no samples"),
        (wav([0, np.nan]), "NaN"),
        (wav([0, np.inf]), "infinite"),
        (wav([0, 0], rate=2_000_000), "2000000 Hz"),
    ],
    ids=["empty", "html", "no samples", "nan", "inf", "rate"],
)
async def test_a_bad_file_is_refused_with_its_cause(decoder, data, cause):
    code, message = await refusal(decoder, data)
    assert code == "invalid_media" and cause in message


async def test_stated_length_over_the_limit_is_refused_before_decoding(decoder):
    error = await refusal(decoder, wav(np.full(3 * RATE, np.nan)), max_seconds=2)
    assert error == ("limit_exceeded", "the audio lasts 3 s and the limit is 2 s")


async def test_unstated_length_over_the_limit_is_refused(decoder):
    code, message = await refusal(decoder, LOSSY["live webm"](), max_seconds=0.5)
    assert code == "limit_exceeded" and "0.5 s" in message


async def test_codec_padding_does_not_break_the_limit(decoder):
    assert len(await decode(decoder, LOSSY["adts"](), max_seconds=1)) == RATE


@pytest.mark.parametrize(
    "playlist",
    [
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n",
        "ffconcat version 1.0\nfile '{}'\n",
        '<MPD profiles="urn:mpeg:dash:profile:isoff-on-demand:2011"><Period><AdaptationSet mimeType="audio/aac">'
        "<Representation><BaseURL>{}</BaseURL></Representation></AdaptationSet></Period></MPD>",
    ],
    ids=["hls", "concat", "dash"],
)
async def test_a_playlist_is_refused_and_opens_nothing(decoder, tmp_path, playlist):
    (tmp_path / "a.aac").write_bytes(save("adts", "aac"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        for target in (tmp_path / "a.aac", f"http://127.0.0.1:{server.getsockname()[1]}/a.aac"):
            code, message = await refusal(decoder, playlist.format(target).encode())
            assert code == "invalid_media" and "playlists" in message
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


async def test_a_format_that_ffmpeg_reads_but_is_not_listed_is_refused(decoder):
    code, message = await refusal(decoder, save("nut", "pcm_s16le"))
    assert code == "invalid_media" and "supported format" in message
