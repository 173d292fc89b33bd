"""The decoder that Llama, Qwen2, Qwen3 and Qwen3-MoE share, and the text stage built on it."""
