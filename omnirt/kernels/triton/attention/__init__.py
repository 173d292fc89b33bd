"""Attention over the paged cache and over plain tensors."""

from omnirt.kernels.triton.attention.dense import dense_attention, dense_attention_with_lse
from omnirt.kernels.triton.attention.paged import paged_attention

__all__ = ["dense_attention", "dense_attention_with_lse", "paged_attention"]
