"""One HTTP exchange, by a client that may read slowly or hang up."""

import asyncio
import socket
import struct
from contextlib import suppress
from dataclasses import dataclass, field

import httptools


@dataclass(frozen=True)
class Manner:
    uploads: float = 1.0  # the share of the request that is sent before hanging up
    leaves_after_s: float | None = None
    leaves_after_bytes: int | None = None
    resets: bool = False  # hangs up with RST rather than FIN
    stall_s: float = 0.0  # after the first read; each later one waits a little too


@dataclass
class Exchange:
    status: int = 0
    headers: dict[str, str] = field(default_factory=dict)
    body: bytearray = field(default_factory=bytearray)
    complete: bool = False  # by HTTP's framing
    left: bool = False
    garbled: bool = False

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode().lower()] = value.decode()

    def on_body(self, piece: bytes) -> None:
        self.body += piece

    def on_message_complete(self) -> None:
        self.complete = True


async def post(port: int, route: str, body: bytes, content_type: str, manner: Manner) -> Exchange:
    head = f"POST {route} HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\nContent-Type: {content_type}\r\n"
    request = f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body
    loop, exchange = asyncio.get_running_loop(), Exchange()
    parser = httptools.HttpResponseParser(exchange)
    with socket.socket() as connection:
        connection.setblocking(False)
        if manner.stall_s:  # Loopback's own buffers would take a whole reply, and the server would never have to wait.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1024)
        if manner.resets:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        try:
            await loop.sock_connect(connection, ("127.0.0.1", port))
            with suppress(ConnectionError):  # A refusal may come before the body is read.
                await loop.sock_sendall(connection, request[: int(manner.uploads * len(request))])
            pause_s = manner.stall_s
            async with asyncio.timeout(manner.leaves_after_s if manner.uploads == 1 else 0):
                while data := await loop.sock_recv(connection, 2**16):
                    parser.feed_data(data)
                    exchange.status = parser.get_status_code()
                    if manner.leaves_after_bytes is not None and len(exchange.body) >= manner.leaves_after_bytes:
                        raise TimeoutError
                    await asyncio.sleep(pause_s)
                    pause_s = manner.stall_s / 500
        except TimeoutError:
            exchange.left = not exchange.complete
        except httptools.HttpParserError:
            exchange.garbled = True
        except ConnectionError:
            pass
    return exchange
