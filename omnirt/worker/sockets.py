"""ZeroMQ as the engine and its workers use it. Large tensors travel beside their message, not in it."""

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
Frames = list[bytes | memoryview]

_ALIGNMENT = 64
_FILES = msgspec.msgpack.Decoder(tuple[str, list[int]])


def new_secret() -> str:
    return zmq.curve_keypair()[1].decode()


def listen(context: zmq.Context[Any], host: Host, name: str, secret: str | None) -> tuple[zmq.Socket[Any], str]:
    """A socket that receives, and its endpoint: a file in a private folder, or a port that requires the secret."""
    socket = _socket(context, zmq.PULL)
    if host.ip is None:
        socket.bind(f"ipc://{host.folder}/{name}")
    else:
        assert secret
        # A CURVE handshake can only be begun with the server's public key, which is never sent, and follows from this.
        socket.curve_server, socket.curve_secretkey = True, secret.encode()
        socket.ipv6 = ":" in host.ip
        socket.bind(f"tcp://[{host.ip}]:*" if socket.ipv6 else f"tcp://{host.ip}:*")
    return socket, socket.getsockopt_string(zmq.LAST_ENDPOINT)


def sender(context: zmq.Context[Any], endpoint: str, secret: str | None) -> zmq.Socket[Any]:
    """A socket that is ready to connect to `endpoint`."""
    socket = _socket(context, zmq.PUSH)
    if secret and endpoint.startswith("tcp:"):
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_serverkey, socket.ipv6 = zmq.curve_public(secret.encode()), "[" in endpoint
    return socket


def connect(context: zmq.Context[Any], endpoint: str, secret: str | None) -> zmq.Socket[Any]:
    (socket := sender(context, endpoint, secret)).connect(endpoint)
    return socket


def _socket(context: zmq.Context[Any], kind: int) -> zmq.Socket[Any]:
    socket: zmq.Socket[Any] = context.socket(kind)
    socket.sndhwm = socket.rcvhwm = 0  # Admission and receipts bound what is in flight; a step never waits to send.
    socket.linger = 0
    return socket


def _pack(message: object, shared_folder: str | None) -> Frames:
    """The message, the name of a file in the receiver's `shared_folder` or nothing, and what is not in that file."""
    large: list[memoryview] = []
    head = serialization.encode(message, large)
    if large and shared_folder:
        path, sizes = Path(shared_folder, uuid.uuid4().hex), [len(part) for part in large]
        try:
            with path.open("xb") as file:
                for offset, part in zip(_offsets(sizes), large, strict=False):
                    file.seek(offset)
                    file.write(part)
            return [head, msgspec.msgpack.encode((path.name, sizes))]
        except OSError:  # A container has 64 MB of shared memory unless it is given more.
            with contextlib.suppress(OSError):
                path.unlink()
    return [head, b"", *large] if large else [head]


def send(socket: zmq.Socket[Any], message: object, shared_folder: str | None = None) -> None:
    *earlier, last = _pack(message, shared_folder)
    for frame in earlier:  # `send_multipart` costs more than the encoding of a step's report.
        socket.send(frame, zmq.SNDMORE, copy=False)
    socket.send(last, copy=False)


def receive(socket: zmq.Socket[Any]) -> list[zmq.Frame]:
    frames = [socket.recv(copy=False)]
    while frames[-1].more:
        frames.append(socket.recv(copy=False))
    return frames


class Unpacker(Generic[T]):
    def __init__(self, message_type: Any, shared_folder: str | None = None) -> None:
        self._decoder = serialization.Decoder[T](message_type)
        self._shared_folder = shared_folder

    def __call__(self, frames: Sequence[zmq.Frame]) -> T:
        large = [frame.buffer for frame in frames[2:]]
        if len(frames) == 2 and self._shared_folder:
            name, sizes = _FILES.decode(frames[1].buffer)
            path = Path(self._shared_folder, Path(name).name)
            # Unlike Python's mmap, this keeps no descriptor open. The memory goes with the last tensor in it.
            whole = torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8).numpy().data
            path.unlink()
            large = [whole[offset : offset + size] for offset, size in zip(_offsets(sizes), sizes, strict=False)]
        return self._decoder.decode(frames[0].buffer, large)


def _offsets(sizes: Sequence[int]) -> list[int]:
    return [0, *accumulate(size + -size % _ALIGNMENT for size in sizes)]
