"""Spawns a worker's processes on this host. They exit with their parent, even if it is killed."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import psutil
from msgspec.structs import replace

from omnirt.config.schema import Deployment
from omnirt.platforms.cpu.host import thread_environment
from omnirt.scratch import SHARED_MEMORY, Scratch

if TYPE_CHECKING:  # They import torch, and a worker is started before that.
    from omnirt.device.platform import Confinement, Platform
    from omnirt.protocol.worker import Host
    from omnirt.worker.config import WorkerConfig

_DEFAULT_ENV = {"MALLOC_ARENA_MAX": "1"}  # Per-thread arenas would each keep their peak size.
_EXIT_TIMEOUT_S = 30.0  # A process that is stuck in a driver cannot be killed.


@dataclass(frozen=True, slots=True)
class ProcessSpec:
    """Everything needed to launch one process of a worker."""

    device: int  # identifies the process, by the deployment's numbering
    config: "WorkerConfig"
    devices: list[int]  # that are visible to it
    environment: dict[str, str]
    directory: Path  # the server's, which a model's folder may be relative to


@dataclass(frozen=True, slots=True)
class SpawnOptions:
    """The settings that a process is spawned with. They cannot change once it has imported torch."""

    device: int
    environment: dict[str, str]
    cpus: frozenset[int] | None
    directory: Path


class WorkerProcesses:
    """A worker's processes. After `start` they import their libraries; `run` then tells them what to load."""

    def __init__(self) -> None:
        self._options: Sequence[SpawnOptions] = []
        self._children: list[_Child] = []
        self._folders, self._folder = contextlib.ExitStack(), ""

    def start(self, options: Sequence[SpawnOptions]) -> None:
        """Spawn the processes, unless live ones with the same options are already waiting."""
        if options == self._options and all(child.poll() is None for child in self._children):
            return
        self.kill()
        self._options, self._folder = options, str(self._folders.enter_context(Scratch()))
        try:
            for process_options in options:
                self._spawn(process_options)
        except BaseException:
            self.kill()
            raise

    def private_bytes(self) -> int:
        """Return the memory that the waiting processes hold, apart from mapped files."""
        total = 0
        for child in self._children:
            with contextlib.suppress(psutil.Error):
                memory = psutil.Process(child.pid).memory_info()
                total += memory.rss - getattr(memory, "shared", 0)
        return total

    def kill(self) -> None:
        """Kill the waiting processes. Once `run` has been called, it does that instead."""
        for child in self._take_children():
            with child:
                child.kill()
        self._folders.close()

    async def run(self, configs: Sequence["WorkerConfig"], host: "Host") -> str:
        """Run until one process exits, and return the cause. Then, or when cancelled, kill the rest."""
        children = self._take_children()
        async with contextlib.AsyncExitStack() as stack:
            stack.push(self._folders.pop_all())
            host = replace(host, folder=self._folder)
            with contextlib.suppress(OSError):
                host = replace(host, shared_folder=str(stack.enter_context(Scratch(SHARED_MEMORY))))
            for child in children:
                stack.push_async_callback(child.close)
                stack.callback(child.kill)
            sessions = ",".join(str(child.pid) for child in children)
            folders = filter(None, (host.folder, host.shared_folder))
            reaper = _Child("omnirt.engine.workers.reaper", [sessions, *folders], {})
            stack.push_async_callback(reaper.close)
            for child, config in zip(children, configs, strict=True):
                child.send_line(msgspec.msgpack.encode(replace(config, host=host)).hex())
            await asyncio.wait([child.exited for child in children], return_when=asyncio.FIRST_COMPLETED)
            # The other ranks exit when one is killed, so a signal (a negative code) is the root cause.
            code = min(code for child in children if (code := child.poll()) is not None)
            return f"was killed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"

    def _take_children(self) -> "list[_Child]":
        children = self._children
        self._options, self._children = [], []
        return children

    def _spawn(self, options: SpawnOptions) -> None:
        loopback = socket.if_indextoname(1)  # A stage's ranks are on one host.
        environment = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, "TMPDIR": self._folder}
        environment |= options.environment
        child = _Child("omnirt.worker", [str(options.device), self._folder], environment, options.directory)
        self._children.append(child)
        if options.cpus:
            with contextlib.suppress(ProcessLookupError):  # Its exit status reports the cause.
                os.sched_setaffinity(child.pid, options.cpus)


async def run_worker(
    specs: Sequence[ProcessSpec],
    confinements: Sequence["Confinement"],
    host: "Host",
    prespawned: WorkerProcesses | None = None,
) -> str:
    """Run a worker's processes until one exits, and return the cause."""
    processes = prespawned or WorkerProcesses()
    options = [
        SpawnOptions(spec.device, confinement.environment | spec.environment, confinement.cpus, spec.directory)
        for spec, confinement in zip(specs, confinements, strict=True)
    ]
    processes.start(options)
    return await processes.run([spec.config for spec in specs], host)


class _Child(subprocess.Popen[bytes]):
    """A Python subprocess in its own session, so that Ctrl-C leaves it running while the server drains."""

    def __init__(
        self, module: str, arguments: Sequence[str], environment: Mapping[str, str], directory: Path = Path()
    ) -> None:
        variables = {**_DEFAULT_ENV, **os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path)), **environment}
        command = [sys.executable, "-P", "-m", module, *arguments]
        cwd = directory if directory.is_dir() else None
        super().__init__(command, stdin=subprocess.PIPE, cwd=cwd, env=variables, start_new_session=True)

    @cached_property
    def exited(self) -> asyncio.Future[int]:
        status: Future[int] = Future()
        threading.Thread(target=lambda: status.set_result(self.wait()), daemon=True).start()
        return asyncio.wrap_future(status)

    def send_line(self, line: str) -> None:
        assert self.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # Its exit status reports the cause.
            self.stdin.write(f"{line}\n".encode())
            self.stdin.flush()

    async def close(self) -> None:
        assert self.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self.stdin.close()
        await asyncio.wait([self.exited], timeout=_EXIT_TIMEOUT_S)


@contextmanager
def prespawn_worker() -> Iterator[WorkerProcesses]:
    """Start a worker process now, so that it imports its libraries while the server imports its own.

    The platform is unknown until torch is imported, so this guesses one CPU device. A wrong guess costs a CPU second.
    """
    processes = WorkerProcesses()
    try:
        processes.start([SpawnOptions(0, thread_environment(), None, Path.cwd())])
        yield processes
    finally:
        processes.kill()


def reconcile_prespawned(processes: WorkerProcesses, deployment: Deployment, platform: "Platform") -> None:
    """Correct the guess of `prespawn_worker`: keep the process, restart it for the real platform, or kill it."""
    stages = deployment.stages or [deployment.stage(0)]
    if deployment.executor == "local" and all(stage.devices == "0" for stage in stages):
        confinement = platform.confinement([0], [0])
        processes.start([SpawnOptions(0, confinement.environment, confinement.cpus, Path.cwd())])
    else:
        processes.kill()
