"""Serves a runtime until a signal ends it."""

import asyncio
import gc
import logging
import os
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, AsyncExitStack, nullcontext
from functools import partial
from signal import SIGINT, SIGTERM

import uvicorn

from omnirt.errors import ConfigError
from omnirt.server.app import create_app
from omnirt.server.http.connections import Connections, connection_limit
from omnirt.server.http.context import PARTING_S
from omnirt.server.http.http_protocol import HttpProtocol
from omnirt.server.http.quota import Quota
from omnirt.server.http.websocket import LARGEST_FRAME
from omnirt.server.http.websocket_protocol import WebSocketProtocol
from omnirt.server.lifecycle import Lifecycle
from omnirt.server.options import ServerOptions
from omnirt.services.runtime import Runtime

logger = logging.getLogger(__name__)

# Longer than clients keep an idle connection, so that a request never meets one that is just being closed.
_KEEP_ALIVE_S = 75
_PING_S, _PONG_S = 20.0, 60.0
_UNFINISHED_MESSAGE_BYTES = 8 * LARGEST_FRAME  # of all WebSockets together


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """uvicorn would raise the signal again after draining, before the worker has been ended."""
        return nullcontext()


def bind(host: str, port: int) -> socket.socket:
    """Claim the address before anything slow. Connections are refused until the server listens."""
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


async def serve(runtime: Runtime, options: ServerOptions, listener: socket.socket, ready: Callable[[], None]) -> None:
    lifecycle, limits = Lifecycle(), runtime.engine.limits
    if (most := connection_limit(limits.max_connections)) < limits.max_connections:
        logger.warning("The limit on open files leaves room for %d connections; raise it with `ulimit -n`", most)
    connections = Connections(limits)
    config = uvicorn.Config(
        create_app(runtime, options, lifecycle),
        http=partial(HttpProtocol, connections),  # type: ignore[arg-type]
        ws=partial(WebSocketProtocol, connections, Quota(_UNFINISHED_MESSAGE_BYTES)),  # type: ignore[arg-type]
        ws_max_size=LARGEST_FRAME,
        ws_ping_interval=_PING_S,
        ws_ping_timeout=_PONG_S,
        ws_per_message_deflate=False,  # Audio hardly shrinks, and the cores are the worker's.
        lifespan="off",
        log_config=None,  # Its lines go through our handler.
        log_level="warning",
        timeout_keep_alive=_KEEP_ALIVE_S,
    )
    loop, server = asyncio.get_running_loop(), _Server(config)
    stopped, hurried = loop.create_future(), loop.create_future()

    def stop() -> None:
        if not hurried.done():
            (hurried if stopped.done() else stopped).set_result(None)

    for signal in (SIGINT, SIGTERM):
        loop.add_signal_handler(signal, stop)
    listener.listen(config.backlog)
    serving = asyncio.create_task(server.serve([listener]))
    deadline = 0.0
    async with AsyncExitStack() as loaded:
        try:
            if await _load(runtime, stopped):
                loaded.push_async_callback(runtime.aclose)
                gc.freeze()  # Walking the libraries' objects would pause every stream.
                lifecycle.phase = "serving"
                runtime.videos.start_sweeping()
                ready()
                await _first(stopped, serving)
                deadline = loop.time() + options.drain_timeout_s
                await lifecycle.drain(options.drain_timeout_s, hurried)
                await _first(
                    idle := asyncio.create_task(runtime.videos.idle()), hurried, within_s=deadline - loop.time()
                )
                idle.cancel()
                await runtime.videos.aclose()
        finally:
            server.should_exit = True
            # The tail of a finished response may still be on its way to a slow reader.
            await _first(serving, hurried, within_s=max(deadline - loop.time(), PARTING_S))
            for connection in list(server.server_state.connections):
                connection.transport.abort()
            await serving


async def _load(runtime: Runtime, stopped: asyncio.Future[None]) -> bool:
    """False if a signal came first."""
    await _first(downloading := asyncio.create_task(asyncio.to_thread(runtime.download)), stopped)
    if not downloading.done():
        os._exit(0)  # Its thread cannot be interrupted, and a worker that waits for its launch ends by itself.
    downloading.result()
    await _first(starting := asyncio.create_task(runtime.start()), stopped)
    starting.cancel()
    await asyncio.wait([starting])
    if starting.cancelled():
        return False
    starting.result()
    return True


async def _first(*endings: asyncio.Future[None], within_s: float | None = None) -> None:
    await asyncio.wait(endings, timeout=within_s, return_when=asyncio.FIRST_COMPLETED)
