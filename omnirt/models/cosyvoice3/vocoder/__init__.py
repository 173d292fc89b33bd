"""CosyVoice3's second stage: speech tokens to mel frames (`flow`) to audio (`hift`). Start with `model`."""
