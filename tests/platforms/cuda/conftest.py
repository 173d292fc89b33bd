"""These tests run on a GPU if there is one, else in emulation. Triton's interpreter needs its own pytest process."""

import os
from contextlib import nullcontext

import pytest
import torch

from omnirt.platforms.discovery import load_platform
from omnirt.testing.emulation.registration import EMULATED_PLATFORMS, registered

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def platform():
    with nullcontext() if torch.cuda.is_available() else registered("cuda", EMULATED_PLATFORMS["cuda"]):
        yield load_platform("cuda")
