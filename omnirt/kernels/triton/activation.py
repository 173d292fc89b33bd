"""SwiGLU over a fused gate and up projection."""

import triton
import triton.language as tl
from torch import Tensor

from omnirt.kernels.triton.primitives import NUM_WARPS, TILE_ELEMENTS, cdiv, downcast, last_dim_contiguous, silu_and_mul


def swiglu(gate_up: Tensor) -> Tensor:
    inner = gate_up.shape[-1] // 2
    output = gate_up.new_empty(*gate_up.shape[:-1], inner)
    flat = last_dim_contiguous(gate_up.reshape(-1, 2 * inner))
    _swiglu[(cdiv(output.numel(), TILE_ELEMENTS),)](
        flat, output, flat.stride(0), len(flat), INNER=inner, ELEMENTS=TILE_ELEMENTS, num_warps=NUM_WARPS
    )
    return output


@triton.jit(do_not_specialize=["tokens"])
def _swiglu(
    gate_up: tl.tensor,
    output: tl.tensor,
    stride: tl.tensor,
    tokens: tl.tensor,
    INNER: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    token = at // INNER
    inside = token < tokens
    source = gate_up + token * stride + at % INNER
    gate, up = tl.load(source, inside).to(tl.float32), tl.load(source + INNER, inside).to(tl.float32)
    tl.store(output + at, downcast(silu_and_mul(gate, up), output.dtype.element_ty), inside)
