"""The checks that need a process for each rank.

`run_ranks` starts `python -m omnirt.cli.check.ranks CHECK PLATFORM FOLDER SIZE RANK`, each seeing one device.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

import torch

from omnirt.device.platform import Platform
from omnirt.errors import first_line
from omnirt.parallel.group import Group, init_distributed
from omnirt.parallel.mesh import Mesh, ParallelConfig, make_mesh
from omnirt.platforms.discovery import load_platform
from omnirt.testing.contract.mesh import check_attention_layer, check_collectives, check_tiles
from omnirt.testing.contract.ops import OpChecker

_STALL_TIMEOUT_S = 180  # with no new file from any rank


def run_ranks(check: Literal["all_reduce", "meshes"], platform: Platform, size: int, folder: Path) -> str | None:
    """Run a check on `size` processes. Returns the cause if any of them fails, and otherwise None."""
    loopback = {f"{backend}_SOCKET_IFNAME": "lo" for backend in ("GLOO", "NCCL")} if sys.platform == "linux" else {}
    command = [sys.executable, "-m", __name__, check, platform.name, str(folder), str(size)]
    logs = [folder / f"{rank}.log" for rank in range(size)]
    ranks = []
    try:
        for rank, path in enumerate(logs):
            with path.open("w") as log:
                environment = loopback | os.environ | platform.confinement([rank], range(size)).environment
                ranks.append(subprocess.Popen([*command, str(rank)], env=environment, stdout=log, stderr=log))
        # Poll them all, since a rank that fails leaves the others waiting for it.
        while None in (statuses := [process.poll() for process in ranks]) and not any(statuses):
            if time.time() > folder.stat().st_mtime + _STALL_TIMEOUT_S:
                return f"the ranks made no progress over {platform.collective_backend} in {_STALL_TIMEOUT_S} s"
            time.sleep(0.05)
        causes = [
            f"rank {rank}: " + (path.read_text().strip().rpartition("\n")[2] or f"it ended with status {status}")
            for rank, (status, path) in enumerate(zip(statuses, logs, strict=True))
            if status
        ]
        # A rank that only lost its peer is not the root cause.
        return min(causes, key=lambda cause: "RankLost" in cause, default=None)
    finally:
        for process in ranks:
            process.kill()
            process.wait()


def mesh_cases(size: int) -> dict[str, tuple[ParallelConfig, Callable[[Mesh, Platform, OpChecker], None]]]:
    """Return the parallel layouts to check on `size` ranks, by name, each with the function that checks it."""
    layouts = [{"tensor": size}, {"ulysses": size}, {"ring": size}]
    if factor := next((factor for factor in range(2, size) if size % factor == 0), None):
        layouts += [{"ulysses": size // factor, "ring": factor}, {"tensor": factor, "ulysses": size // factor}]
    attention = {
        " x ".join(f"{kind} {degree}" for kind, degree in layout.items()): ParallelConfig(**layout)
        for layout in layouts
    }
    return {
        "each collective": (ParallelConfig(tensor=size), check_collectives),
        **{name: (parallel_config, check_attention_layer) for name, parallel_config in attention.items()},
        "tiles": (ParallelConfig(ulysses=size, vae=size), check_tiles),
    }


def read_mesh_result(folder: Path, case: str, rank: int) -> float | str | None:
    """Return a rank's largest error in a case, or why it failed, or None if it did not finish."""
    path = folder / f"{case}.{rank}"
    return json.loads(path.read_text() or "null") if path.exists() else None


def _check_all_reduce(platform: Platform, folder: Path, size: int, rank: int) -> None:
    if platform.device_count() != 1:
        sys.exit(f"a process that was given one device sees {platform.device_count()}")
    total = platform.upload(torch.full([8], rank + 1.0))
    store = f"file://{folder}/store"
    torch.distributed.init_process_group(platform.collective_backend, store, world_size=size, rank=rank)
    torch.distributed.all_reduce(total)
    sums = total.tolist()
    torch.distributed.destroy_process_group()
    if sums != [size * (size + 1) / 2] * 8:
        sys.exit(f"{platform.collective_backend} summed the numbers 1 to {size} to {sums}")


@torch.inference_mode()
def _check_meshes(platform: Platform, folder: Path, size: int, rank: int) -> None:
    make_group = init_distributed(str(folder / "store"), rank, size, platform)
    groups: dict[tuple[int, ...], Group | None] = {}  # shared by the meshes, since each takes device memory

    def shared_group(members: Sequence[int], messages: bool = True, tensors: bool = True) -> Group | None:
        if (key := tuple(members)) not in groups:
            groups[key] = make_group(members)
        return groups[key]

    for case, (parallel_config, run_trial) in mesh_cases(size).items():
        mesh = make_mesh(parallel_config, range(size), shared_group)
        assert mesh is not None
        trials, failures = [OpChecker(platform, dtype) for dtype in platform.dtypes()], []
        for trial in trials:
            try:
                run_trial(mesh, platform, trial)
            except AssertionError as error:
                failures.append(first_line(error))
        result = failures[0] if failures else max(trial.largest_error for trial in trials)
        (folder / f"{case}.{rank}").write_text(json.dumps(result))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    check = _check_meshes if sys.argv[1] == "meshes" else _check_all_reduce
    check(load_platform(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4]), int(sys.argv[5]))
