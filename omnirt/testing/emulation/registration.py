"""Puts a stand-in in a platform's place, in this process and in those that it starts."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

STAND_INS = {
    "cuda": "omnirt.testing.emulation.cuda:open_emulated",
    "npu": "omnirt.testing.emulation.registration:_open_npu",
}
_CARDS = "OMNIRT_EMULATED_CARDS"


def card_count() -> int:
    return int(os.environ.get(_CARDS, 2))


@contextmanager
def registered(name: str, target: str, cards: int | None = None) -> Iterator[None]:
    """As if a package were installed whose platform `name` is `target`. A stand-in has two cards, or `cards`."""
    with TemporaryDirectory(prefix="omnirt-platform-") as folder:
        (info := Path(folder, f"platform_{name}-0.dist-info")).mkdir()
        (info / "METADATA").write_text(f"Name: platform_{name}\nVersion: 0\n")
        (info / "entry_points.txt").write_text(f"[omnirt.platforms]\n{name} = {target}\n")
        inherited = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        variables = {"PYTHONPATH": inherited, _CARDS: str(cards or card_count())}
        with patch.dict(os.environ, variables), patch.object(sys, "path", [folder, *sys.path]):
            yield


def _open_npu() -> object:
    from omnirt.platforms.npu.driver import open_npu
    from omnirt.testing.emulation import npu

    npu.install()
    return open_npu()
