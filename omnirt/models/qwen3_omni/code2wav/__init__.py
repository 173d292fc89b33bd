"""Stage 2, which turns codec frames into audio, chunk by chunk. Start at spec.py."""
