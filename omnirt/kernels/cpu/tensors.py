"""Checks tensors whose addresses go to C, and maps memory for the long-lived ones."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20


def checked(name: str, tensor: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
    """Check the tensor and return it contiguous. Keep the result alive for as long as C holds its address."""
    require(name, tensor, dtype, *shape)
    return tensor.contiguous()


def require(name: str, tensor: Tensor, dtype: torch.dtype, *shape: int) -> None:
    """Raise `ValueError` unless the tensor is on the CPU with this dtype and shape."""
    if tensor.dtype is not dtype or tensor.shape != shape or not tensor.is_cpu:
        found = f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        raise ValueError(f"{name} must be {dtype} {list(shape)} on cpu, not {found}")


def map_sparse(count: int, dtype: torch.dtype) -> Tensor:
    """Map zeros that take no resident memory until they are written, and then one small page at a time."""
    pages = _map(count * dtype.itemsize)
    _advise(pages, "MADV_NOHUGEPAGE", 0, len(pages))
    return torch.frombuffer(pages, dtype=dtype)[:count]


def map_dense(count: int, dtype: torch.dtype) -> Tensor:
    """Map zeros that will all be written, on huge pages where the system allows: those fill and stream faster."""
    size = count * dtype.itemsize
    if size < _HUGE_PAGE:
        return torch.zeros(count, dtype=dtype)
    pages = _map(size + _HUGE_PAGE)
    start = -torch.frombuffer(pages, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
    _advise(pages, "MADV_HUGEPAGE", start, size)
    return torch.frombuffer(pages, dtype=dtype, count=count, offset=start)


def _map(size: int) -> mmap.mmap:
    return mmap.mmap(-1, max(size, mmap.PAGESIZE), flags=mmap.MAP_PRIVATE)


def _advise(pages: mmap.mmap, advice: str, start: int, size: int) -> None:
    with suppress(AttributeError, OSError):  # Not every system has transparent huge pages.
        pages.madvise(getattr(mmap, advice), start, size)
