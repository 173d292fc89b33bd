"""The cores and memory that this process may use, given its affinity and its cgroup limits (v1 or v2)."""

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

_ROOT = Path("/")
# An idle OpenMP thread spins for about the gap between two ops, then sleeps. By default it spins for milliseconds, on
# a core that the front end or an ONNX session is waiting for. At 1,000 it sleeps between a vocoder's ops, and waking it
# halves that stage's speed.
_SPIN_COUNT = 4000


def usable_cores(root: Path = _ROOT) -> int:
    """Count the physical cores within the affinity mask and the CPU quota.

    Two hyperthreads share one core's multipliers, and threads beyond a quota are throttled in the middle of a step.
    """
    physical = len(_cores(root)) or psutil.cpu_count(logical=False) or 1
    return max(1, min([physical, *(math.floor(quota) for quota in _cpu_quotas(root))]))


def thread_environment() -> dict[str, str]:
    """Return the OpenMP variables for a process that has all the cores, leaving out any that the user has set."""
    environment = {}
    if not os.environ.get("OMP_NUM_THREADS"):
        environment["OMP_NUM_THREADS"] = str(usable_cores())
    if not (os.environ.get("GOMP_SPINCOUNT") or os.environ.get("OMP_WAIT_POLICY")):
        environment["GOMP_SPINCOUNT"] = str(_SPIN_COUNT)
    return environment


def share_cores(shares: Sequence[int], count: int, root: Path = _ROOT) -> tuple[frozenset[int] | None, int]:
    """Divide the cores into `count` equal shares, and return the CPUs and thread count of the given `shares`.

    With fewer cores than shares nothing is pinned, so that whichever stage has work can use a free core.
    """
    cores, threads = _cores(root), max(1, usable_cores(root) * len(shares) // count)
    if len(shares) == count or len(cores) < count:
        return None, threads
    own = [core for n in shares for core in cores[n * len(cores) // count : (n + 1) * len(cores) // count]]
    return frozenset(cpu for core in own for cpu in core), threads


def usable_memory(root: Path = _ROOT) -> tuple[int, int]:
    """Return free and total bytes. File pages count as free, since the kernel drops them before it enforces a limit."""
    machine = psutil.virtual_memory()
    free, total = machine.available, machine.total
    for group in _cgroups(root, "memory"):
        limit = _numbers(group / "memory.max") or _numbers(group / "memory.limit_in_bytes")
        usage = _numbers(group / "memory.current") or _numbers(group / "memory.usage_in_bytes") or [0]
        if limit:
            free, total = min(free, max(0, limit[0] - usage[0] + _file_bytes(group))), min(total, limit[0])
    return min(free, total), total


def _cores(root: Path) -> list[list[int]]:
    """Return the CPUs of each physical core in the affinity mask, or nothing if the system has no mask."""
    cores: dict[str | int, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else ():
        siblings = _read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings or cpu, []).append(cpu)
    return list(cores.values())


def _cpu_quotas(root: Path) -> Iterator[float]:
    for group in _cgroups(root, "cpu"):
        version_1 = _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        match _numbers(group / "cpu.max") or version_1:
            case [quota, period]:
                yield quota / period


def _file_bytes(group: Path) -> int:
    stat = dict(line.split() for line in _read(group / "memory.stat").splitlines())
    return sum(int(stat.get(f"total_{name}", stat.get(name, 0))) for name in ("active_file", "inactive_file"))


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yield this process's cgroups and their ancestors, whose limits all apply. A container may have only the top."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / folder for folder in (group, *group.parents))


def _numbers(path: Path) -> list[int]:
    """Read a file's integers, skipping `max` and `-1`, which mean no limit."""
    return [int(word) for word in _read(path).split() if word.isdigit()]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
