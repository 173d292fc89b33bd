"""Every op in plain torch. This is the definition that faster kernels are tested against, and the fallback."""

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.kernels.operands import Experts, KvLayer, PagedBatch, Rotary

_MAX_SCORES = 2**24  # Attention scores at a time; all of a video's would take terabytes.
_QUANTIZED_ROWS = 1024  # at a time, since they pass through float32


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiply in the weight's dtype and return the input's."""
    return F.linear(x.to(weight.dtype), weight, bias).to(x.dtype)


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the nearest int8 levels, and the float32 scale of each output."""
    scales = weight.abs().amax(1).float() / 127
    divisors = scales.where(scales > 0, 1)[:, None]
    parts = zip(weight.split(_QUANTIZED_ROWS), divisors.split(_QUANTIZED_ROWS), strict=True)
    return torch.cat([(part / divisor).round_().to(torch.int8) for part, divisor in parts]), scales


def int8_linear(x: Tensor, levels: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return linear(x, (levels * scales[:, None]).to(dtype), bias)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return the normalized sum, and the sum."""
    total = x + residual
    return rms_norm(total, weight, eps), total


def rope_table(
    positions: Tensor,  # [tokens], or [axes, tokens] for M-RoPE; int64 or float32
    rotary: Rotary,
) -> tuple[Tensor, Tensor]:
    """Return the cosines and sines that `rope` takes."""
    if positions.ndim == 1:
        angles = positions[:, None] * rotary.frequencies
    else:
        assert rotary.axes is not None
        angles = positions.index_select(0, rotary.axes).T * rotary.frequencies
    cos, sin = angles.cos(), angles.sin()
    return (cos, sin) if rotary.scale == 1 else (cos * rotary.scale, sin * rotary.scale)


def rope(
    x: Tensor,  # [tokens, heads, head_dim]
    cos: Tensor,  # [tokens, head_dim / 2] float32
    sin: Tensor,
) -> Tensor:
    """Rotate the first half of each head against the second."""
    first, second = x.float().chunk(2, dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


def moe(x: Tensor, experts: Experts) -> Tensor:
    routing_weights, chosen = linear(x, experts.router).float().softmax(-1).topk(experts.top_k)
    if experts.normalize:
        routing_weights = routing_weights / routing_weights.sum(-1, keepdim=True)
    result = torch.zeros_like(x)
    for expert in chosen.unique().tolist():
        tokens, ranks = torch.where(chosen == expert)
        output = linear(swiglu(linear(x[tokens], experts.gate_up[expert])), experts.down[expert])
        result.index_add_(0, tokens, output * routing_weights[tokens, ranks, None].to(x.dtype))
    return result


def write_kv(
    keys: Tensor,  # [tokens, kv_heads, head_dim]
    values: Tensor,
    cache: KvLayer,
    batch: PagedBatch,
) -> None:
    slots = batch.slots.long()
    cache.keys.flatten(0, 1).index_copy_(0, slots, keys)
    cache.values.flatten(0, 1).index_copy_(0, slots, values)


def paged_attention(
    queries: Tensor,  # [tokens, heads, head_dim]
    cache: KvLayer,
    batch: PagedBatch,
    scale: float,
) -> Tensor:
    """Causal attention of each sequence's new tokens over its cache, which already holds those tokens."""
    block_size = cache.keys.shape[1]
    starts = batch.host.query_starts
    outputs = []
    for sequence, length in enumerate(batch.host.context_lengths):
        query = queries[starts[sequence] : starts[sequence + 1]]
        blocks = batch.block_tables[sequence, : -(-length // block_size)]
        keys, values = (part.index_select(0, blocks).flatten(0, 1)[:length] for part in (cache.keys, cache.values))
        mask = None
        if len(query) > 1:
            mask = torch.ones(len(query), length, dtype=torch.bool, device=query.device).tril(length - len(query))
        outputs.append(_attend(query[None], keys[None], values[None], scale, mask)[0])
    return torch.cat(outputs)


def dense_attention(
    queries: Tensor,  # [batch, tokens, heads, head_dim]
    keys: Tensor,  # [batch, context, kv_heads, head_dim]
    values: Tensor,
    scale: float,
) -> Tensor:
    """Attention of every query over the whole context."""
    return _attend(queries, keys, values, scale, None)


def dense_attention_with_lse(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Also return each query's log-sum-exp, [batch, tokens, heads] float32, for merging parts of a context.

    An empty context gives zeros and minus infinity.
    """
    group = queries.shape[2] // keys.shape[2]
    keys, values = (part.float().repeat_interleave(group, 2) for part in (keys, values))
    outputs, sums = [], []
    for chunk in queries.split(max(_MAX_SCORES // max(keys.shape[:3].numel(), 1), 1), 1):
        scores = torch.einsum("bqhd,bkhd->bqhk", chunk.float(), keys) * scale
        outputs.append(torch.einsum("bqhk,bkhd->bqhd", scores.softmax(3), values).to(queries.dtype))
        sums.append(scores.logsumexp(3))
    return torch.cat(outputs, 1), torch.cat(sums, 1)


def least_kept(
    weights: Tensor,  # [batch, vocabulary] float32, none negative
    top_k: Tensor,  # [batch, 1] int64, from 1 to the vocabulary's size
    top_p: Tensor,  # [batch, 1] float32
) -> Tensor:
    """Return the smallest weight of each row that top-k and then top-p keep, [batch, 1]."""
    ordered = weights.sort(descending=True).values
    running = ordered.cumsum(1)
    short = (running < top_p * running.gather(1, top_k - 1)).sum(1, keepdim=True)
    return ordered.gather(1, torch.where(top_p < 1, short, top_k - 1))


def argmax(logits: Tensor) -> Tensor:
    """Return the index of the first largest entry of each row."""
    return logits.argmax(-1)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, scale: float, mask: Tensor | None) -> Tensor:
    output = F.scaled_dot_product_attention(
        queries.transpose(1, 2),
        keys.transpose(1, 2),
        values.transpose(1, 2),
        attn_mask=mask,
        scale=scale,
        enable_gqa=queries.shape[2] != keys.shape[2],
    )
    return output.transpose(1, 2)
