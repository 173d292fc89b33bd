"""Speeds up the import of large libraries."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pause the garbage collector. It takes a sixth of the time of large imports, whose objects all stay alive."""
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()
