import torch

from omnirt.testing.contract import Contract
from omnirt.testing.emulation import npu


class TestContract(Contract):
    # On the emulator a token's result does not depend on its batch, so the checks can use the vendor's attention.
    dtype = torch.bfloat16 if npu.installed() else None
