"""Ways to ask a server for videos."""

import io

import av
import pytest

from tests.support.server import wait_until

QUICK = {"prompt": "A fox", "size": "64x32", "seconds": "4", "num_inference_steps": 2, "seed": 1}
# Its steps are short, so that a cancel is quick, and together they outlast any test.
SLOW = QUICK | {"size": "128x64", "seconds": "15", "num_inference_steps": 200}

# The official client marks its video methods so, since OpenAI's own model is withdrawn.
still_offered = pytest.mark.filterwarnings("ignore:The Sora API:DeprecationWarning")


def create(server, fields=QUICK, **options):
    fields = dict(fields)
    own = {name: fields.pop(name) for name in ("prompt", "size", "seconds")}
    return server.client.videos.create(model="any", **own, extra_body=fields, **options)


def ended(server, job):
    return server.client.videos.poll(job.id, poll_interval_ms=100)


def running(server, fields=SLOW, **options):
    job = create(server, fields, **options)
    wait_until(lambda: server.client.videos.retrieve(job.id).progress, "a first step")
    return job


def content(server, job):
    return server.client.videos.download_content(job.id).content


def tracks(mp4):
    """Each one's codec and seconds."""
    with av.open(io.BytesIO(mp4)) as file:
        return {stream.codec.name: round(float(stream.duration * stream.time_base), 2) for stream in file.streams}
