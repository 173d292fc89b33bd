"""Stage 1, which turns the thinker's tokens into codec frames. Start at model.py."""
