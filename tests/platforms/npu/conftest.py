"""This folder needs a pytest process of its own, since a device stays registered for the life of one."""

import pytest

from omnirt.testing.emulation import npu

try:
    import torch_npu
except ImportError:
    npu.install()
else:
    if not torch_npu.npu.is_available():
        npu.install()


@pytest.fixture(autouse=True)
def _clear_counters():
    npu.calls.clear()
    npu.waits.clear()
