"""Video requests whose uploads do not end."""

import time

from tests.support.diffusion.video_client import create, ended, still_offered
from tests.support.slow_clients import Sockets, is_readable, request_head

pytestmark = still_offered

BEGINNING = b'--b\r\nContent-Disposition: form-data; name="input_reference"; filename="a.png"\r\n\r\n' + bytes(1000)


def test_stalled_uploads_take_no_place_in_the_queue(h3):
    request = request_head("/v1/videos", Content_Type="multipart/form-data; boundary=b", Content_Length=10**6)
    with Sockets(h3.url) as sockets:
        stalled = [sockets.open(request, BEGINNING) for _ in range(40)]
        time.sleep(0.2)
        job = create(h3)
        assert ended(h3, job).status == "completed" and not any(map(is_readable, stalled))
        h3.client.videos.delete(job.id)
