"""Runs async work to its end even if the caller is cancelled."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


async def run_shielded(work: Awaitable[T]) -> T:
    """Await `work`. Unlike with `asyncio.shield`, a cancellation is raised only after `work` has ended."""
    future = asyncio.ensure_future(work)
    cancellation = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation:
        if not future.cancelled():
            future.exception()  # Or it would be logged as never retrieved.
        raise cancellation
    return future.result()


async def to_thread_shielded(call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Run `call` in a thread, shielded, so that a cancelled caller cannot remove files that the thread still uses."""
    return await run_shielded(asyncio.to_thread(call, *args, **kwargs))
