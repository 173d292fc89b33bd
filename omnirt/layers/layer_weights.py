"""Loads one rank's shard of a decoder layer, checking each weight against the shape that the config implies."""

from typing import Any

import torch
from torch import Tensor

from omnirt.kernels.operands import DecoderLayer, Experts, Mlp, SharedExpert
from omnirt.loader.weights import Weights
from omnirt.parallel.group import Group


def expert_count(config: Any, layer: int) -> int:
    """Return the number of routed experts in a layer, or 0 for a dense one."""
    experts: int = getattr(config, "num_experts", 0)
    sparse = experts and layer not in config.mlp_only_layers and (layer + 1) % config.decoder_sparse_step == 0
    return experts if sparse else 0


def shared_expert_size(config: Any) -> int:
    return getattr(config, "shared_expert_intermediate_size", 0) or 0


def load_layer(config: Any, head_dim: int, weights: Weights, prefix: str, layer: int, group: Group) -> DecoderLayer:
    prefix, width = f"{prefix}layers.{layer}.", config.hidden_size
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    kv_group = group.for_heads(kv_heads)

    def shard(name: str, shape: tuple[int, ...], axis: int, owner: Group = group) -> Tensor:
        return owner.shard(weights.tensor(prefix + name, *shape), axis).contiguous()

    def qkv(kind: str, *inputs: int) -> Tensor:
        parts = (("q", heads, group), ("k", kv_heads, kv_group), ("v", kv_heads, kv_group))
        return torch.cat(
            [shard(f"self_attn.{x}_proj.{kind}", (n * head_dim, *inputs), 0, owner) for x, n, owner in parts]
        )

    def mlp(name: str, inner: int) -> Mlp:
        gate_up = torch.cat([shard(f"{name}.{half}_proj.weight", (inner, width), 0) for half in ("gate", "up")])
        return Mlp(gate_up, shard(f"{name}.down_proj.weight", (width, inner), 1))

    def experts(count: int) -> Experts:
        inner = config.moe_intermediate_size // group.size
        router = weights.tensor(f"{prefix}mlp.gate.weight", count, width)
        gate_up, down = router.new_empty(count, 2 * inner, width), router.new_empty(count, width, inner)
        full_size = config.moe_intermediate_size
        # Copied straight from the file into the stacked tensors, since a large model has tens of thousands of these.
        for name, destinations, shape, axis in (
            ("gate", gate_up[:, :inner], (full_size, width), 0),
            ("up", gate_up[:, inner:], (full_size, width), 0),
            ("down", down, (width, full_size), 1),
        ):
            for index, destination in enumerate(destinations):
                stored = weights.stored(f"{prefix}mlp.experts.{index}.{name}_proj.weight", *shape)
                destination.copy_(group.shard(stored, axis))
        return Experts(router, gate_up, down, config.num_experts_per_tok, config.norm_topk_prob)

    count, shared = expert_count(config, layer), None
    if count and (channels := shared_expert_size(config)):
        gate = weights.tensor(f"{prefix}mlp.shared_expert_gate.weight", 1, width)
        shared = SharedExpert(mlp("mlp.shared_expert", channels), gate)
    return DecoderLayer(
        heads=group.divide(heads, "heads"),
        kv_heads=kv_group.divide(kv_heads, "KV heads"),
        head_dim=head_dim,
        eps=config.rms_norm_eps,
        attention_norm=weights.tensor(f"{prefix}input_layernorm.weight", width),
        qkv=qkv("weight", width),
        qkv_bias=qkv("bias") if f"{prefix}self_attn.q_proj.bias" in weights else None,
        query_norm=weights.get(f"{prefix}self_attn.q_norm.weight", head_dim),
        key_norm=weights.get(f"{prefix}self_attn.k_norm.weight", head_dim),
        output=shard("self_attn.o_proj.weight", (width, heads * head_dim), 1),
        mlp_norm=weights.tensor(f"{prefix}post_attention_layernorm.weight", width),
        mlp=experts(count) if count else mlp("mlp", config.intermediate_size),
        shared=shared,
    )
