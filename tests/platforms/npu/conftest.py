"""This folder needs a pytest process of its own, since a device stays registered for the life of one."""

import pytest
import torch

from omnirt.testing.emulation import npu

# Importing torch loads an installed torch_npu.
if not (hasattr(torch, "npu") and torch.npu.is_available()):
    npu.install()


@pytest.fixture(autouse=True)
def _clear_counters():
    npu.calls.clear()
    npu.waits.clear()
