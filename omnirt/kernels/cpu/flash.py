"""Attention with its log-sum-exp by the kernel behind torch's SDPA, which holds only a tile of the scores."""

import torch
from torch import Tensor

from omnirt.kernels import reference


def dense_attention_with_lse(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Call the flash kernel behind torch's SDPA, which returns the log-sum-exp and holds only a tile of scores."""
    if not queries.numel() or not keys.numel():  # The kernel would divide by zero.
        return reference.dense_attention_with_lse(queries, keys, values, scale)
    if (group := queries.shape[2] // keys.shape[2]) > 1:
        keys, values = (part.repeat_interleave(group, 2) for part in (keys, values))
    parts = ((part if part.stride(3) == 1 else part.contiguous()).transpose(1, 2) for part in (queries, keys, values))
    output, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*parts, scale=scale)
    return output.transpose(1, 2), lse.transpose(1, 2)
