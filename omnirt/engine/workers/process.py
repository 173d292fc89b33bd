"""A worker's processes, on the host that this runs on. They end with their parent, however it ends."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import psutil
from msgspec.structs import replace

from omnirt.scratch import SHARED_MEMORY, Scratch

if TYPE_CHECKING:  # They import torch, and a worker is started before that.
    from omnirt.device.platform import Confinement
    from omnirt.protocol.worker import Host
    from omnirt.worker.config import WorkerConfig

_DEFAULTS = {"MALLOC_ARENA_MAX": "1"}  # With an arena for each thread, each keeps its own high-water mark.
_ENDING_S = 30.0  # A process that is stuck in a driver cannot be killed.


@dataclass(frozen=True, slots=True)
class ProcessSpec:
    """One process."""

    name: int  # its device, as the deployment numbers them
    launch: "WorkerConfig"
    devices: list[int]  # that it sees
    environment: dict[str, str]
    directory: Path  # the server's, which a model's folder may be relative to


@dataclass(frozen=True, slots=True)
class ProcessPlacement:
    """What a process is started in, and cannot change once it has imported torch."""

    name: int
    environment: dict[str, str]
    cpus: frozenset[int] | None
    directory: Path


class Processes:
    """They import their libraries once started, and load nothing until they are run."""

    def __init__(self) -> None:
        self._berths: Sequence[ProcessPlacement] = []
        self._children: list[_Child] = []
        self._folders, self._folder = contextlib.ExitStack(), ""

    def start(self, berths: Sequence[ProcessPlacement]) -> None:
        """Those that are waiting in just these berths are kept."""
        if berths == self._berths and all(child.poll() is None for child in self._children):
            return
        self.dismiss()
        self._berths, self._folder = berths, str(self._folders.enter_context(Scratch()))
        try:
            for berth in berths:
                self._start(berth)
        except BaseException:
            self.dismiss()
            raise

    def waiting_bytes(self) -> int:
        """The memory that they have taken so far, apart from pages of files."""
        total = 0
        for child in self._children:
            with contextlib.suppress(psutil.Error):
                memory = psutil.Process(child.pid).memory_info()
                total += memory.rss - getattr(memory, "shared", 0)
        return total

    def dismiss(self) -> None:
        """End them, unless `run` has taken that over."""
        children, self._berths, self._children = self._children, [], []
        for child in children:
            with child:
                child.kill()
        self._folders.close()

    async def run(self, launches: Sequence["WorkerConfig"], host: "Host") -> str:
        """Run until one of them ends, and say how it did. Then, or when cancelled, end the rest."""
        children, self._berths, self._children = self._children, [], []
        async with contextlib.AsyncExitStack() as stack:
            stack.push(self._folders.pop_all())
            host = replace(host, folder=self._folder)
            with contextlib.suppress(OSError):
                host = replace(host, shared_folder=str(stack.enter_context(Scratch(SHARED_MEMORY))))
            for child in children:
                stack.push_async_callback(child.close)
                stack.callback(child.kill)
            sessions = ",".join(str(child.pid) for child in children)
            reaper = _Child(
                "omnirt.engine.workers.reaper", [sessions, *filter(None, (host.folder, host.shared_folder))], {}
            )
            stack.push_async_callback(reaper.close)
            for child, launch in zip(children, launches, strict=True):
                child.tell(msgspec.msgpack.encode(replace(launch, host=host)).hex())
            await asyncio.wait([child.ended for child in children], return_when=asyncio.FIRST_COMPLETED)
            # Ranks exit by themselves when another is killed.
            code = min(code for child in children if (code := child.poll()) is not None)
            return f"was killed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"

    def _start(self, berth: ProcessPlacement) -> None:
        loopback = socket.if_indextoname(1)  # A stage's ranks are on one host.
        own = {f"{backend}_SOCKET_IFNAME": loopback for backend in ("GLOO", "NCCL")} | {"TMPDIR": self._folder}
        child = _Child("omnirt.worker", [str(berth.name), self._folder], own | berth.environment, berth.directory)
        self._children.append(child)
        if berth.cpus:
            with contextlib.suppress(ProcessLookupError):  # Its status will say why.
                os.sched_setaffinity(child.pid, berth.cpus)


async def run_worker(
    jobs: Sequence[ProcessSpec], confinements: Sequence["Confinement"], host: "Host", early: Processes | None = None
) -> str:
    processes = early or Processes()
    processes.start(
        [
            ProcessPlacement(job.name, confinement.environment | job.environment, confinement.cpus, job.directory)
            for job, confinement in zip(jobs, confinements, strict=True)
        ]
    )
    return await processes.run([job.launch for job in jobs], host)


class _Child(subprocess.Popen[bytes]):
    """It leads a session of its own, since Ctrl-C must leave it running while the server drains."""

    def __init__(
        self, module: str, arguments: Sequence[str], environment: Mapping[str, str], directory: Path = Path()
    ) -> None:
        variables = {**_DEFAULTS, **os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path)), **environment}
        command = [sys.executable, "-P", "-m", module, *arguments]
        here = directory if directory.is_dir() else None
        super().__init__(command, stdin=subprocess.PIPE, cwd=here, env=variables, start_new_session=True)

    @cached_property
    def ended(self) -> asyncio.Future[int]:
        status: Future[int] = Future()
        threading.Thread(target=lambda: status.set_result(self.wait()), daemon=True).start()
        return asyncio.wrap_future(status)

    def tell(self, line: str) -> None:
        assert self.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # Its status will say why.
            self.stdin.write(f"{line}\n".encode())
            self.stdin.flush()

    async def close(self) -> None:
        assert self.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self.stdin.close()
        await asyncio.wait([self.ended], timeout=_ENDING_S)
