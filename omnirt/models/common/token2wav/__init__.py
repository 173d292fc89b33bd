"""Speech tokens to audio: what CosyVoice3's vocoder and MiniCPM-o's code2wav share.

A flow-matching model (`flow`) turns tokens into mel frames in the voice of a recording (`voices`), and HiFT (`hift`)
turns those into samples. Start with `flow`.
"""
