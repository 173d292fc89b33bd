"""SwiGLU over a fused gate and up projection."""

import triton
import triton.language as tl
from torch import Tensor

from omnirt.kernels.triton import tiles
from omnirt.kernels.triton.primitives import gated, narrow


def swiglu(gate_up: Tensor) -> Tensor:
    inner = gate_up.shape[-1] // 2
    output = gate_up.new_empty(*gate_up.shape[:-1], inner)
    flat = tiles.dense_rows(gate_up.reshape(-1, 2 * inner))
    _swiglu[(tiles.count(output.numel(), tiles.ELEMENTS),)](
        flat, output, flat.stride(0), len(flat), INNER=inner, ELEMENTS=tiles.ELEMENTS, num_warps=tiles.WARPS
    )
    return output


@triton.jit(do_not_specialize=["rows"])
def _swiglu(
    gate_up: tl.tensor,
    output: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    INNER: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    row = at // INNER
    inside = row < rows
    source = gate_up + row * stride + at % INNER
    gate, up = tl.load(source, inside).to(tl.float32), tl.load(source + INNER, inside).to(tl.float32)
    tl.store(output + at, narrow(gated(gate, up), output.dtype.element_ty), inside)
