"""How the host cuts tensors into tiles. Triton's own `cdiv` and `next_power_of_2` cost microseconds a call."""

from torch import Tensor

ELEMENTS = 4096  # of a tile that is only read and written: 16 for each thread of `WARPS` warps
WARPS = 8


def count(size: int, tile: int) -> int:
    """The tiles that cover `size`."""
    return -(-size // tile)


def padded(size: int) -> int:
    """The least power of two that holds `size`."""
    return 1 << (size - 1).bit_length()


def rows_per_tile(width: int) -> int:
    return max(1, ELEMENTS // padded(width))


def dense_rows(x: Tensor) -> Tensor:
    """`x` with neighbouring entries along its last axis, which views of a fused projection have already."""
    return x if x.stride(-1) == 1 else x.contiguous()
