"""Size estimates for the memory plan, from the config of any architecture."""

from typing import Any

from omnirt.device.platform import KvShape
from omnirt.errors import ConfigError
from omnirt.loader.checkpoint import Checkpoint

_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "seq_length", "max_sequence_length", "max_seq_length")
_DEFAULT_CONTEXT = 2048  # vLLM's own guess
_STORED_BYTES = {"I64": 8, "F64": 8, "I32": 4, "U32": 4, "I16": 2, "U16": 2}  # the rest take one
_CAST_ON_LOAD = ("F32", "F16", "BF16")


def text_config(checkpoint: Checkpoint, overrides: dict[str, Any]) -> Any:
    """Return the text model's config, with transformers' defaults if it knows the model type."""
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    content = checkpoint.json("config.json")
    config: Any
    if content.get("model_type") in CONFIG_MAPPING:
        config = checkpoint.config.get_text_config()
    else:
        config = PreTrainedConfig()
        vars(config).update(content.get("text_config") or content.get("llm_config") or content)
    vars(config).update(overrides.get("text_config", overrides))
    for key in ("vocab_size", "hidden_size", "num_hidden_layers"):
        if not getattr(config, key, None):
            raise ConfigError(f"config.json of {checkpoint.source} has no {key}, so its memory cannot be planned")
    return config


def context_length(config: Any) -> int:
    return min((length for key in _CONTEXT_KEYS if (length := getattr(config, key, None))), default=_DEFAULT_CONTEXT)


def kv_shape(config: Any, ranks: int) -> KvShape:
    """Return one rank's KV shape for full attention. Sliding windows and recurrent layers need less."""
    layers = config.num_hidden_layers
    if latent := getattr(config, "kv_lora_rank", None):  # MLA caches one latent vector for all keys and values.
        return KvShape(layers, 1, -(-(latent + getattr(config, "qk_rope_head_dim", 0)) // 2))
    heads = getattr(config, "num_attention_heads", None) or 1
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    return KvShape(layers, max(1, kv_heads // ranks), getattr(config, "head_dim", None) or config.hidden_size // heads)


def weight_bytes(checkpoint: Checkpoint, float_bytes: int) -> int:
    """Return the weights' size once loaded. Quantized tensors keep their stored size."""
    return sum(
        count * (float_bytes if stored in _CAST_ON_LOAD else _STORED_BYTES.get(stored, 1))
        for stored, count in checkpoint.parameter_counts().items()
    )
