import asyncio

import zmq

from omnirt.engine.workers.client import WorkerClient
from omnirt.protocol.worker import Heartbeat, Host
from omnirt.worker import sockets


async def test_lost_event_disconnects_the_client_and_nothing_after_it_is_delivered():
    events, secret = [], sockets.new_secret()
    client = WorkerClient(Host(ip="127.0.0.1"), "events", secret, events.append)
    with zmq.Context() as context, sockets.connect(context, client.endpoint, secret) as worker:
        for number in (0, 1, 3):
            sockets.send(worker, (number, Heartbeat(number)))
        while not client.disconnected and len(events) < 3:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    client.close()
    assert events == [Heartbeat(0), Heartbeat(1)]
