"""`omnirt bench`: a load generator for any OpenAI-compatible server. Start with `command.py`."""
