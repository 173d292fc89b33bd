"""Weights packed for the native product, and the linear layer made of one."""

from ctypes import addressof

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.kernels.cpu import abi
from omnirt.kernels.cpu.library import Library
from omnirt.kernels.cpu.tensors import checked, map_dense, require


def packed_size(outputs: int, inputs: int, gated: bool = False) -> int:
    """In elements. A gated matrix has two rows of weights for each output."""
    strips = -(-outputs // (abi.PANEL if gated else abi.STRIP))
    return strips * abi.STRIP * (inputs + -inputs % abi.CHUNK)


class PackedMatrix:
    """Owns the memory that `struct` points to, and keeps no hold on the original weight."""

    def __init__(
        self,
        library: Library,
        weight: Tensor,  # [outputs, inputs]; if gated, [2 * outputs, inputs] with the gate rows first
        bias: Tensor | None,
        panels: Tensor,  # [packed_size] zeros
        gated: bool = False,
    ) -> None:
        halves = 2 if gated else 1
        outputs, inputs = len(weight) // halves, weight.shape[-1]
        weight = checked("weight", weight, torch.bfloat16, halves * outputs, inputs)
        self._panels = checked("panels", panels, torch.bfloat16, packed_size(outputs, inputs, gated))
        self.struct = abi.Matrix(self._panels.data_ptr(), None, outputs, inputs, gated)
        if bias is not None:
            require("bias", bias, bias.dtype, outputs)
            self._bias = F.pad(bias.detach().float(), (0, -outputs % abi.STRIP))
            self.struct.bias = self._bias.data_ptr()
        library.call("pack", addressof(self.struct), weight.data_ptr())


class PackedLinear:
    """Maps [..., inputs] to [..., outputs], in bfloat16 or float32. Sums are float32, and are rounded at most once."""

    def __init__(self, library: Library, weight: Tensor, bias: Tensor | None = None) -> None:
        self._library = library
        self._outputs, self._inputs = weight.shape
        panels = map_dense(packed_size(self._outputs, self._inputs), torch.bfloat16)
        self._matrix = PackedMatrix(library, weight, bias, panels)

    def __call__(self, x: Tensor) -> Tensor:
        *leading, inputs = x.shape
        dtype = x.dtype
        wide = dtype is torch.float32
        if inputs != self._inputs or not (wide or dtype is torch.bfloat16) or not x.is_cpu:
            found = f"{dtype} {list(x.shape)} on {x.device}"
            raise ValueError(f"x must be bfloat16 or float32 [..., {self._inputs}] on cpu, not {found}")
        x = x.contiguous()
        out = x.new_empty(*leading, self._outputs)
        if count := out.numel():
            matrix, rows = addressof(self._matrix.struct), count // self._outputs
            self._library.call("linear", matrix, x.data_ptr(), out.data_ptr(), rows, wide)
        return out
