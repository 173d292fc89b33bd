"""This folder needs a pytest process of its own, since a device stays registered for the life of one."""

from contextlib import nullcontext

import pytest
import torch

from omnirt.platforms.discovery import load_platform
from omnirt.testing.emulation import npu
from omnirt.testing.emulation.registration import EMULATED_PLATFORMS, registered

# Importing torch loads an installed torch_npu.
if not (hasattr(torch, "npu") and torch.npu.is_available()):
    npu.install()


@pytest.fixture(autouse=True)
def _clear_counters():
    npu.calls.clear()
    npu.waits.clear()


@pytest.fixture(scope="session")
def platform():
    with registered("npu", EMULATED_PLATFORMS["npu"]) if npu.installed() else nullcontext():
        yield load_platform("npu")
