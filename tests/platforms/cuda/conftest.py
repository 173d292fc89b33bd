"""On the GPU where there is one, else on its stand-in. Triton's interpreter needs a pytest process of its own."""

import os
from contextlib import nullcontext

import pytest
import torch

from omnirt.platforms.discovery import load_platform
from omnirt.testing.emulation.registration import STAND_INS, registered

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def platform():
    with nullcontext() if torch.cuda.is_available() else registered("cuda", STAND_INS["cuda"]):
        yield load_platform("cuda")
