"""Reads models from a folder or the Hugging Face Hub: `checkpoint` finds files, and `weights` loads tensors."""
