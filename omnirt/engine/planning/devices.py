"""The device memory that a plan must fit in."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from omnirt.device.platform import Platform
from omnirt.errors import ConfigError


@dataclass(frozen=True, slots=True)
class DeviceMemory:
    """An accelerator's own memory, or a host's. Devices that share memory have the same name."""

    name: str
    free_bytes: int | None = None  # None if the device is not on this machine
    total_bytes: int | None = None


def measure_memory(
    platform: Platform, devices: Sequence[int], local_ids: Sequence[int] | None = None, host: str = "the host"
) -> dict[int, DeviceMemory]:
    """Measure the deployment's `devices`. `local_ids` are their numbers in this process, if those differ."""
    if not platform.dedicated_memory:
        return dict.fromkeys(devices, DeviceMemory(host, *platform.memory_from_outside()))
    local_ids = local_ids or devices
    last = max(local_ids)
    if last and not platform.visibility([last]):
        raise ConfigError(f"device {last} is asked for, and the {platform.name} platform can use only device 0")
    with ThreadPoolExecutor(len(devices)) as pool:
        sizes = zip(devices, pool.map(platform.memory_from_outside, local_ids), strict=True)
        return {device: DeviceMemory(f"{platform.name}:{device}", free, total) for device, (free, total) in sizes}
