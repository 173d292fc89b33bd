"""The public names for the author of a platform. docs/platforms.md is the guide."""

from omnirt.kernels.operands import BatchLayout, Experts, KvLayer, PagedBatch, Rotary
from omnirt.platforms.base import Confinement, KvShape, Platform, VaeTile
from omnirt.platforms.collectives import TorchCollectives
from omnirt.runtime.runner import ModelRunner

__all__ = [
    "BatchLayout",
    "Confinement",
    "Experts",
    "KvLayer",
    "KvShape",
    "ModelRunner",
    "PagedBatch",
    "Platform",
    "Rotary",
    "TorchCollectives",
    "VaeTile",
]
