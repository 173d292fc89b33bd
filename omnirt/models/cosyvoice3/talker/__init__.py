"""CosyVoice3's first stage: a Qwen2 that turns text into speech tokens. Start with `model`."""
