"""MiniCPM-o's first stage: a Qwen3 that reads text, audio and images, and writes the answer. Start with `model`."""
