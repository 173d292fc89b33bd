"""Ranks as real processes, over gloo. They are forked from one clean parent, so that imports are paid for once."""

import atexit
import importlib
import os
import pickle
import signal
import subprocess
import sys
import traceback
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from omnirt.parallel.group import init_distributed
from omnirt.parallel.mesh import make_mesh
from omnirt.platforms.cpu.platform import CpuPlatform
from tests.support.paths import ROOT

_DEADLINE_S = 600


def on_processes(parallel_config, work, preload=(), platform=CpuPlatform):
    """Run `work(mesh)` on each rank. `work` is pickled, so it is a module's function or a `partial` of one.

    `preload` names modules that `work` imports only as it runs.
    """
    return in_processes(parallel_config.ranks, partial(_on_mesh, parallel_config, work), preload, platform)


def in_processes(count, work, preload=(), platform=CpuPlatform):
    """Return `work(process, new_group)` from each process, or None from one that called `os._exit(0)`."""
    with TemporaryDirectory() as name:
        folder, parent = Path(name), _parent()
        (folder / "job").write_bytes(pickle.dumps((count, work, preload, platform)))
        print(folder, file=parent.stdin, flush=True)
        try:
            failed = parent.stdout.readline()
        except BaseException:
            _parent.cache_clear()  # Its reply would be mistaken for the next job's.
            raise
        assert failed == "\n", (folder / "error").read_text() if (folder / "error").exists() else failed
        paths = [folder / str(process) for process in range(count)]
        return [pickle.loads(path.read_bytes()) if path.exists() else None for path in paths]


def _on_mesh(parallel_config, work, process, new_group):
    with torch.inference_mode():
        return work(make_mesh(parallel_config, range(parallel_config.ranks), new_group))


@cache
def _parent():
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path])
    command = [sys.executable, "-c", "from tests.support.ranks import _serve; _serve()"]
    parent = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(parent.communicate)
    return parent


def _serve():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        try:
            failure = _run(Path(line.strip()))
        except Exception as error:
            failure = repr(error)
        print(failure, file=replies, flush=True)
    os._exit(0)


def _run(folder):
    count, work, preload, platform = pickle.loads((folder / "job").read_bytes())
    for module in preload:
        importlib.import_module(module)
    running, failure = {os.fork() or _rank(folder, process, count, work, platform) for process in range(count)}, ""
    while running:
        child, status = os.wait()
        running.discard(child)
        if status and not failure:
            failure = f"a rank ended with status {os.waitstatus_to_exitcode(status)}"
            for other in running:
                os.kill(other, signal.SIGKILL)
    return failure


def _rank(folder, process, count, work, platform):
    signal.alarm(_DEADLINE_S)
    try:
        result = work(process, init_distributed(str(folder / "store"), process, count, platform()))
        (folder / str(process)).write_bytes(pickle.dumps(result))
        # A rank that exited now could lose data that it has yet to send.
        for other in range(count):
            if other != process:
                _handshake(process, other)
    except BaseException:
        with (folder / "error").open("a") as log:
            log.write(f"rank {process}: {traceback.format_exc()}")
        os._exit(1)
    os._exit(0)


def _handshake(process, other):
    """Wait until `other` is done, or gone."""
    steps = (torch.distributed.send, torch.distributed.recv)
    try:
        for step in steps if process < other else reversed(steps):
            step(torch.zeros(1), other)
    except RuntimeError:
        pass
