"""Substitutes an emulation for a platform, in this process and in those that it starts."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

EMULATED_PLATFORMS = {
    "cuda": "omnirt.testing.emulation.cuda:open_emulated",
    "npu": "omnirt.testing.emulation.npu:open_emulated",
}
_DEVICE_COUNT_VARIABLE = "OMNIRT_EMULATED_CARDS"


def emulated_device_count() -> int:
    return int(os.environ.get(_DEVICE_COUNT_VARIABLE, 2))


@contextmanager
def registered(name: str, target: str, num_devices: int | None = None) -> Iterator[None]:
    """Register `target` as the platform `name`, as an installed package would. Two devices are emulated by default."""
    with TemporaryDirectory(prefix="omnirt-platform-") as folder:
        (info := Path(folder, f"platform_{name}-0.dist-info")).mkdir()
        (info / "METADATA").write_text(f"Name: platform_{name}\nVersion: 0\n")
        (info / "entry_points.txt").write_text(f"[omnirt.platforms]\n{name} = {target}\n")
        inherited = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        variables = {"PYTHONPATH": inherited, _DEVICE_COUNT_VARIABLE: str(num_devices or emulated_device_count())}
        with patch.dict(os.environ, variables), patch.object(sys, "path", [folder, *sys.path]):
            yield
