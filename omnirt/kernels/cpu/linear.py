"""Weights packed for the native matmul, and the linear layer that uses them."""

from collections.abc import Sequence
from ctypes import addressof

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.kernels import reference
from omnirt.kernels.cpu import abi
from omnirt.kernels.cpu.library import Library
from omnirt.kernels.cpu.tensors import checked, map_dense, require


class PackedMatrix:
    """A packed weight, which owns the memory that `struct` points to. `pack` fills it and releases the original."""

    def __init__(
        self,
        library: Library,
        weight: Tensor,  # [outputs, inputs]; if gated, [2 * outputs, inputs] with the gate rows first
        bias: Tensor | None,
        gated: bool = False,
        int8: bool = False,
    ) -> None:
        self._library, self._halves, self._int8 = library, 2 if gated else 1, int8
        outputs, inputs = len(weight) // self._halves, weight.shape[-1]
        if not inputs:
            raise ValueError("weight must be a matrix with at least one input")
        self._weight = checked("weight", weight, torch.bfloat16, self._halves * outputs, inputs)
        strips = -(-outputs * self._halves // abi.STRIP)
        self._strips = torch.zeros(strips + 1, abi.STRIP_WORDS, dtype=torch.int64)
        self.struct = abi.Matrix(None, self._strips.data_ptr(), None, None, outputs, inputs, gated)
        if bias is not None:
            require("bias", bias, bias.dtype, outputs)
            self._bias = F.pad(bias.detach().float(), (0, -outputs % abi.STRIP))
            self.struct.bias = self._bias.data_ptr()
        if int8:
            self._strips[:, 0] = torch.arange(strips + 1) * abi.STRIP * (inputs + -inputs % abi.WIDEST_CHUNK)
        else:
            library.call("measure", addressof(self.struct), self._weight.data_ptr())
        self.size = int(self._strips[-1, 0])

    def _fill(self, panels: Tensor) -> None:
        weight, self._panels, self.struct.panels = self._weight, panels, panels.data_ptr()
        del self._weight
        if self._int8:
            levels, scales = reference.quantize(weight)
            levels = _in_panels(F.pad(levels, (0, -self.struct.inputs % abi.WIDEST_CHUNK)), self._halves).mT
            panels.view(levels.shape).copy_(levels)
            self._scales = _in_panels(scales[:, None], self._halves).contiguous()
            self.struct.scales = self._scales.data_ptr()
        self._library.call("pack", addressof(self.struct), weight.data_ptr())

    @staticmethod
    def pack(matrices: Sequence["PackedMatrix"]) -> None:
        """Fill the matrices into one mapping, so that a step that uses them in order reads memory sequentially."""
        sizes = [matrix.size for matrix in matrices]
        for matrix, panels in zip(matrices, map_dense(sum(sizes), torch.int8).split(sizes), strict=True):
            matrix._fill(panels)


def _in_panels(rows: Tensor, halves: int) -> Tensor:
    """Reshape to [panels, PANEL, width], padded to whole strips. With two halves, a strip has a panel of each."""
    rows = rows.unflatten(0, (halves, -1))
    rows = F.pad(rows, (0, 0, 0, -rows.shape[1] % (abi.STRIP // halves)))
    return torch.unflatten(rows, 1, (-1, abi.PANEL)).transpose(0, 1).flatten(0, 1)


class PackedLinear:
    """Maps [..., inputs] to [..., outputs], in bfloat16 or float32. Sums are float32, and are rounded at most once."""

    def __init__(self, library: Library, weight: Tensor, bias: Tensor | None = None, int8: bool = False) -> None:
        self._library = library
        self._outputs, self._inputs = weight.shape
        self._matrix = PackedMatrix(library, weight, bias, int8=int8)
        PackedMatrix.pack([self._matrix])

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
