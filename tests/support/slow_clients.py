"""Clients that hold a connection and do little with it."""

import contextlib
import http.client
import resource
import socket
import struct

import httpx
import psutil

from omnirt.server.http.connections import raise_soft_limit

CHAT = "/v1/chat/completions"
HANDSHAKE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": 13,
    "Sec-WebSocket-Key": "A" * 22 + "==",
}


def request_head(path=CHAT, method="POST", **headers):
    lines = [f"{name.replace('_', '-')}: {value}\r\n" for name, value in {"Host": "localhost", **headers}.items()]
    return f"{method} {path} HTTP/1.1\r\n{''.join(lines)}\r\n".encode()


def frame_head(size, first=0x81):
    """Build a frame's header with a zero mask. 0x81 is a whole text, 0x01 its first fragment, 0 a later one."""
    return struct.pack("!BBQ4x", first, 0x80 | 127, size)


class Sockets(contextlib.ExitStack):
    def __init__(self, url):
        super().__init__()
        raise_soft_limit()
        self._address = "127.0.0.1", httpx.URL(url).port

    def open(self, *sent):
        connection = self.enter_context(socket.create_connection(self._address, timeout=60))
        with contextlib.suppress(ConnectionError):
            for data in sent:
                connection.sendall(data)
        return connection

    def websocket(self, path, *sent, **headers):
        connection = self.open(request_head(path, "GET", **HANDSHAKE, **headers))
        with contextlib.suppress(ConnectionError):
            connection.recv(4096)
            for data in sent:
                connection.sendall(data)
        return connection


def read_response(connection):
    """The status and body of the next response."""
    with contextlib.closing(http.client.HTTPResponse(connection)) as response:
        response.begin()
        return response.status, response.read()


def is_readable(connection):
    """Whether the server has sent something, or closed it."""
    timeout = connection.gettimeout()
    connection.setblocking(False)
    try:
        connection.recv(1, socket.MSG_PEEK)
    except BlockingIOError:
        return False
    except ConnectionError:
        pass
    finally:
        connection.settimeout(timeout)
    return True


def resident_bytes(server):
    return psutil.Process(server.process.pid).memory_info().rss


@contextlib.contextmanager
def descriptor_limit(server, limit):
    pid = server.process.pid
    before = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (limit, before[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, before)
