"""A worker's processes, on the host that this runs on. They end with their parent, however it ends."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from omnirt.platforms.base import Confinement
from omnirt.scratch import SHARED_MEMORY, Scratch
from omnirt.worker.protocol import Host, Launch

_DEFAULTS = {"MALLOC_ARENA_MAX": "1"}  # With an arena for each thread, each keeps its own high-water mark.
_ENDING_S = 30.0  # A process that is stuck in a driver cannot be killed.


@dataclass(frozen=True, slots=True)
class Job:
    """One process."""

    name: int  # its device, as the deployment numbers them
    launch: Launch
    devices: list[int]  # that it sees
    environment: dict[str, str]
    directory: Path  # the server's, which a model's folder may be relative to


async def run_worker(jobs: Sequence[Job], confinements: Sequence[Confinement], host: Host) -> str:
    """Run until one of the processes ends, and say how it did. Then, or when cancelled, end the rest."""
    async with contextlib.AsyncExitStack() as stack:
        with contextlib.suppress(OSError):
            host = replace(host, shared_folder=str(stack.enter_context(Scratch(SHARED_MEMORY))))
        host = replace(host, folder=str(stack.enter_context(Scratch())))
        processes = [
            await stack.enter_async_context(_worker_process(job, confinement, host))
            for job, confinement in zip(jobs, confinements, strict=True)
        ]
        sessions = ",".join(str(process.pid) for process in processes)
        reaper = _Child("omnirt.engine.reaper", [sessions, *filter(None, (host.folder, host.shared_folder))], {})
        stack.push_async_callback(reaper.close)
        await asyncio.wait([process.ended for process in processes], return_when=asyncio.FIRST_COMPLETED)
        # Ranks exit by themselves when another is killed.
        code = min(code for process in processes if (code := process.poll()) is not None)
        return f"was killed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"


@contextlib.asynccontextmanager
async def _worker_process(job: Job, confinement: Confinement, host: Host) -> AsyncIterator["_Child"]:
    loopback = socket.if_indextoname(1)  # A stage's ranks are on one host.
    own = {f"{backend}_SOCKET_IFNAME": loopback for backend in ("GLOO", "NCCL")} | {"TMPDIR": host.folder}
    child = _Child(
        "omnirt.worker", [str(job.name), host.folder], own | confinement.environment | job.environment, job.directory
    )
    try:
        assert child.stdin is not None
        with contextlib.suppress(BrokenPipeError, ProcessLookupError):  # Its status will say why.
            if confinement.cpus:
                os.sched_setaffinity(child.pid, confinement.cpus)
            child.stdin.write(msgspec.msgpack.encode(replace(job.launch, host=host)).hex().encode() + b"\n")
            child.stdin.flush()
        yield child
    finally:
        child.kill()
        await child.close()


class _Child(subprocess.Popen[bytes]):
    """It leads a session of its own, since Ctrl-C must leave it running while the server drains."""

    def __init__(
        self, module: str, arguments: Sequence[str], environment: Mapping[str, str], directory: Path = Path()
    ) -> None:
        variables = {**_DEFAULTS, **os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path)), **environment}
        command = [sys.executable, "-P", "-m", module, *arguments]
        here = directory if directory.is_dir() else None
        super().__init__(command, stdin=subprocess.PIPE, cwd=here, env=variables, start_new_session=True)
        status: Future[int] = Future()
        self.ended = asyncio.wrap_future(status)
        threading.Thread(target=lambda: status.set_result(self.wait()), daemon=True).start()

    async def close(self) -> None:
        assert self.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self.stdin.close()
        await asyncio.wait([self.ended], timeout=_ENDING_S)
