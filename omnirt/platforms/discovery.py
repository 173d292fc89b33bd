"""Loads a platform by name: a built-in one, or one that a package registers under `omnirt.platforms`."""

import logging
import sys
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from pathlib import Path

from omnirt.device.platform import Platform
from omnirt.errors import ConfigError, first_line

logger = logging.getLogger(__name__)

_GROUP = "omnirt.platforms"
_TORCH_NPU = "torch_npu"
# Listed here instead of in the package metadata, so that a source tree works without being installed.
_BUILT_IN = {
    "cpu": "omnirt.platforms.cpu.platform:CpuPlatform",
    "cuda": "omnirt.platforms.cuda.driver:open_cuda",
    "npu": "omnirt.platforms.npu.driver:open_npu",
}
# If one of these exists the machine has such a device, and the log should say why it is not used.
_DRIVER_FILES = {"cuda": Path("/dev/nvidiactl"), "npu": Path("/dev/davinci_manager")}


def _entries() -> dict[str, EntryPoint]:
    built_in = {name: EntryPoint(name, target, _GROUP) for name, target in _BUILT_IN.items()}
    return built_in | {entry.name: entry for entry in entry_points(group=_GROUP)}


def platform_names() -> list[str]:
    return list(_entries())


def load_platform(name: str) -> Platform:
    """Load the named platform. `auto` means the first accelerator that works, or else the CPU."""
    if sys.modules.get(_TORCH_NPU, True) is None:  # Unhide it, so that its platform reports the real import error.
        del sys.modules[_TORCH_NPU]
    try:
        return _choose(name)
    finally:
        hide_broken_backends()


def hide_broken_backends() -> None:
    """Hide a torch_npu that fails to import: transformers and diffusers import it if installed, on any device."""
    if _TORCH_NPU not in sys.modules and find_spec(_TORCH_NPU):
        try:
            import_module(_TORCH_NPU)
        except Exception:
            sys.modules[_TORCH_NPU] = None  # type: ignore[assignment]  # Python's mark for "not installed"


def _choose(name: str) -> Platform:
    entries = _entries()
    if name in entries:
        return _open(entries[name])
    if name != "auto":
        raise ConfigError(f"no platform named {name!r} is installed; --device may be auto, {', '.join(entries)}")
    cpu = entries.pop("cpu")
    for entry in entries.values():
        try:
            return _open(entry)
        except ConfigError as error:
            if entry.name not in _DRIVER_FILES or _DRIVER_FILES[entry.name].exists():
                logger.warning("Not using %s: %s", entry.name, error)
    return _open(cpu)


def _open(entry: EntryPoint) -> Platform:
    try:
        platform: Platform = entry.load()()
        count, name = platform.device_count(), platform.name
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(
            f"the {entry.name} platform failed to start ({type(error).__name__}: {first_line(error)}); "
            "check its driver and package, or use --device cpu"
        ) from error
    if name != entry.name:  # A worker finds it again by its name.
        raise ConfigError(f"{entry.value} is registered as {entry.name!r}, so its `name` must be that, not {name!r}")
    if not count:
        raise ConfigError(f"no {name} device was found; check its driver, or use --device cpu")
    return platform
