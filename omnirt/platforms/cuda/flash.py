"""Paged attention with the FlashAttention that vLLM ships, if vLLM is installed."""

import logging
import os
from collections.abc import Callable

import torch
from torch import Tensor

from omnirt.kernels.operands import KvLayer, PagedBatch

logger = logging.getLogger(__name__)


class FlashAttention:
    def __init__(self, attend: Callable[..., Tensor]) -> None:
        self._attend = attend

    @classmethod
    def find(cls) -> "FlashAttention | None":
        if os.environ.get("OMNIRT_CUDA_ATTENTION") == "triton":
            return None
        try:
            from vllm.vllm_flash_attn import flash_attn_varlen_func
        except Exception as error:  # A build for another torch or device fails in many ways.
            if getattr(error, "name", None) != "vllm":
                logger.warning("vLLM's FlashAttention cannot be imported, so Triton's is used: %s", error)
            return None
        return cls(flash_attn_varlen_func)

    @staticmethod
    def takes(dtype: torch.dtype, head_dim: int) -> bool:
        return dtype is not torch.float32 and head_dim % 8 == 0 and head_dim <= 256

    def __call__(self, queries: Tensor, cache: KvLayer, batch: PagedBatch, scale: float) -> Tensor:
        # Keyword arguments only, because new releases insert positional ones.
        return self._attend(
            q=queries,
            k=cache.keys,
            v=cache.values,
            max_seqlen_q=batch.host.longest_query,
            cu_seqlens_q=batch.query_starts,
            max_seqlen_k=batch.host.longest_context,
            seqused_k=batch.context_lengths,
            softmax_scale=scale,
            causal=True,
            block_table=batch.block_tables,
            fa_version=2,
        )
