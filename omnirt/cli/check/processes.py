"""Runs a module once for each rank, each in a process that sees one device."""

import os
import subprocess
import sys
import time
from pathlib import Path

from omnirt.device.platform import Platform

_TIMEOUT_S = 180  # with nothing new from any rank


def run_ranks(module: str, platform: Platform, size: int, folder: Path) -> str | None:
    """The cause, if they did not all end well. The module's arguments are PLATFORM FOLDER SIZE RANK."""
    loopback = {f"{backend}_SOCKET_IFNAME": "lo" for backend in ("GLOO", "NCCL")} if sys.platform == "linux" else {}
    command = [sys.executable, "-m", module, platform.name, str(folder), str(size)]
    logs = [folder / f"{rank}.log" for rank in range(size)]
    ranks = []
    try:
        for rank, path in enumerate(logs):
            with path.open("w") as log:
                environment = loopback | os.environ | platform.confinement([rank], range(size)).environment
                ranks.append(subprocess.Popen([*command, str(rank)], env=environment, stdout=log, stderr=log))
        # Watched together, since a rank that fails leaves the others waiting for it.
        while None in (statuses := [process.poll() for process in ranks]) and not any(statuses):
            if time.time() > folder.stat().st_mtime + _TIMEOUT_S:
                return f"the ranks made no progress over {platform.collective_backend} in {_TIMEOUT_S} s"
            time.sleep(0.05)
        causes = [
            f"rank {rank}: " + (path.read_text().strip().rpartition("\n")[2] or f"it ended with status {status}")
            for rank, (status, path) in enumerate(zip(statuses, logs, strict=True))
            if status
        ]
        return min(causes, key=lambda cause: "RankLost" in cause, default=None)
    finally:
        for process in ranks:
            process.kill()
            process.wait()
