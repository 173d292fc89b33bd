"""Records the golden tensors in `tests/data` with the upstream implementations. See `tests/data/README.md`.

Start at `__main__.py`. `inputs.py` takes each file's weights and inputs from the tests, and a module of `recorders/`
runs the upstream code on them in another process.
"""
