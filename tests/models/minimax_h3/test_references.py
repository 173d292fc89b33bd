import asyncio
import io
import os
import random
import shutil
from fractions import Fraction

import numpy as np
import pillow_heif
import psutil
import pytest
import pytest_asyncio
import torch
from PIL import ExifTags, Image

from omnirt.config.schema import MIB, Limits
from omnirt.errors import InvalidRequestError
from omnirt.media.decoder import MediaDecoder
from omnirt.models.minimax_h3.inputs import CanvasConfig, H3Inputs
from omnirt.models.minimax_h3.references import ReferenceLoader, probe_files
from omnirt.models.minimax_h3.request import validate_request
from omnirt.protocol import serialization
from omnirt.protocol.diffusion import Attachment, DiffusionParams
from omnirt.protocol.payload import from_payload
from tests.support.media_files import AudioTrack, clip, frame_indices, pattern, tones

pytestmark = pytest.mark.asyncio(loop_scope="module")

CANVAS = CanvasConfig(64, 64 * 128, 128)
UPRIGHT = np.asarray(Image.fromarray(pattern(0)).resize((160, 128), Image.Resampling.LANCZOS))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def decoder():
    async with MediaDecoder(max_children=2, timeout_s=60) as pool:
        yield pool


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("references")
    Image.fromarray(pattern(0)).save(folder / "image.png")
    clip(folder / "silent.mp4")
    clip(folder / "sounding.mov", sound=AudioTrack(tones(2)))
    clip(folder / "damaged.mp4", sound=AudioTrack(tones(2), codec="aac", damage=True))
    AudioTrack(tones(3, pitches=(300, 500))).save(folder / "voice.wav")
    return {path.stem: path for path in folder.iterdir()}


def attached(*paths, **last):
    files = [Attachment(path, f"file {index}") for index, path in enumerate(paths)]
    return [*files[:-1], Attachment(paths[-1], files[-1].param, **last)]


async def prepare(decoder, *paths, frames=107, overlap=True, **last):
    sources = await probe_files(decoder, attached(*paths, **last), Limits())
    return await ReferenceLoader(decoder, Limits(), CANVAS, frames).load_references(sources, overlap=overlap)


def distance(ours, expected):
    assert tuple(ours.shape) == expected.shape
    return np.abs(np.asarray(ours, float) - expected)


def still(path, pixels, orientation=None, **options):
    exif = Image.Exif()
    if orientation:
        exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(np.ascontiguousarray(pixels)).save(path, exif=exif.tobytes(), **options)
    return path


def blank(size):
    return lambda index: np.zeros((size[1], size[0], 3), np.uint8)


def children():
    return {child for child in psutil.Process().children() if child.is_running()}


async def test_references_keep_their_order_with_or_without_overlap_and_use_no_rng(decoder, files):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2], torch.get_rng_state()

    before, paths = states(), [files[name] for name in ("silent", "voice", "image", "sounding")]
    overlapped, serial = await prepare(decoder, *paths), await prepare(decoder, *paths, overlap=False)
    assert serialization.encode(states()) == serialization.encode(before)
    assert serialization.encode(overlapped) == serialization.encode(serial)
    silent, voice, image, sounding = overlapped
    assert [each.kind for each in overlapped] == ["video", "audio", "image", "video"]
    assert silent.audio is image.audio is voice.frames is None
    assert frame_indices(silent.frames) == frame_indices(sounding.frames) == list(range(48))
    assert np.array_equal(image.frames[0], UPRIGHT)
    assert np.array_equal(voice.audio, tones(3, pitches=(300, 500)))
    assert np.array_equal(sounding.audio, tones(2))


def see_through(index):
    pixels = np.dstack([pattern(index), np.full((256, 320), 255, np.uint8)])
    pixels[:64, -64:] = 0
    return pixels


CLIPS = {
    "turned left.mp4": {"draw": lambda index: np.rot90(pattern(index), -1), "turn": (90,)},
    "turned right.mov": {"draw": lambda index: np.rot90(pattern(index)), "turn": (-90,)},
    "mirrored.mp4": {"draw": lambda index: pattern(index)[:, ::-1], "turn": (0, True)},
    "wide pixels.mp4": {"draw": lambda index: pattern(index, (160, 256)), "sample_aspect_ratio": Fraction(2)},
    "10-bit.mp4": {"pix_fmt": "yuv420p10le"},
    "muted.mp4": {"sound": AudioTrack(0 * tones(2), codec="aac")},
    "begins late.ts": {"ticks": range(100, 148)},
    "b-frames.avi": {"codec": "mpeg4", "max_b_frames": 2},
    "h264.avi": {},
    "rounded times.mkv": {},
}


@pytest.mark.parametrize("name", CLIPS)
async def test_a_clip_gives_the_frames_of_a_clean_one_however_it_was_saved(decoder, files, tmp_path, name):
    clean, ours = await prepare(decoder, files["silent"], clip(tmp_path / name, **CLIPS[name]))
    assert frame_indices(ours.frames) == list(range(48))
    assert distance(ours.frames, clean.frames.numpy()).mean() < 2
    assert ours.audio is None


async def test_a_transparent_clip_is_laid_over_white(decoder, tmp_path):
    [ours] = await prepare(decoder, clip(tmp_path / "a.mov", draw=see_through, codec="qtrle", pix_fmt="argb"))
    assert frame_indices(ours.frames) == list(range(48))
    assert ours.frames[:, :8, -8:].min() == 255


@pytest.mark.slow
async def test_a_turned_hdr_clip_is_upright_and_tone_mapped(decoder, files, tmp_path):
    hlg = {"pix_fmt": "yuv420p10le", "color_trc": 18, "color_primaries": 9, "colorspace": 9}
    clean, ours = await prepare(decoder, files["silent"], clip(tmp_path / "a.mov", **CLIPS["turned right.mov"], **hlg))
    assert distance(ours.frames, clean.frames.numpy()).mean() > 3
    red, green, _ = ours.frames[0, 8, 8].tolist()
    assert red > 2 * green


async def test_a_varying_rate_shows_each_frame_for_its_time(decoder, tmp_path):
    ticks = [*range(0, 60, 1), *range(60, 120, 10), *range(120, 150, 5), 149]
    [ours] = await prepare(decoder, clip(tmp_path / "a.mkv", ticks, 60))
    shown = np.array(ticks)[frame_indices(ours.frames)] / 60
    expected = [max(tick for tick in ticks if tick / 60 < (slot + 0.5) / 24) / 60 for slot in range(60)]
    assert shown.tolist() == expected


async def test_start_time_shifts_frames_and_audio_alike_and_both_are_cut_to_the_output(decoder, tmp_path):
    sweep = np.linspace(-1, 1, 17 * 32_000, dtype=np.float32)[None]
    path = clip(tmp_path / "a.mov", [*range(0, 240, 24), *range(240, 408)], sound=AudioTrack(sweep))
    [ours] = await prepare(decoder, path, start_s=9.5)
    assert frame_indices(ours.frames) == [9] * 12 + list(range(10, 105))
    assert np.array_equal(ours.audio, sweep[[0, 0], 304_000:][:, :142_666])


def surround(stereo):
    return np.concatenate([stereo, 0 * stereo[:1], tones(2, pitches=(50,)), 0 * stereo])


SOUNDS = {
    "mono": (AudioTrack(tones(2, pitches=(440,))), tones(2, pitches=(440, 440))),
    "5.1": (AudioTrack(surround(tones(2))), tones(2)),
    "48 kHz": (AudioTrack(tones(2, 48_000), 48_000), tones(2)),
    "late": (AudioTrack(tones(1.5), start_s=0.5), np.pad(tones(1.5), [(0, 0), (16_000, 0)])),
    "gap": (AudioTrack(tones(2), gap=(0.5, 1)), tones(2) * (np.arange(64_000) // 16_000 != 1)),
}


@pytest.mark.parametrize("name", SOUNDS)
async def test_a_soundtrack_is_stereo_and_in_step_however_it_was_saved(decoder, tmp_path, name):
    sound, expected = SOUNDS[name]
    [ours] = await prepare(decoder, clip(tmp_path / ("a.mkv" if name == "gap" else "a.mov"), sound=sound))
    assert distance(ours.audio, expected).mean() < 1e-4


async def test_loud_surround_centre_is_downmixed_to_both_channels_unclipped(decoder, tmp_path):
    loud = 2.4 * tones(2, pitches=(440, 440, 440, 0, 440, 440))
    [ours] = await prepare(decoder, AudioTrack(loud).save(tmp_path / "a.wav"))
    assert distance(ours.audio, 2.5 * tones(2, pitches=(440, 440))).max() < 1e-3


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [("mp3", "mp3"), ("m4a", "aac"), ("aac", "aac"), ("flac", "flac"), ("ogg", "libopus"), ("mka", "alac")],
)
async def test_a_recording_of_the_longest_length_is_taken_in_any_format(decoder, tmp_path, suffix, codec):
    path = AudioTrack(tones(15, 16_000, (440,)), 16_000, codec).save(tmp_path / f"a.{suffix}")
    [ours] = await prepare(decoder, path, frames=124)
    assert ours.audio.shape == (2, 165_333)
    assert np.abs(np.fft.rfft(ours.audio[1, 32_000:64_000].numpy())).argmax() == 440


async def test_a_length_is_right_where_packets_round_it_or_include_the_delay_of_the_codec(decoder, tmp_path):
    rounded = AudioTrack(tones(2, 44_100), 44_100, "pcm_s16le").save(tmp_path / "a.mka")
    delayed = AudioTrack(tones(15, 8000), 8000, "mp3").save(tmp_path / "a.mp3")
    for path, seconds in ((rounded, 2), (delayed, 15)):
        [source] = await probe_files(decoder, attached(path), Limits())
        assert source.info.seconds == pytest.approx(seconds, rel=0.005)


async def test_a_clip_that_is_sent_as_audio_gives_its_soundtrack(decoder, files):
    [ours] = await prepare(decoder, files["sounding"], kind="audio")
    assert (ours.kind, ours.frames) == ("audio", None)
    assert np.array_equal(ours.audio, tones(2))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "heic", "avif"])
async def test_an_image_that_was_stored_on_its_side_is_upright(decoder, tmp_path, suffix):
    pillow_heif.register_heif_opener()
    [ours] = await prepare(decoder, still(tmp_path / f"a.{suffix}", np.rot90(pattern(0)), 6))
    assert distance(ours.frames[0], UPRIGHT).mean() < 2


async def test_16_bit_and_transparent_images_look_as_in_a_viewer(decoder, tmp_path):
    grey = still(tmp_path / "grey.png", np.full((256, 256), 257 * 90, np.uint16))
    deep, clear = await prepare(decoder, grey, still(tmp_path / "clear.png", see_through(0)))
    assert deep.frames.unique().tolist() == [90]
    assert clear.frames[0, :24, -24:].min() == 255


def padded(path, mebibytes):
    return written(path, path.read_bytes().ljust(mebibytes * MIB + 1, b"\x7f"))


def written(path, data):
    path.write_bytes(data)
    return path


REFUSED = {
    "image is 255x300, and each side must be from 256 to 5760": lambda to: still(to / "a.png", blank((255, 300))(0)),
    "image is 5761x2400, and each side": lambda to: still(to / "a.jpg", np.zeros((2400, 5761), np.uint8)),
    "image is 256x641, and its width must be from 0.4": lambda to: still(to / "a.png", blank((256, 641))(0)),
    "image has 31457281 bytes, and the limit is 30 MiB": lambda to: padded(still(to / "a.png", pattern(0)), 30),
    "audio has 15728641 bytes, and the limit is 15 MiB": lambda to: padded(AudioTrack(tones(2)).save(to / "a.wav"), 15),
    "file has 52428801 bytes, and the limit is 50 MiB": lambda to: padded(written(to / "a", b""), 50),
    "video is 160x120, and each side": lambda to: clip(to / "a.mp4", draw=blank((160, 120))),
    "video lasts 1.5 s, and it must last from 2 to 15 s": lambda to: clip(to / "a.mp4", range(36)),
    "video lasts 16 s, and it must last": lambda to: clip(to / "a.mkv", [0, 1, 383]),
    "video has 15 frames a second, and it must have from 23.976": lambda to: clip(to / "a.mp4", range(30), 15),
    "video has 72 frames a second": lambda to: clip(to / "a.mp4", range(144), 72),
    "audio lasts 1 s, and it must last": lambda to: AudioTrack(tones(1)).save(to / "a.wav"),
    "audio lasts 16 s, and it must last": lambda to: AudioTrack(tones(16)).save(to / "a.wav"),
    "file .4 bytes. is not an image, video or audio": lambda to: written(to / "a", b"text"),
    "file is empty": lambda to: written(to / "a", b""),
    "file cannot be read": lambda to: to / "absent",
}


@pytest.mark.parametrize("message", REFUSED)
async def test_a_refusal_names_the_reference_and_the_limit(decoder, files, tmp_path, message):
    with pytest.raises(InvalidRequestError, match=f"^file 1: the {message}"):
        await probe_files(decoder, attached(files["image"], REFUSED[message](tmp_path)), Limits())


@pytest.mark.parametrize(
    ("names", "last", "message"),
    [
        ("image " * 10, {}, "file 9: it is image reference number 10, and the limit is 9"),
        ("silent " * 4, {}, "file 3: it is video reference number 4, and the limit is 3"),
        ("voice " * 4, {}, "file 3: it is audio reference number 4, and the limit is 3"),
        ("image " * 13, {}, "file 12: the request has 13 references, and the limit is 12"),
        ("silent", {"start_s": 0.5}, "file 0: the video lasts 1.5 s from its start time of 0.5 s"),
        ("voice", {"start_s": 1e300}, "file 0: the audio lasts 0 s from its start time"),
        ("silent", {"start_s": -1}, "file 0: the start time must be 0 or more"),
        ("image", {"start_s": 1}, "file 0: an image has no start time"),
        ("silent", {"kind": "audio"}, "file 0: the file has no audio track"),
        ("voice", {"kind": "video"}, "file 0: the file has no video track"),
        ("silent", {"kind": "image"}, "file 0: .* is not an image"),
    ],
)
async def test_counts_kinds_and_start_times_are_checked(decoder, files, names, last, message):
    with pytest.raises(InvalidRequestError, match=message):
        await probe_files(decoder, attached(*map(files.get, names.split()), **last), Limits())


async def test_the_longest_output_is_a_valid_reference_and_leaves_room_for_no_other(decoder, files, tmp_path):
    longest = clip(tmp_path / "a.mkv", [0, 1, 361])
    with pytest.raises(InvalidRequestError, match=r"file 2: .* last 17\.08 s, and the limit is 15 s in all"):
        await probe_files(decoder, attached(longest, files["voice"], files["silent"]), Limits())


def joined(folder, size):
    """A stream whose frames change size after two seconds, which its header does not show."""
    first = clip(folder / "a.ts", range(10, 58))
    second = clip(folder / "b.ts", range(58, 64), draw=lambda index: pattern(index, size))
    return written(folder / "joined", first.read_bytes() + second.read_bytes())


async def test_a_clip_that_changes_shape_gets_bars_and_one_that_outgrows_the_limit_is_refused(decoder, tmp_path):
    [ours] = await prepare(decoder, joined(tmp_path, (160, 256)))
    assert frame_indices(ours.frames[:48]) == list(range(48))
    assert ours.frames[48:, :, :14].max() == 0
    assert ours.frames[48:, 8, 24, 0].min() > 180
    with pytest.raises(InvalidRequestError, match="file 0: a video frame is 5776x16 and the limit of a side is 5760"):
        await prepare(decoder, joined(tmp_path, (5776, 16)))


async def test_a_recording_is_measured_again_as_it_is_decoded(decoder, files, tmp_path):
    sources = await probe_files(decoder, attached(shutil.copyfile(files["voice"], tmp_path / "a.wav")), Limits())
    AudioTrack(tones(60)).save(tmp_path / "a.wav")
    with pytest.raises(InvalidRequestError, match="file 0: the audio lasts longer than the limit of 15 s"):
        await ReferenceLoader(decoder, Limits(), CANVAS, 107).load_references(sources)


async def test_a_truncated_image_is_rejected(decoder, tmp_path):
    Image.fromarray(pattern(0)).save(file := io.BytesIO(), "JPEG")
    with pytest.raises(InvalidRequestError, match=r"file 0: .* truncated"):
        await prepare(decoder, written(tmp_path / "a", file.getvalue()[:-300]))


async def accept(paths, limits=Limits(), **fields):  # noqa: B008
    return await validate_request(
        DiffusionParams("a fox", attachments=attached(*paths), **fields), limits, CANVAS, None
    )


async def test_keyframes_reach_the_pipeline_and_no_process_is_left(files):
    before = children()
    validated = await accept([files["image"]] * 2, aspect_ratio="2:1")
    sent = serialization.MessageDecoder(dict).decode(serialization.encode(await validated.prepare_inputs()))
    assert children() == before
    first, last = from_payload(sent, H3Inputs).keyframes
    assert (first.anchor, last.anchor) == ("first", "last")
    assert first.pixels.shape == last.pixels.shape == (64, 128, 3)
    assert [int((frame.pixels[:, 8, 0] > 110).sum()) for frame in (first, last)] == [21, 15]  # stretched; cropped


def make_blocking(path):
    """Replace the file with a pipe, so that opening it blocks for ever."""
    path.unlink()
    os.mkfifo(path)


async def test_a_bad_soundtrack_ends_the_work_under_way_and_drops_the_rest(files, tmp_path, monkeypatch):
    stuck = shutil.copyfile(files["silent"], tmp_path / "a")
    before, validated = children(), await accept([stuck, files["damaged"], files["image"], files["voice"]])
    make_blocking(stuck)
    started, decode = [], MediaDecoder._decode
    monkeypatch.setattr(
        MediaDecoder, "_decode", lambda *job, **more: started.append(os.fsdecode(job[2].path)) or decode(*job, **more)
    )
    # The video task never gets past its first file, so this also shows that the audio task does not wait for it.
    with pytest.raises(InvalidRequestError, match="file 1: its soundtrack cannot be used: the audio is damaged"):
        await validated.prepare_inputs()
    assert started == [str(stuck), str(files["damaged"])]
    assert children() == before


async def test_a_stuck_decoder_is_killed_at_the_deadline_or_on_a_cancel(files, tmp_path):
    stuck, limits = shutil.copyfile(files["silent"], tmp_path / "a"), Limits()
    before, validated = children(), await accept([stuck], limits)
    make_blocking(stuck)
    preparing = asyncio.create_task(validated.prepare_inputs())
    with await asyncio.to_thread(stuck.open, "wb"):  # It opens once the child has started to read.
        assert len(children() - before) == 1
        while not preparing.done():  # A server cancels again at every await.
            preparing.cancel()
            await asyncio.sleep(0)
        assert preparing.cancelled()
        assert children() == before
    assert limits.reference_timeout_s == 120
    validated.limits = Limits(reference_timeout_s=0.2)
    with pytest.raises(InvalidRequestError, match=r"file 0: decoding took longer than the limit of 0\.2 s"):
        await validated.prepare_inputs()
    assert children() == before
