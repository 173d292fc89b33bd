import contextlib

import openai
import psutil
import pytest

from tests.support.media_files import AudioTrack, clip, tones
from tests.support.server import Server, gone, wait_until

pytestmark = [pytest.mark.extended, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


def decoders(server):
    found = set()
    for child in psutil.Process(server.process.pid).children():
        with contextlib.suppress(psutil.Error):
            if "omnirt.media.child" in child.cmdline():
                found.add(child)
    return found


def test_references_are_served_or_refused_and_a_stop_leaves_no_decoder(tiny_h3, tmp_path):
    good = clip(tmp_path / "good.mp4", sound=AudioTrack(tones(2, 44_100), 44_100, "aac"))
    damaged = clip(tmp_path / "damaged.mp4", sound=AudioTrack(tones(2), codec="aac", damage=True))
    asked = {"prompt": "a fox", "seconds": "4", "extra_body": {"num_inference_steps": 1}}
    with Server(tiny_h3, "--data-dir", tmp_path / "data") as server:
        videos, usual = server.client.videos, decoders(server)

        def ended(path):
            return videos.poll(videos.create(input_reference=path, **asked).id, poll_interval_ms=200)

        with pytest.raises(openai.BadRequestError, match="input_reference: the video lasts 1 s"):
            videos.create(input_reference=clip(tmp_path / "short.mp4", range(24)), **asked)
        assert "input_reference: its soundtrack cannot be used: the audio is damaged" in ended(damaged).error.message
        assert ended(good).status == "completed"
        assert decoders(server) == usual

        videos.create(input_reference=good, **asked)
        stuck = wait_until(lambda: decoders(server) - usual, "a decoder", 60)
        for child in stuck:
            child.suspend()
    assert all(map(gone, stuck | usual))
