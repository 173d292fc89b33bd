"""Runs the server under uvicorn: binds, loads the models, serves, and drains on a signal."""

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
from omnirt.server.http.connections import ByteQuota, Connections, connection_limit
from omnirt.server.http.context import ERROR_DELIVERY_S, run_until
from omnirt.server.http.http_protocol import HttpProtocol
from omnirt.server.http.websocket import MAX_FRAME_BYTES
from omnirt.server.http.websocket_protocol import WebSocketProtocol
from omnirt.server.options import ServerOptions
from omnirt.server.status import Lifecycle
from omnirt.services.runtime import Runtime

logger = logging.getLogger(__name__)

# Longer than clients keep an idle connection, so that a request never meets one that is just being closed.
_KEEP_ALIVE_S = 75
_PING_S, _PONG_S = 20.0, 60.0
_UNFINISHED_MESSAGE_BYTES = 8 * MAX_FRAME_BYTES  # of all WebSockets together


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
    if (limit := connection_limit(limits.max_connections)) < limits.max_connections:
        logger.warning("The limit on open files leaves room for %d connections; raise it with `ulimit -n`", limit)
    connections = Connections(limits)
    config = uvicorn.Config(
        create_app(runtime, options, lifecycle),
        http=partial(HttpProtocol, connections),  # type: ignore[arg-type]
        ws=partial(WebSocketProtocol, connections, ByteQuota(_UNFINISHED_MESSAGE_BYTES)),  # type: ignore[arg-type]
        ws_max_size=MAX_FRAME_BYTES,
        ws_ping_interval=_PING_S,
        ws_ping_timeout=_PONG_S,
        ws_per_message_deflate=False,  # Audio hardly compresses, and the workers need the cores.
        lifespan="off",
        log_config=None,  # Its lines go through our handler.
        log_level="warning",
        timeout_keep_alive=_KEEP_ALIVE_S,
    )
    loop, server = asyncio.get_running_loop(), _Server(config)
    stopped, forced = loop.create_future(), loop.create_future()  # by the first signal, and by the second

    def stop() -> None:
        if not forced.done():
            (forced if stopped.done() else stopped).set_result(None)

    for signal in (SIGINT, SIGTERM):
        loop.add_signal_handler(signal, stop)
    listener.listen(config.backlog)
    serving = asyncio.create_task(server.serve([listener]))
    deadline = 0.0
    async with AsyncExitStack() as cleanup:
        try:
            if await _load(runtime, stopped):
                cleanup.push_async_callback(runtime.aclose)
                gc.freeze()  # A collection that walked the libraries' objects would pause every stream.
                lifecycle.phase = "serving"
                runtime.videos.start_background_tasks()
                ready()
                await _wait_any(stopped, serving)
                deadline = loop.time() + options.drain_timeout_s
                await lifecycle.drain(options.drain_timeout_s, forced)
                idle = asyncio.create_task(runtime.videos.drain())
                await _wait_any(idle, forced, timeout_s=deadline - loop.time())
                idle.cancel()
                await runtime.videos.aclose()
        finally:
            server.should_exit = True
            # The tail of a finished response may still be on its way to a slow reader.
            await _wait_any(serving, forced, timeout_s=max(deadline - loop.time(), ERROR_DELIVERY_S))
            for connection in list(server.server_state.connections):
                connection.transport.abort()
            await serving


async def _load(runtime: Runtime, stopped: asyncio.Future[None]) -> bool:
    """Download and load the models. Returns False if a signal came first."""
    downloading = asyncio.create_task(asyncio.to_thread(runtime.download))
    await _wait_any(downloading, stopped)
    if not downloading.done():
        os._exit(0)  # Its thread cannot be interrupted, and a worker that waits for its launch ends by itself.
    downloading.result()
    starting = await run_until(runtime.start(), stopped)
    if starting.cancelled():
        return False
    starting.result()
    return True


async def _wait_any(*futures: asyncio.Future[None], timeout_s: float | None = None) -> None:
    await asyncio.wait(futures, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
