"""The MP4 writer, read back by FFmpeg."""

import ctypes
import resource
from contextlib import closing

import av
import numpy as np
import pytest

from omnirt.errors import EngineError
from omnirt.media.mp4 import Mp4Writer

RATE = 32_000
COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (0, 0, 0), (255, 255, 255), (128, 128, 128), (200, 120, 40)]


def write(path, frames, samples=None, fps=24, piece=17):
    with closing(Mp4Writer(path, frames.shape[2], frames.shape[1], fps, 0 if samples is None else RATE)) as writer:
        if samples is not None:
            writer.set_audio(samples)
        for at in range(0, len(frames), piece):
            writer.write(frames[at : at + piece])
        writer.finish()
    return path


def decoded(path, **stream):
    with av.open(path) as container:
        return list(container.decode(**stream))


def noise(frames):
    return np.random.default_rng(0).integers(0, 256, (frames, 32, 48, 3), np.uint8)


@pytest.mark.parametrize("size", [(32, 48), (768, 1344), (33, 47)])
def test_colours_are_tagged_and_come_back(tmp_path, size):
    frames = np.broadcast_to(np.array(COLOURS, np.uint8)[:, None, None], (len(COLOURS), *size, 3))
    back = decoded(write(tmp_path / "a.mp4", frames), video=0)
    assert {(f.colorspace, f.color_range, f.color_primaries, f.color_trc) for f in back} == {(1, 1, 1, 1)}
    for frame, colour in zip(back, COLOURS, strict=True):
        y, u, v = frame.to_ndarray(format="yuv444p").mean((1, 2))
        y, u, v = (y - 16) * 255 / 219, (u - 128) * 255 / 224, (v - 128) * 255 / 224
        by_bt709 = [y + 1.5748 * v, y - 0.1873 * u - 0.4681 * v, y + 1.8556 * u]
        assert (frame.height, frame.width) == size and by_bt709 == pytest.approx(colour, abs=2)


@pytest.mark.parametrize(("fps", "surplus"), [(24, 700), (24, -3000), (30000 / 1001, 0)])
def test_audio_has_the_videos_length_and_a_click_falls_on_its_flash(tmp_path, fps, surplus):
    frames, length = np.zeros((107, 32, 48, 3), np.uint8), round(107 / fps * RATE)
    samples, click = np.zeros((2, length + surplus), np.float32), round(90 / fps * RATE)
    frames[90], samples[0, click], samples[1, click + 100] = 255, 0.9, 0.9
    path = write(tmp_path / "a.mp4", frames, samples, fps)
    with av.open(path) as container:
        video, audio = container.streams
        assert (video.codec.name, audio.codec.name, audio.layout.name, audio.rate) == ("h264", "aac", "stereo", RATE)
        assert (video.frames, video.start_time, audio.start_time) == (107, 0, 0)
        for stream in (video, audio):
            assert float(stream.duration * stream.time_base) == pytest.approx(107 / fps, abs=0.001)
    flash = max(decoded(path, video=0), key=lambda frame: frame.to_ndarray(format="gray").mean())
    track = np.concatenate([frame.to_ndarray() for frame in decoded(path, audio=0)], 1)
    assert flash.time == pytest.approx(90 / fps) and list(track.argmax(1)) == [click, click + 100]


def test_silent_video_has_one_track_and_its_index_first_however_its_frames_came(tmp_path):
    data = write(tmp_path / "a:b %d.mp4", noise(20)).read_bytes()
    assert 0 < data.index(b"moov") < data.index(b"mdat") and data.count(b"trak") == 1
    assert data == write(tmp_path / "b.mp4", noise(20), piece=1).read_bytes()


def test_disk_that_fills_at_any_point_is_an_os_error(tmp_path):
    size, before = write(tmp_path / "a.mp4", noise(30)).stat().st_size, resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in (0, size // 2, size - 500, size - 1):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
        try:
            with pytest.raises(OSError, match="File too large"):
                write(tmp_path / "b.mp4", noise(30))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_audio_that_is_not_finite_is_an_error_and_not_silence(tmp_path):
    with pytest.raises(EngineError, match="not finite"):
        write(tmp_path / "a.mp4", noise(2), np.full((2, 100), np.nan, np.float32))


def test_the_same_frames_give_the_same_file_whatever_memory_held(tmp_path):
    fill_new_memory, files = -6, set()  # glibc's M_PERTURB
    random = np.random.default_rng(0)
    scene = random.integers(0, 150, (48, 64, 3), np.uint8)
    frames = np.stack([np.roll(scene, n, 1) + random.integers(0, 100, scene.shape, np.uint8) for n in range(107)])
    try:
        for byte in range(1, 255, 16):
            ctypes.CDLL(None).mallopt(fill_new_memory, byte)
            files.add(write(tmp_path / "a.mp4", frames).read_bytes())
    finally:
        ctypes.CDLL(None).mallopt(fill_new_memory, 0)
    assert len(files) == 1
