"""The running softmax that both kinds of attention keep over tiles of keys, and the sizes of those tiles.

A tile's lines are (row, head) pairs of one KV head, so that a group of heads reads its keys once. Scores are in base 2.
"""

import math

import triton.language as tl
from torch import Tensor

from omnirt.kernels.triton import tiles
from omnirt.kernels.triton.primitives import device_function, dot, narrow

LOG2_E = math.log2(math.e)
FEW_LINES = 16  # the least that tensor cores multiply
_LARGEST_HEAD = 256


def tiling(queries: Tensor, few_lines: bool) -> dict[str, int]:
    """A kernel's tile sizes and launch options. They fit the 99 KB of shared memory that sm_86 and sm_89 have."""
    head_dim = queries.shape[-1]
    if head_dim > _LARGEST_HEAD:
        raise ValueError(f"heads of {head_dim} do not fit a tile; use the reference above {_LARGEST_HEAD}")
    columns = max(16, tiles.padded(head_dim))
    head_bytes = columns * queries.element_size()
    if few_lines:
        lines = FEW_LINES
    elif queries.element_size() == 4:  # Without tensor cores, the operands of a product lie in registers.
        lines = 32
    else:
        lines = 64
    return {
        "HEAD_DIM": head_dim,
        "COLUMNS": columns,
        "LINES": lines,
        "KEYS": min(64, 16384 // head_bytes),
        "num_warps": 8 if head_bytes > 256 else 4,
        "num_stages": 2,
    }


@device_function
def begin(LINES: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """Each line's largest score, its sum of weights, and its weighted sum of values.

    The first key fades the sum of weights to nothing. It starts at one so that an empty context divides to zeros.
    """
    return (
        tl.full((LINES, 1), float("-inf"), tl.float32),
        tl.full((LINES, 1), 1.0, tl.float32),
        tl.full((LINES, COLUMNS), 0.0, tl.float32),
    )


@device_function
def absorb(
    query: tl.tensor,  # [lines, columns]
    key: tl.tensor,  # [keys, columns]
    value: tl.tensor,  # [keys, columns], zero outside the context: a weight of zero would not hide a NaN
    visible: tl.tensor,  # [lines, keys]. Every line must see a key of its first tile.
    scale: tl.tensor,
    peak: tl.tensor,
    mass: tl.tensor,
    total: tl.tensor,
) -> tl.tuple:
    scores = tl.where(visible, dot(query, tl.trans(key), None) * scale, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
    fade, weights = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak)
    new_mass = mass * fade + tl.sum(weights, 1, keep_dims=True)
    return new_peak, new_mass, dot(narrow(weights, value.dtype), value, total * fade)
