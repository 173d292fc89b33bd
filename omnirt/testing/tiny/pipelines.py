"""What the tiny Qwen-Image, Flux and Wan share: diffusers' layout, and tokenizers of single characters."""

import json
import math
import string
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from omnirt.errors import ConfigError

Parts = dict[str, tuple[str, dict[str, Any]]]  # by subfolder: "library.Class", and its arguments

LATENTS = {"z_dim": 4, "latents_mean": [-0.25, 0.0, 0.125, 0.25], "latents_std": [0.75, 1.0, 1.25, 1.5]}
T5 = {"vocab_size": 104, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
T5_ACTIVATION = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}


def write_pipeline(
    folder: Path, seed: int, index: Mapping[str, Any], parts: Parts, tokenizers: Mapping[str, Any]
) -> Path:
    """`index` is model_index.json without the parts."""
    try:
        import_module("diffusers")
    except ImportError as error:
        raise ConfigError("this family needs diffusers: pip install '.[diffusion]' in a clone") from error
    generator = torch.Generator().manual_seed(seed)
    for name, (kind, arguments) in parts.items():
        with torch.random.fork_rng([]), torch.no_grad():
            part = build(kind, arguments)
            for key, parameter in part.named_parameters() if isinstance(part, torch.nn.Module) else ():
                parameter.copy_(_drawn(key, parameter.shape, generator))
        part.save_pretrained(folder / name)
    for name, tokenizer in tokenizers.items():
        tokenizer.save_pretrained(folder / name)
    listed = {name: kind.split(".") for name, (kind, _) in parts.items()}
    listed |= {name: ["transformers", type(tokenizer).__name__] for name, tokenizer in tokenizers.items()}
    (folder / "model_index.json").write_text(json.dumps({**index, **listed}, indent=2))
    return folder


def build(kind: str, arguments: dict[str, Any]) -> Any:
    library, name = kind.split(".")
    made = getattr(import_module(library), name)
    arguments = json.loads(json.dumps(arguments))  # transformers changes what it is given.
    return made(made.config_class(**arguments)) if library == "transformers" else made(**arguments)


def _drawn(name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Such that the prompt shows in the result, rounding is not magnified, and few pixels are out of range."""
    noise = torch.randn(shape, generator=generator)
    if len(shape) == 1 or name.endswith("gamma"):
        return 0.1 * noise + (0 if name.endswith("bias") else 1)
    if name.endswith(("shared.weight", "embed_tokens.weight", "token_embedding.weight")):
        return noise
    gain = 0.3 if name.endswith(("SelfAttention.q.weight", "proj_out.weight")) else 0.7
    return noise * gain / math.sqrt(noise[0].numel())


def t5_tokenizer() -> Any:
    from transformers import T5Tokenizer

    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, *string.digits, *string.punctuation]
    return T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0, model_max_length=512)
