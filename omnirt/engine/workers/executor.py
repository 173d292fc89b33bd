"""Starts workers on the server's own host. `ray_executor.py` does the same on a cluster."""

from collections.abc import Sequence
from dataclasses import replace

from omnirt.device.platform import Platform
from omnirt.engine.planning.devices import DeviceMemory, measure_memory
from omnirt.engine.planning.placement import Placement
from omnirt.engine.workers.process import Processes, ProcessSpec, run_worker
from omnirt.protocol.worker import Host


class Executor:
    """Finds the devices for a placement, and runs each worker's processes on them."""

    ip: str | None = None  # the server's address, if a worker may be on another host

    def __init__(self, platform: Platform, prespawned: Processes | None = None) -> None:
        self._platform, self._prespawned = platform, prespawned
        self._devices: list[int] = []

    def place(self, placement: Placement) -> dict[int, DeviceMemory]:
        """Reserve the placement's devices and measure their memory. Call it once, before `run`."""
        self._devices = placement.devices
        # The plan counts the worker's libraries, so the memory that a prespawned process holds is counted as free.
        held = self._prespawned.private_bytes() if self._prespawned and not self._platform.dedicated_memory else 0
        return {
            device: replace(memory, free_bytes=(memory.free_bytes or 0) + held)
            for device, memory in measure_memory(self._platform, self._devices).items()
        }

    async def run(self, worker: int, specs: Sequence[ProcessSpec]) -> str:
        """Run a worker until it exits, and return the cause. Cancelling this kills the worker."""
        confinements = [self._platform.confinement(spec.devices, self._devices) for spec in specs]
        prespawned, self._prespawned = self._prespawned, None
        return await run_worker(specs, confinements, Host(), prespawned)

    def close(self) -> None:
        """Release what `place` reserved."""
