"""The ZeroMQ sockets between the engine and its workers. Large tensors travel out of band."""

import contextlib
import uuid
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import torch
import zmq

from omnirt.protocol import serialization
from omnirt.protocol.worker import Host

T = TypeVar("T")

_ALIGNMENT = 64
_SHARED_FILE = msgspec.msgpack.Decoder(tuple[str, list[int]])  # its name, and the size of each buffer in it


def new_secret() -> str:
    return zmq.curve_keypair()[1].decode()


def listen(context: zmq.Context[Any], host: Host, name: str, secret: str | None) -> tuple[zmq.Socket[Any], str]:
    """Bind a receiving socket and return it with its endpoint: a file in a private folder, or a port with a secret."""
    socket = _socket(context, zmq.PULL)
    if host.ip is None:
        socket.bind(f"ipc://{host.folder}/{name}")
    else:
        assert secret
        # A CURVE handshake needs the server's public key, which is derived from the secret and never sent.
        socket.curve_server, socket.curve_secretkey = True, secret.encode()
        socket.ipv6 = ":" in host.ip
        socket.bind(f"tcp://[{host.ip}]:*" if socket.ipv6 else f"tcp://{host.ip}:*")
    return socket, socket.getsockopt_string(zmq.LAST_ENDPOINT)


def make_sender(context: zmq.Context[Any], endpoint: str, secret: str | None) -> zmq.Socket[Any]:
    """Create a sending socket for `endpoint`, without connecting it."""
    socket = _socket(context, zmq.PUSH)
    if secret and endpoint.startswith("tcp:"):
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_serverkey, socket.ipv6 = zmq.curve_public(secret.encode()), "[" in endpoint
    return socket


def connect(context: zmq.Context[Any], endpoint: str, secret: str | None) -> zmq.Socket[Any]:
    socket = make_sender(context, endpoint, secret)
    socket.connect(endpoint)
    return socket


def _socket(context: zmq.Context[Any], kind: int) -> zmq.Socket[Any]:
    socket: zmq.Socket[Any] = context.socket(kind)
    socket.sndhwm = socket.rcvhwm = 0  # Admission and acks bound what is in flight, so a step never blocks on a send.
    socket.linger = 0
    return socket


def _pack(message: object, shared_folder: str | None) -> list[bytes | memoryview]:
    """Return the frames: [message], [message, shared file] or [message, b"", *large tensors]."""
    buffers: list[memoryview] = []
    head = serialization.encode(message, buffers)
    if buffers and shared_folder:
        path, sizes = Path(shared_folder, uuid.uuid4().hex), [len(buffer) for buffer in buffers]
        try:
            with path.open("xb") as file:
                for offset, buffer in zip(_offsets(sizes), buffers, strict=False):
                    file.seek(offset)
                    file.write(buffer)
            return [head, msgspec.msgpack.encode((path.name, sizes))]
        except OSError:  # By default a container has only 64 MB of shared memory.
            with contextlib.suppress(OSError):
                path.unlink()
    return [head, b"", *buffers] if buffers else [head]


def send(socket: zmq.Socket[Any], message: object, shared_folder: str | None = None) -> None:
    """Send a message. Given the receiver's `shared_folder`, large tensors go through a file in shared memory."""
    *earlier, last = _pack(message, shared_folder)
    for frame in earlier:  # `send_multipart` would cost more than encoding a step's report.
        socket.send(frame, zmq.SNDMORE, copy=False)
    socket.send(last, copy=False)


def receive(socket: zmq.Socket[Any]) -> list[zmq.Frame]:
    frames = [socket.recv(copy=False)]
    while frames[-1].more:
        frames.append(socket.recv(copy=False))
    return frames


class Unpacker(Generic[T]):
    """Decodes the frames of a message from `send`."""

    def __init__(self, message_type: Any, shared_folder: str | None = None) -> None:
        self._decoder = serialization.MessageDecoder[T](message_type)
        self._shared_folder = shared_folder

    def __call__(self, frames: Sequence[zmq.Frame]) -> T:
        buffers = [frame.buffer for frame in frames[2:]]
        if len(frames) == 2 and self._shared_folder:
            name, sizes = _SHARED_FILE.decode(frames[1].buffer)
            path = Path(self._shared_folder, Path(name).name)
            # Unlike Python's mmap, this keeps no descriptor open. The mapping is freed with its last tensor.
            mapped = torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8).numpy().data
            path.unlink()
            buffers = [mapped[offset : offset + size] for offset, size in zip(_offsets(sizes), sizes, strict=False)]
        return self._decoder.decode(frames[0].buffer, buffers)


def _offsets(sizes: Sequence[int]) -> list[int]:
    return [0, *accumulate(size + -size % _ALIGNMENT for size in sizes)]
