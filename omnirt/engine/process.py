"""One worker process and the sockets to it."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping

import zmq
import zmq.asyncio

from omnirt.runtime import wire
from omnirt.worker.protocol import Command, Notice

_NOTICES = wire.Decoder[Notice](Notice)
_DEFAULTS = {"MALLOC_ARENA_MAX": "1"}  # With an arena for each thread, each keeps its own high-water mark.
_LONGEST_TEMP_DIR = 48  # A socket's whole path may have about 100 bytes, and vLLM names its own by a UUID.


class WorkerProcess:
    def __init__(self, environment: Mapping[str, str], on_notice: Callable[[Notice], None]) -> None:
        short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_DIR
        self._folder = tempfile.mkdtemp(prefix="omnirt-", dir=None if short else "/tmp")
        self._context = zmq.asyncio.Context()
        self._context.sndhwm = self._context.rcvhwm = self._context.linger = 0
        self._commands, self._notices = self._context.socket(zmq.PUSH), self._context.socket(zmq.PULL)
        self._commands.bind(f"ipc://{self._folder}/commands")
        self._notices.bind(f"ipc://{self._folder}/notices")
        own = {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "TMPDIR": self._folder}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "omnirt.worker", self._folder],
            stdin=subprocess.PIPE,  # The worker exits when this closes, however this process ends.
            env={**_DEFAULTS, **os.environ, **own, **environment},
            start_new_session=True,  # Ctrl-C must leave it running while the server drains.
        )
        self.pid = self._process.pid
        loop = asyncio.get_running_loop()
        self._exited = asyncio.Event()
        self._cause: str | None = None
        self._reader = loop.create_task(self._read(on_notice))
        threading.Thread(target=self._watch, args=[loop], daemon=True).start()

    def send(self, encoded: bytes) -> None:
        """Takes an encoded `Command`. It is queued, in order, until the worker has connected."""
        self._commands.send(encoded, copy=False)

    def command(self, command: Command) -> None:
        self.send(wire.encode(command))

    def stop(self, cause: str) -> None:
        self._cause = self._cause or cause
        self._process.kill()

    async def exited(self) -> str:
        """Wait for the process to end, and say how it did."""
        await self._exited.wait()
        if self._cause:
            return f"stopped ({self._cause})"
        code = self._process.returncode
        return f"was killed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"

    async def aclose(self) -> None:
        self._reader.cancel()
        self._process.kill()
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._context.destroy()
        shutil.rmtree(self._folder, ignore_errors=True)
        await self._exited.wait()

    async def _read(self, on_notice: Callable[[Notice], None]) -> None:
        try:
            while True:
                on_notice(_NOTICES.decode(await self._notices.recv()))
        finally:
            self._process.kill()  # Unheard, it would leave every caller waiting.

    def _watch(self, loop: asyncio.AbstractEventLoop) -> None:
        self._process.wait()
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(self._exited.set)
