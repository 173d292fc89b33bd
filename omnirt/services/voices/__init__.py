"""Built-in, stored and cloned voices. `library.py` is the interface, and `store.py` has the format on disk."""
