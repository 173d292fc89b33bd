"""Serves an engine until a signal ends it."""

import asyncio
import gc
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from signal import SIGINT, SIGTERM

import uvicorn

from omnirt.engine.core import Engine
from omnirt.errors import ConfigError
from omnirt.server.app import create_app
from omnirt.server.options import ServerOptions
from omnirt.server.sockets import LARGEST_FRAME

_DRAIN_S = 10
# Longer than clients keep an idle connection, so that a request never meets one that is just being closed.
_KEEP_ALIVE_S = 75
_PONG_S = 60  # A pong may lie behind a socket's worth of audio that is being read slowly.


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """uvicorn would raise the signal again after draining, before the worker has been ended."""
        return nullcontext()


def bind(host: str, port: int) -> socket.socket:
    """Claim the address before the long load. Connections are refused until the server listens."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise ConfigError(
            f"cannot listen on {host}:{port}: {error.strerror}; choose another --host or --port"
        ) from error
    return listener


async def serve(engine: Engine, options: ServerOptions, listener: socket.socket, ready: Callable[[], None]) -> None:
    config = uvicorn.Config(
        create_app(engine, options),
        ws="websockets-sansio",
        ws_max_size=LARGEST_FRAME,
        ws_ping_timeout=_PONG_S,
        ws_per_message_deflate=False,  # Audio hardly shrinks, and the cores are the worker's.
        lifespan="off",
        log_level="warning",
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=_DRAIN_S,
    )
    server, starting = _Server(config), asyncio.create_task(engine.start())

    def stop() -> None:
        starting.cancel()
        server.force_exit, server.should_exit = server.should_exit, True

    for signal in (SIGINT, SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal, stop)
    await asyncio.wait([starting])
    if starting.cancelled():
        return
    starting.result()
    try:
        gc.freeze()  # Walking the libraries' objects would pause every stream.
        listener.listen(config.backlog)
        ready()
        await server.serve([listener])
    finally:
        await engine.aclose()
