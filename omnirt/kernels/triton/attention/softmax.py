"""The online softmax that paged and dense attention share, and their tile sizes.

A tile's rows are (token, head) pairs of one KV head, so a group of heads reads its keys once. Scores are in base 2.
"""

import math

import triton.language as tl
from torch import Tensor

from omnirt.kernels.triton.primitives import device_function, dot, downcast, next_power_of_2

LOG2_E = math.log2(math.e)
MIN_BLOCK_M = 16  # the smallest matmul on tensor cores
_MAX_HEAD_DIM = 256


def tiling(queries: Tensor, few_rows: bool) -> dict[str, int]:
    """Return the tile sizes and launch options. They fit the 99 KB of shared memory that sm_86 and sm_89 have."""
    head_dim = queries.shape[-1]
    if head_dim > _MAX_HEAD_DIM:
        raise ValueError(f"heads of {head_dim} do not fit a tile; use the reference above {_MAX_HEAD_DIM}")
    block_d = max(16, next_power_of_2(head_dim))
    head_bytes = block_d * queries.element_size()
    if few_rows:
        block_m = MIN_BLOCK_M
    elif queries.element_size() == 4:  # Without tensor cores, the operands of a product lie in registers.
        block_m = 32
    else:
        block_m = 64
    return {
        "HEAD_DIM": head_dim,
        "BLOCK_D": block_d,
        "BLOCK_M": block_m,
        "BLOCK_N": min(64, 16384 // head_bytes),
        "num_warps": 8 if head_bytes > 256 else 4,
        "num_stages": 2,
    }


@device_function
def softmax_init(BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr) -> tl.tuple:
    """Return each row's initial largest score, its sum of weights, and its weighted sum of values.

    The sum starts at one so that an empty context divides to zeros; the first key rescales that one to zero.
    """
    return (
        tl.full((BLOCK_M, 1), float("-inf"), tl.float32),
        tl.full((BLOCK_M, 1), 1.0, tl.float32),
        tl.full((BLOCK_M, BLOCK_D), 0.0, tl.float32),
    )


@device_function
def softmax_step(
    query: tl.tensor,  # [BLOCK_M, BLOCK_D]
    key: tl.tensor,  # [BLOCK_N, BLOCK_D]
    value: tl.tensor,  # [BLOCK_N, BLOCK_D], zero outside the context: a weight of zero would not hide a NaN
    visible: tl.tensor,  # [BLOCK_M, BLOCK_N]. Every row must see a key of its first tile.
    scale: tl.tensor,
    running_max: tl.tensor,
    running_sum: tl.tensor,
    acc: tl.tensor,
) -> tl.tuple:
    scores = tl.where(visible, dot(query, tl.trans(key), None) * scale, float("-inf"))
    new_max = tl.maximum(running_max, tl.max(scores, 1, keep_dims=True))
    rescale, weights = tl.exp2(running_max - new_max), tl.exp2(scores - new_max)
    new_sum = running_sum * rescale + tl.sum(weights, 1, keep_dims=True)
    return new_max, new_sum, dot(downcast(weights, value.dtype), value, acc * rescale)
