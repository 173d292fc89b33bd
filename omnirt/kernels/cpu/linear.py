"""Weights packed for the native product, and the linear layer made of one."""

from ctypes import addressof

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.kernels import reference
from omnirt.kernels.cpu import abi
from omnirt.kernels.cpu.library import Library
from omnirt.kernels.cpu.tensors import checked, map_dense, require


def packed_size(outputs: int, inputs: int, gated: bool = False, int8: bool = False) -> int:
    """In bytes. A gated matrix has two rows of weights for each output."""
    strips = -(-outputs // (abi.PANEL if gated else abi.STRIP))
    return strips * abi.STRIP * (inputs + -inputs % abi.CHUNK) * (1 if int8 else 2)


class PackedMatrix:
    """Owns the memory that `struct` points to, and keeps no hold on the original weight."""

    def __init__(
        self,
        library: Library,
        weight: Tensor,  # [outputs, inputs]; if gated, [2 * outputs, inputs] with the gate rows first
        bias: Tensor | None,
        panels: Tensor,  # [packed_size] zeros
        gated: bool = False,
        int8: bool = False,
    ) -> None:
        halves = 2 if gated else 1
        outputs, inputs = len(weight) // halves, weight.shape[-1]
        weight = checked("weight", weight, torch.bfloat16, halves * outputs, inputs)
        self._panels = checked("panels", panels, torch.int8, packed_size(outputs, inputs, gated, int8))
        self.struct = abi.Matrix(self._panels.data_ptr(), None, None, outputs, inputs, gated)
        if bias is not None:
            require("bias", bias, bias.dtype, outputs)
            self._bias = F.pad(bias.detach().float(), (0, -outputs % abi.STRIP))
            self.struct.bias = self._bias.data_ptr()
        if not int8:
            library.call("pack", addressof(self.struct), weight.data_ptr())
            return
        levels, scales = reference.quantize(weight)
        levels = _in_panels(F.pad(levels, (0, -inputs % abi.CHUNK)), halves).transpose(1, 2)
        self._panels.view(levels.shape).copy_(levels)
        self._scales = _in_panels(scales[:, None], halves).contiguous()
        self.struct.scales = self._scales.data_ptr()


def _in_panels(rows: Tensor, halves: int) -> Tensor:
    """[panels, PANEL, width] in whole strips, to which two halves give a panel each."""
    rows = rows.unflatten(0, (halves, -1))
    rows = F.pad(rows, (0, 0, 0, -rows.shape[1] % (abi.STRIP // halves)))
    return torch.unflatten(rows, 1, (-1, abi.PANEL)).transpose(0, 1).flatten(0, 1)


class PackedLinear:
    """Maps [..., inputs] to [..., outputs], in bfloat16 or float32. Sums are float32, and are rounded at most once."""

    def __init__(self, library: Library, weight: Tensor, bias: Tensor | None = None, int8: bool = False) -> None:
        self._library = library
        self._outputs, self._inputs = weight.shape
        panels = map_dense(packed_size(self._outputs, self._inputs, int8=int8), torch.int8)
        self._matrix = PackedMatrix(library, weight, bias, panels, int8=int8)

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
