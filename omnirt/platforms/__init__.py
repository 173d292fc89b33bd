"""The built-in implementations of `Platform`. Start at `discovery.py`, which loads one by name."""
