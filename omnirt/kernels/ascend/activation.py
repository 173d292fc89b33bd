"""The gated activation of an MLP."""

import torch_npu
from torch import Tensor


def swiglu(gate_up: Tensor) -> Tensor:
    gated: Tensor = torch_npu.npu_swiglu(gate_up, -1)
    return gated
