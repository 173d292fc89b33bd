"""The chat models that are measured. What has to be made is kept in ~/.cache/omnirt/bench."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks.libraries import LLM

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "generation_config.json")
_QWEN_1_5B = {
    "vocab_size": 151_936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "tie_word_embeddings": True,
    "initializer_range": 0.02,
}


@cache
def small() -> Path:
    for name in _TOKENIZER_FILES:
        hf_hub_download(LLM, name)
    hf_hub_download(LLM, "model.safetensors")
    return Path(hf_hub_download(LLM, "config.json")).parent


def large() -> Path:
    """A random Llama of Qwen2.5-1.5B's sizes, with the small model's tokenizer."""
    return _cached("random-1.5b", _write_large)


def weight_bytes(model: Path) -> int:
    """What one step reads, given that both models' embeddings are their heads too."""
    return sum(file.stat().st_size for file in model.glob("*.safetensors"))


def gguf(model: Path, kind: str, llama_cpp: Path) -> Path:
    """The same weights as `kind`, bf16 or q8_0, by llama.cpp's own converter."""

    def convert(file: Path) -> None:
        command = [sys.executable, llama_cpp / "convert_hf_to_gguf.py", model, "--outtype", kind, "--outfile", file]
        done = subprocess.run(command, env={**os.environ, "HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"llama.cpp's converter failed; its output ends:\n{done.stderr[-2000:]}")

    return _cached(f"{model.name}-{kind}.gguf", convert)


def _cached(name: str, write: Callable[[Path], None]) -> Path:
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "omnirt", "bench", name)
    if not path.exists():
        print(f"writing {path}", file=sys.stderr)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as unfinished:
            write(Path(unfinished, name))
            Path(unfinished, name).rename(path)
    return path


def _write_large(folder: Path) -> None:
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    source = small()
    config = AutoConfig.from_pretrained(source, **_QWEN_1_5B)
    config.save_pretrained(folder)
    for name in _TOKENIZER_FILES:
        shutil.copyfile(source / name, folder / name)
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in AutoModelForCausalLM.from_config(config).named_parameters()}
    chance = torch.Generator().manual_seed(0)
    weights = {
        name: (
            torch.randn(shape, generator=chance).mul_(config.initializer_range) if len(shape) > 1 else torch.ones(shape)
        ).bfloat16()
        for name, shape in shapes.items()
    }
    # Only words get a logit other than 0: a token that shows no text would hide the time of the first one.
    tokenizer, silent = AutoTokenizer.from_pretrained(source), torch.ones(config.vocab_size, dtype=torch.bool)
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))], skip_special_tokens=True)
    silent[: len(texts)] = torch.tensor([not (text.isascii() and text.strip().isalpha()) for text in texts])
    weights["model.embed_tokens.weight"][silent] = 0
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
