"""Finds platforms by name: ours, and those that other packages register under `omnirt.platforms`."""

from importlib.metadata import EntryPoint, entry_points

from omnirt.errors import ConfigError
from omnirt.platforms.base import Platform

_GROUP = "omnirt.platforms"
# Listed here, not in our own metadata, so that a source tree works without being installed.
_BUILT_IN = {"cpu": "omnirt.platforms.cpu.platform:CpuPlatform"}


def _entries() -> dict[str, EntryPoint]:
    built_in = {name: EntryPoint(name, target, _GROUP) for name, target in _BUILT_IN.items()}
    return built_in | {entry.name: entry for entry in entry_points(group=_GROUP)}


def platform_names() -> list[str]:
    return list(_entries())


def load_platform(name: str) -> Platform:
    """The platform of that name; for `auto`, the first accelerator that is present, else the CPU."""
    entries = _entries()
    if name == "auto":
        accelerators: list[Platform] = [entry.load()() for entry in entries.values() if entry.name != "cpu"]
        return next((found for found in accelerators if found.device_count()), None) or load_platform("cpu")
    if name not in entries:
        raise ConfigError(f"no platform named {name!r} is installed; --device may be auto, {', '.join(entries)}")
    platform: Platform = entries[name].load()()
    if not platform.device_count():
        raise ConfigError(f"no {name} device was found; check its driver, or use --device cpu")
    return platform
