"""MiniCPM-o's second stage: speech codes from the thinker's tokens and hidden states. Start with `model`."""
