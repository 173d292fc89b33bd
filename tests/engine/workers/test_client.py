import asyncio

import zmq

from omnirt.engine.workers.client import WorkerClient
from omnirt.protocol.worker import Heartbeat, Host
from omnirt.worker import sockets


async def test_lost_notice_cuts_the_line_and_nothing_after_it_is_heard():
    heard, secret = [], sockets.new_secret()
    line = WorkerClient(Host(ip="127.0.0.1"), "notices", secret, heard.append)
    with zmq.Context() as context, sockets.connect(context, line.endpoint, secret) as worker:
        for number in (0, 1, 3):
            sockets.send(worker, (number, Heartbeat(number)))
        while not line.cut and len(heard) < 3:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    line.close()
    assert heard == [Heartbeat(0), Heartbeat(1)]
