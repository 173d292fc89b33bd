"""Deploy files. Start with `schema.py` for what they may hold, then `loader.py` for how files and flags combine."""
