"""A tiny CosyVoice3, with the files of the published one."""

from pathlib import Path
from string import ascii_lowercase

import torch
from tokenizers import pre_tokenizers
from transformers import Qwen2Config, Qwen2Model

from omnirt.models.common.tiny import write_json_files
from omnirt.models.common.token2wav.tiny import write_voice_encoder
from omnirt.models.cosyvoice3.talker.model import CODES, SPEECH_IDS
from omnirt.models.cosyvoice3.talker.text import ADDED_TOKENS
from omnirt.models.cosyvoice3.vocoder.tiny import write_vocoder

_WIDTH = 64
_PAIRS = "th he in er an re on at en nd es or te ed is it al ar st to nt ng se ou le ll lo"


def write_cosyvoice3(folder: Path, seed: int = 0) -> Path:
    qwen = folder / "CosyVoice-BlankEN"
    write_vocoder(folder, seed, llm_width=_WIDTH)
    config = Qwen2Config.from_dict(
        {
            "vocab_size": _write_tokenizer(qwen),
            "hidden_size": _WIDTH,
            "intermediate_size": 96,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 64,
            "rope_theta": 1e6,
            "tie_word_embeddings": True,
        }
    )
    config.save_pretrained(qwen)
    _write_talker(folder / "llm.pt", config, torch.Generator().manual_seed(seed))
    write_voice_encoder(folder / "speech_tokenizer_v3.onnx", folder / "campplus.onnx", seed)
    return folder


def _write_tokenizer(folder: Path) -> int:
    """Write a vocabulary of bytes and a few merges. Return its size with CosyVoice3's added tokens."""
    merges = [*(f"Ġ{letter}" for letter in ascii_lowercase), *_PAIRS.split()]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *merges]
    special = {str(len(pieces) + n): {"content": token, "special": True} for n, token in enumerate(ADDED_TOKENS[:3])}
    settings = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": special, "eos_token": ADDED_TOKENS[2]}
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    write_json_files(folder, {"vocab.json": vocabulary, "tokenizer_config.json": settings})
    (folder / "merges.txt").write_text("".join(f"{a} {b}\n" for a, b in map(tuple, merges)), encoding="utf-8")
    return len(pieces) + len(ADDED_TOKENS)


def _write_talker(path: Path, config: Qwen2Config, random: torch.Generator) -> None:
    with torch.device("meta"):
        shapes = {f"llm.model.model.{name}": blank.shape for name, blank in Qwen2Model(config).state_dict().items()}
    shapes |= dict.fromkeys(("speech_embedding.weight", "llm_decoder.weight"), torch.Size([SPEECH_IDS, _WIDTH]))
    # Large enough that attention, and so the prompt, changes the tokens.
    weights = {name: 0.2 * torch.randn(shape, generator=random) + ("norm" in name) for name, shape in shapes.items()}
    weights["llm_decoder.weight"][CODES:] *= 1.4  # Speech then ends soon after its minimum length.
    weights["llm.model.lm_head.weight"] = weights["llm.model.model.embed_tokens.weight"]
    torch.save(weights, path)
