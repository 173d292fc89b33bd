"""The OpenAI-compatible server.

Start at `app.py`, which lists every route. A request passes through `http/http_protocol.py` (its connection),
`middleware.py` (access, limits and its body), and then a handler in `routes/` or `realtime/`. `run.py` starts and stops
the server.
"""
