"""The structures that kernels take."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, slots=True)
class KvLayer:
    """One layer's paged cache. A platform that brings its own KV write and attention may lay a block out freely."""

    keys: Tensor  # [blocks, block_size, kv_heads, head_dim]
    values: Tensor  # [blocks, block_size, kv_heads, head_dim]


@dataclass(frozen=True, slots=True)
class PagedBatch:
    """Where the rows of one step lie in the cache. Sequences are packed end to end, prefills and decodes alike."""

    query_starts: Tensor  # [sequences + 1] int32
    context_lengths: Tensor  # [sequences] int32, this step's rows included
    block_tables: Tensor  # [sequences, most blocks] int32, padded with zeros
    slots: Tensor  # [rows] int32: block * block_size + offset


@dataclass(frozen=True, slots=True)
class Experts:
    router: Tensor  # [experts, hidden]
    gate_up: Tensor  # [experts, 2 * inner, hidden], gate rows first
    down: Tensor  # [experts, hidden, inner]
    top_k: int
    normalize: bool


@dataclass(frozen=True, slots=True)
class Mlp:
    gate_up: Tensor  # [2 * inner, hidden], gate rows first
    down: Tensor  # [hidden, inner]


@dataclass(frozen=True, slots=True)
class DecoderLayer:
    """The weights of one pre-norm decoder layer, as this rank holds them."""

    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    attention_norm: Tensor  # [hidden]
    qkv: Tensor  # [(heads + 2 * kv_heads) * head_dim, hidden]
    qkv_bias: Tensor | None
    query_norm: Tensor | None  # [head_dim]
    key_norm: Tensor | None
    output: Tensor  # [hidden, heads * head_dim]
    mlp_norm: Tensor
    mlp: Mlp | Experts
