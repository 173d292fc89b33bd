import pytest_asyncio

from omnirt.media.decoder import MediaDecoder


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def decoder():
    """One warm pool for a module, whose tests must share its event loop."""
    pool = MediaDecoder(max_children=1, timeout_s=60)
    yield pool
    await pool.aclose()
