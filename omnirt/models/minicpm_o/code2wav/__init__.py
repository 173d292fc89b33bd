"""MiniCPM-o's last stage: speech codes to mel frames (`flow`) to audio (`hift`). Start with `model`."""
