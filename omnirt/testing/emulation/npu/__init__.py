"""An Ascend NPU on the CPU: the device `npu`, `torch.npu` and `torch_npu`, held to the vendor's documented limits.

Tests read and clear `calls` and `waits`, and may change `card`.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from omnirt.errors import ConfigError
from omnirt.testing.emulation.npu import api, backend, vendor, wheel
from omnirt.testing.emulation.npu.hardware import card
from omnirt.testing.emulation.npu.limits import LimitError
from omnirt.testing.emulation.npu.stream import waits
from omnirt.testing.emulation.npu.vendor import calls

__all__ = ["LimitError", "calls", "card", "install", "installed", "waits"]


def installed() -> bool:
    return getattr(sys.modules.get("torch_npu"), "npu", None) is api


def install() -> None:
    """Register the device, for the rest of this process."""
    if installed():
        return
    if "torch_npu" in sys.modules:
        raise ConfigError("the real torch_npu is loaded; set TORCH_DEVICE_BACKEND_AUTOLOAD=0 to emulate it")
    catalogue = wheel.catalogue()
    backend.register(api, catalogue.aten_kernels)
    module = ModuleType("torch_npu")
    vars(module).update(
        vendor.register(catalogue.schemas),
        __version__=catalogue.version,
        __spec__=ModuleSpec("torch_npu", None),
        npu=api,
    )
    sys.modules["torch_npu"] = module
