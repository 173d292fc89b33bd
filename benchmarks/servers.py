"""Starts a server for a benchmark, watches its memory, and stops it with all its children."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import uvloop

from omnirt.cli.bench.http_client import Endpoint
from omnirt.cli.bench.report import BenchReport
from omnirt.cli.bench.runner import choose_model, measure
from omnirt.cli.bench.workloads import Workload

OMNIRT_SERVE = [sys.executable, "-m", "omnirt", "serve"]
_READY_TIMEOUT_S = 1200


@dataclass
class PeakMemory:
    """Bytes, summed over a process tree. RSS counts a shared page in each process; PSS counts it once."""

    rss: int = 0
    pss: int = 0


@dataclass(frozen=True)
class Server:
    pid: int
    endpoint: Endpoint
    model: str
    ready_s: float

    def load(self, workload: Workload, *, requests: int, concurrency: int, seed: int | None = None) -> BenchReport:
        report = measure(self.endpoint, self.model, workload, requests=requests, concurrency=concurrency, seed=seed)
        if report.failures:
            raise SystemExit(f"requests failed, so there is no figure:\n{report}")
        return report

    def pause(self) -> None:
        """An idle server may spin, on the cores that another is being measured on."""
        _signal_tree(self.pid, signal.SIGSTOP)

    def resume(self) -> None:
        _signal_tree(self.pid, signal.SIGCONT)

    @contextmanager
    def peak_memory(self) -> Iterator[PeakMemory]:
        peak, done = PeakMemory(), threading.Event()

        def watch() -> None:
            root, samples = psutil.Process(self.pid), 0
            while not done.wait(0.1):
                with suppress(psutil.NoSuchProcess):
                    tree = [root, *root.children(recursive=True)]
                    peak.rss = max(peak.rss, sum(process.memory_info().rss for process in tree))
                    # Reading PSS walks the page tables, on the cores that the server is using.
                    if samples % 10 == 0:
                        peak.pss = max(peak.pss, sum(process.memory_full_info().pss for process in tree))
                samples += 1

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            yield peak
        finally:
            done.set()
            watcher.join()


@contextmanager
def serving(command: Sequence[str], env: Mapping[str, str] | None = None) -> Iterator[Server]:
    """Run `command` on a free loopback port. It is ready when /health answers 200."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    endpoint = Endpoint(f"http://127.0.0.1:{port}")
    with tempfile.NamedTemporaryFile(prefix="omnirt-benchmark-", suffix=".log", delete=False) as log:
        print(f"starting {' '.join(command)}; its output is in {log.name}", file=sys.stderr)
        began = time.perf_counter()
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            env={**os.environ, "ORT_DISABLE_TELEMETRY": "1", **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        while uvloop.run(endpoint.exchange("/health")).status != 200:
            if process.poll() is not None or time.perf_counter() - began > _READY_TIMEOUT_S:
                ending = Path(log.name).read_text(errors="replace")[-2000:]
                raise SystemExit(f"the server did not become ready; its output ends:\n{ending}")
            time.sleep(0.1)
        ready_s = time.perf_counter() - began
        yield Server(process.pid, endpoint, choose_model(endpoint), ready_s)
    finally:
        _stop(process)


def _signal_tree(pid: int, number: signal.Signals) -> None:
    root = psutil.Process(pid)
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _stop(process: subprocess.Popen[bytes]) -> None:
    children = []
    if process.poll() is None:
        children = psutil.Process(process.pid).children(recursive=True)
        _signal_tree(process.pid, signal.SIGCONT)
    process.terminate()
    try:
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        process.wait()
