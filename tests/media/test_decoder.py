import asyncio
import io
import subprocess
import sys

import numpy as np
import psutil
import pytest
import uvloop
from PIL import Image

from omnirt.errors import EngineError, InvalidRequestError
from omnirt.media.decoder import MediaDecoder
from omnirt.media.encode import encode_audio


def children(parent=None):
    found = []
    for process in psutil.Process(parent).children():
        try:
            if "omnirt.media.child" in process.cmdline():
                found.append(process)
        except psutil.NoSuchProcess:
            continue
    return found


async def level(pool, value=0.5):
    """Send a constant through the pool, in more bytes than a socket buffers."""
    data = encode_audio(np.full(400_000, value, np.float32), "wav", input_rate=16_000, output_rate=16_000)
    return (await pool.audio(data, sample_rate=16_000, max_seconds=30)).mean()


async def stall(pool):
    """A child that makes no progress, and a call that waits for it."""
    await pool.start()
    [child] = children()
    child.suspend()
    call = asyncio.create_task(level(pool))
    await asyncio.sleep(0.01)
    return child, call


async def gone(process):
    async with asyncio.timeout(20):
        while process.is_running():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


@pytest.fixture
async def pool():
    pool = MediaDecoder(max_children=1, timeout_s=60)
    yield pool
    await pool.aclose()
    assert not children()


async def test_concurrent_callers_share_the_children_and_get_their_own_result():
    pool = MediaDecoder(max_children=2, timeout_s=60)
    values = [n / 16 for n in range(12)]
    assert await asyncio.gather(*(level(pool, value) for value in values)) == values
    assert len(children()) == 2
    await pool.aclose()


async def test_a_child_outlives_a_refusal_and_loads_no_torch(pool):
    await pool.start()
    [child] = children()
    with pytest.raises(InvalidRequestError):
        await pool.audio(b"nothing", sample_rate=16_000, max_seconds=1)
    file = io.BytesIO()
    Image.new("RGB", (2, 2)).save(file, "PNG")
    assert (await pool.image(file.getvalue(), max_pixels=4, longest_edge=2)).flags.writeable
    assert children() == [child]
    assert not any("libtorch" in mapped.path for mapped in child.memory_maps())


async def test_the_timeout_kills_the_child():
    pool = MediaDecoder(max_children=1, timeout_s=0.1)
    child, call = await stall(pool)
    with pytest.raises(InvalidRequestError, match=r"limit of 0\.1 s") as caught:
        await call
    assert caught.value.code == "limit_exceeded"
    await gone(child)
    await pool.aclose()


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
async def test_cancelling_kills_the_child_on_either_loop_in_another_thread(run):
    async def scenario():
        pool = MediaDecoder(max_children=1, timeout_s=60)
        child, call = await stall(pool)
        waiting = asyncio.create_task(level(pool, 0.25))
        call.cancel()
        assert await waiting == 0.25
        await gone(child)
        await pool.aclose()

    await asyncio.to_thread(run, scenario())


async def test_a_crash_fails_only_the_call_in_progress(pool):
    child, call = await stall(pool)
    waiting = asyncio.create_task(level(pool, 0.25))
    child.kill()
    with pytest.raises(InvalidRequestError, match="crashed") as caught:
        await call
    assert caught.value.code == "invalid_media"
    assert await waiting == 0.25


async def test_a_child_that_died_while_idle_fails_no_call(pool):
    await pool.start()
    [child] = children()
    child.kill()
    await asyncio.to_thread(child.wait)
    assert await level(pool) == 0.5


async def test_closing_ends_running_and_waiting_calls(pool):
    child, call = await stall(pool)
    waiting = asyncio.create_task(level(pool))
    await pool.aclose()
    assert not child.is_running()
    for task in (call, waiting):
        with pytest.raises(EngineError, match="closed"):
            await task


async def test_a_child_that_cannot_start_is_not_blamed_on_the_file(pool, monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(EngineError, match="did not start"):
        await level(pool)


# The forked copy keeps the socket open, so the child cannot learn of the death from it.
PARENT = """
import asyncio, os
from omnirt.media.decoder import MediaDecoder
pool = MediaDecoder(max_children=1, timeout_s=60)
asyncio.run(pool.start())
if os.fork():
    print(flush=True)
os.read(0, 1)
"""


def test_children_exit_when_the_parent_is_killed():
    with subprocess.Popen([sys.executable, "-c", PARENT], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        [child] = children(parent.pid)
        parent.kill()
        for _ in range(200):
            try:
                if child.status() == psutil.STATUS_ZOMBIE:
                    return
                child.wait(0.1)
            except psutil.TimeoutExpired:
                continue
            except psutil.NoSuchProcess:
                return
        child.kill()
        pytest.fail("the child outlived its parent")
