"""Work that a cancel waits for."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


async def run_shielded(work: Awaitable[T]) -> T:
    """A cancel is raised only once `work` has ended."""
    future, cancel = asyncio.ensure_future(work), None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancel = error
    if cancel:
        if not future.cancelled():
            future.exception()  # Or it would be logged as never retrieved.
        raise cancel
    return future.result()


async def in_thread(call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """`asyncio.to_thread` lets its cancelled caller go on to close and remove the files that the thread is using."""
    return await run_shielded(asyncio.to_thread(call, *args, **kwargs))
