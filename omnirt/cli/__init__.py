"""The `omnirt` command."""
