"""The shared decoder: token ids or embeddings in, hidden states out."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.errors import ConfigError
from omnirt.kernels.operands import DecoderLayer, Experts, KvLayer, Mlp, PagedBatch, Rotary
from omnirt.models.decoder.layers import OpStack
from omnirt.models.weights import Weights
from omnirt.parallel.group import Group
from omnirt.platforms.base import KvShape
from omnirt.runtime.model import RowBatch, Trunk
from omnirt.runtime.split import Leader

# Those whose frequencies do not change with a sequence's length, within the model's own context.
_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")


def check_supported(config: Any, source: str) -> None:
    features = {
        "sliding-window attention": getattr(config, "use_sliding_window", False),
        f"the activation {config.hidden_act}": config.hidden_act != "silu",
        f"RoPE of type {config.rope_parameters['rope_type']}": config.rope_parameters["rope_type"] not in _ROPE_TYPES,
        "biases on its output projections": getattr(config, "mlp_bias", False)
        or getattr(config, "attention_bias", False),
    }
    for feature, used in features.items():
        if used:
            raise ConfigError(f"{source} uses {feature}, which omnirt's decoder lacks; try --llm-engine vllm")


def kv_shape(config: Any, group: Group | None = None) -> KvShape:
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    heads = config.num_key_value_heads
    return KvShape(config.num_hidden_layers, (group or Group()).over(heads).share(heads, "KV heads"), head_dim)


def layer_parameters(config: Any, group: Group) -> int:
    """In one rank's part of the layers' matrices."""
    heads, shape = group.share(config.num_attention_heads, "heads"), kv_shape(config, group)
    total = 2 * shape.layers * (heads + shape.kv_heads) * shape.head_dim
    for layer in range(shape.layers):
        experts = getattr(config, "num_experts", 0)
        if experts and layer not in config.mlp_only_layers and (layer + 1) % config.decoder_sparse_step == 0:
            total += 3 * experts * group.share(config.moe_intermediate_size, "channels of an expert")
        else:
            total += 3 * group.share(config.intermediate_size, "channels")
    return int(total * config.hidden_size)


class Decoder:
    def __init__(self, config: Any, weights: Weights, prefix: str = "model.", group: Group | None = None) -> None:
        self.group = group = group or Group()
        self.kv_shape = shape = kv_shape(config, group)
        self.reductions = 2 * shape.layers
        self.width: int = config.hidden_size
        self.heads = group.share(config.num_attention_heads, "heads")
        self.embedding = torch.empty(0) if group.rank else weights[f"{prefix}embed_tokens.weight"]
        self._platform = platform = weights.platform
        self._norm, self._eps = weights[f"{prefix}norm.weight"], config.rms_norm_eps
        frequencies, scale = _rope_frequencies(config, shape.head_dim)
        self._rotary = Rotary(frequencies.to(platform.device), scale, weights.dtype)
        # Fused a few layers at a time, so that only those exist twice while the platform repacks them.
        per_run = max(1, 2**29 // (12 * config.hidden_size**2))
        self._runs = []
        for first in range(0, shape.layers, per_run):
            run = slice(first, min(shape.layers, first + per_run))
            layers = [_read_layer(config, weights, f"{prefix}layers.{n}.", group) for n in range(run.start, run.stop)]
            fused = platform.fuse_layers(layers) if group.size == 1 else None
            self._runs.append((run, fused or OpStack(layers, platform, group)))

    def whole(self) -> Trunk:
        """The trunk for a model on the first rank."""
        return self if self.group.size == 1 else Leader(self)

    def embed(self, batch: RowBatch) -> Tensor:
        hidden = F.embedding(batch.token_ids, self.embedding)
        for row, embeddings in batch.embeddings:
            hidden[row : row + len(embeddings)] = embeddings
        return hidden

    def __call__(self, hidden: Tensor, positions: Tensor, cache: Sequence[KvLayer], batch: PagedBatch) -> Tensor:
        """The residual stream after the last layer, [rows, hidden]."""
        cos, sin = self._platform.rope_table(positions, self._rotary)
        for run, stack in self._runs:
            hidden = stack(hidden, cos, sin, cache[run], batch)
        return hidden

    def normalize(self, hidden: Tensor) -> Tensor:
        return self._platform.rms_norm(hidden, self._norm, self._eps)


def _rope_frequencies(config: Any, head_dim: int) -> tuple[Tensor, float]:
    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim), 1.0
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)


def _read_layer(config: Any, weights: Weights, prefix: str, group: Group) -> DecoderLayer:
    qkv = [f"self_attn.{name}_proj" for name in "qkv"]

    def columns(kind: str, *names: str) -> Tensor:
        groups = [group.over(config.num_key_value_heads) if name in qkv[1:] else group for name in names]
        return torch.cat(
            [own.shard(weights[f"{prefix}{name}.{kind}"], 0) for own, name in zip(groups, names, strict=True)]
        )

    def rows(name: str) -> Tensor:
        return group.shard(weights[f"{prefix}{name}.weight"], 1).contiguous()

    def read_mlp(name: str) -> Mlp:
        return Mlp(columns("weight", f"{name}.gate_proj", f"{name}.up_proj"), rows(f"{name}.down_proj"))

    mlp: Mlp | Experts
    if (router := weights.get(f"{prefix}mlp.gate.weight")) is None:
        mlp = read_mlp("mlp")
    else:
        each = [read_mlp(f"mlp.experts.{expert}") for expert in range(len(router))]
        gate_up, down = torch.stack([one.gate_up for one in each]), torch.stack([one.down for one in each])
        mlp = Experts(router, gate_up, down, config.num_experts_per_tok, config.norm_topk_prob)
    shape = kv_shape(config, group)
    return DecoderLayer(
        heads=group.share(config.num_attention_heads, "heads"),
        kv_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        eps=config.rms_norm_eps,
        attention_norm=weights[f"{prefix}input_layernorm.weight"],
        qkv=columns("weight", *qkv),
        qkv_bias=columns("bias", *qkv) if f"{prefix}{qkv[0]}.bias" in weights else None,
        query_norm=weights.get(f"{prefix}self_attn.q_norm.weight"),
        key_norm=weights.get(f"{prefix}self_attn.k_norm.weight"),
        output=rows("self_attn.o_proj"),
        mlp_norm=weights[f"{prefix}post_attention_layernorm.weight"],
        mlp=mlp,
    )
