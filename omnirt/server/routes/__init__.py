"""The handlers and their wire formats. `omnirt.server.app` maps paths to them; `chat.py` is the one to read first."""
