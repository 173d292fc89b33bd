"""The Python API. Start with `async_omni.py`; `omni.py` wraps it for blocking code."""
