import torch

from omnirt.testing.contract import Contract
from omnirt.testing.emulation import npu


class TestContract(Contract):
    # On the emulator a row's bits do not depend on its batch, so the rules can run on the vendor's attention.
    dtype = torch.bfloat16 if npu.installed() else None
