"""Imports large libraries sooner."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused() -> Iterator[None]:
    """Their objects all stay, so the collector's walks over them, a sixth of the time, would find next to nothing."""
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()
