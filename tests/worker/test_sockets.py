from pathlib import Path

import pytest
import torch
import zmq
from zmq.utils.monitor import recv_monitor_message

from omnirt.protocol.outputs import HiddenStates, StageOutput
from omnirt.protocol.worker import Address, ChunkBatch, Host, StageChunk
from omnirt.scratch import SHARED_MEMORY, Scratch, sweep
from omnirt.worker import sockets
from omnirt.worker.connector import PeerSender

TENSORS = [torch.randn(301, 127).bfloat16().T, torch.arange(5), torch.randn(200, 99)]
MESSAGES = [StageChunk("1", 0, n, StageOutput("1", 0, [HiddenStates(0, tensor)])) for n, tensor in enumerate(TENSORS)]


@pytest.fixture
def context():
    context = zmq.Context()
    context.rcvtimeo = 60_000
    yield context
    context.destroy(0)


@pytest.mark.parametrize("way", ["shared memory", "no shared memory", "tcp"])
def test_tensors_arrive_whole_and_leave_nothing_behind(context, way):
    with Scratch() as folder, Scratch(SHARED_MEMORY) as shared:
        secret, ip = (sockets.new_secret(), "127.0.0.1") if way == "tcp" else (None, None)
        host = Host("here", ip, str(folder), str(shared / "gone" if way == "no shared memory" else shared))
        inbox, endpoint = sockets.listen(context, host, "inbox", secret)
        send = PeerSender(context, Host("there") if way == "tcp" else host, secret)
        send(Address(endpoint, host), MESSAGES)
        frames = inbox.recv_multipart(copy=False)
        in_shared_memory = way == "shared memory"
        assert (sum(map(len, frames)) < 1000, any(shared.iterdir())) == (in_shared_memory, in_shared_memory)
        batch = sockets.Unpacker(ChunkBatch, host.shared_folder)(frames)
        assert not [fd for fd in Path("/proc/self/fd").iterdir() if fd.resolve().parent == shared]
        assert not any(shared.iterdir())
    for chunk, tensor in zip(batch.messages, TENSORS, strict=True):
        torch.testing.assert_close(chunk.output.items[0].states, tensor, atol=0, rtol=0)


@pytest.mark.parametrize("guess", [None, sockets.new_secret()], ids=["none", "wrong"])
def test_port_takes_nothing_from_a_sender_without_the_secret(context, guess):
    inbox, endpoint = sockets.listen(context, Host(ip="127.0.0.1"), "inbox", secret := sockets.new_secret())
    events = inbox.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
    (stranger := sockets.connect(context, endpoint, guess)).send(b"stranger")
    assert recv_monitor_message(events)["event"] == zmq.EVENT_DISCONNECTED
    (friend := sockets.connect(context, endpoint, secret)).send(b"friend")
    assert (inbox.recv(), inbox.poll(0)) == (b"friend", 0)
    del stranger, friend


@pytest.mark.parametrize("parent", [None, SHARED_MEMORY])
def test_sweep_takes_only_folders_that_nobody_holds(parent):
    with Scratch(parent) as held:
        (left := held.with_name(f"{held.name}-left")).mkdir()
        (left / "segment").touch()
        sweep()
        assert (held.exists(), left.exists()) == (True, False)
