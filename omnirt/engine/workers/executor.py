"""Where workers run. This is the executor for the server's own host."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from omnirt.device.platform import Platform
from omnirt.engine.planning.placement import Placement
from omnirt.engine.workers.process import Processes, ProcessSpec, run_worker
from omnirt.errors import ConfigError
from omnirt.protocol.worker import Host


@dataclass(frozen=True, slots=True)
class DeviceMemory:
    """Memory that stages draw on: a card's own, or a host's. Devices that share it give the same name."""

    name: str
    free_bytes: int | None = None  # None when the device is not at hand
    total_bytes: int | None = None


def measure_memory(platform: Platform, devices: Sequence[int], names: Sequence[int], host: str) -> list[DeviceMemory]:
    """Of `devices` on this host, which the deployment calls `names`."""
    if not platform.dedicated_memory:
        return [DeviceMemory(host, *platform.memory_from_outside())] * len(devices)
    if (last := max(devices)) and not platform.visibility([last]):
        raise ConfigError(f"device {last} is asked for, and the {platform.name} platform can use only device 0")
    with ThreadPoolExecutor(len(devices)) as pool:
        found = pool.map(platform.memory_from_outside, devices)
        return [DeviceMemory(f"{platform.name}:{name}", *memory) for name, memory in zip(names, found, strict=True)]


class Executor:
    ip: str | None = None  # at which workers reach the server, if any may be on another host

    def __init__(self, platform: Platform, early: Processes | None = None) -> None:
        self._platform, self._early = platform, early
        self._devices: list[int] = []

    def place(self, layout: Placement) -> dict[int, DeviceMemory]:
        """Find each device. This comes once, before `run`."""
        self._devices = devices = sorted(device for worker in layout.workers for device in worker.devices)
        # The plan counts the worker's libraries, so what a process that was started early holds of them is as if free.
        held = self._early.waiting_bytes() if self._early and not self._platform.dedicated_memory else 0
        rooms = measure_memory(self._platform, devices, devices, "the host")
        return {
            device: replace(room, free_bytes=(room.free_bytes or 0) + held)
            for device, room in zip(devices, rooms, strict=True)
        }

    async def run(self, worker: int, jobs: Sequence[ProcessSpec]) -> str:
        """Run a worker until it ends, and say how it did. Cancelling this ends it."""
        confinements = [self._platform.confinement(job.devices, self._devices) for job in jobs]
        early, self._early = self._early, None
        return await run_worker(jobs, confinements, Host(), early)

    def close(self) -> None:
        pass
