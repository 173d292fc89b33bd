"""Building blocks for the tiny random checkpoints of image and video models."""

import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from tokenizers import pre_tokenizers
from torch import Tensor

from omnirt.errors import ConfigError

ComponentConfigs = dict[str, tuple[str, dict[str, Any]]]  # by subfolder: "library.Class" and its arguments


def build_component(class_path: str, arguments: Mapping[str, Any]) -> Any:
    """Instantiate a diffusers or transformers class, named as "library.Class"."""
    library, name = class_path.split(".")
    component_class = getattr(import_module(library), name)
    config = json.loads(json.dumps(arguments))  # transformers modifies its arguments.
    if library == "transformers":
        return component_class(component_class.config_class(**config))
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # about `weight_norm`
        return component_class(**config)


def write_components(
    folder: Path, configs: ComponentConfigs, seed: int, init_weight: Callable[[str, Tensor], Tensor]
) -> None:
    """Save each component with random weights. `init_weight(name, noise)` makes a weight from standard normal noise."""
    try:
        import_module("diffusers")
    except ImportError as error:
        raise ConfigError("this family needs diffusers: pip install '.[diffusion]' in a clone") from error
    generator = torch.Generator().manual_seed(seed)
    for subfolder, (class_path, arguments) in configs.items():
        with torch.random.fork_rng([]), torch.no_grad():
            component = build_component(class_path, arguments)
            if isinstance(component, torch.nn.Module):
                for name, weight in component.named_parameters():
                    weight.copy_(init_weight(name, torch.randn(weight.shape, generator=generator)))
        component.save_pretrained(folder / subfolder)


def make_qwen_tokenizer(special_tokens: Sequence[str]) -> Any:
    """Return a tokenizer of single bytes. <|endoftext|> has id 256, and `special_tokens` follow it."""
    from transformers import Qwen2Tokenizer

    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>", *special_tokens]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return Qwen2Tokenizer(vocab=vocabulary, merges=[], additional_special_tokens=list(special_tokens))
