import asyncio
from contextlib import AsyncExitStack

import pytest

from omnirt.engine.requests.stream_admission import StreamAdmission
from omnirt.errors import OverloadedError
from omnirt.protocol.worker import StreamCost


class House:
    """Callers who stay until they are told to leave, and a clock that only the test moves."""

    def __init__(self):
        self.now, self.admitted, self.callers = 0, [], []
        self.streams = StreamAdmission(lambda: self.now)

    async def _call(self, speed):
        async with self.streams.admit(speed, 3600) as permit:
            self.admitted.append(permit)
            try:
                await asyncio.Event().wait()
            finally:
                self.admitted.remove(permit)

    async def count(self):
        for _ in range(3):
            await asyncio.sleep(0)
        return len(self.admitted)

    async def come(self, callers, speed=1):
        self.callers += [asyncio.create_task(self._call(speed)) for _ in range(callers)]
        return await self.count()

    async def leave(self, which=slice(None)):
        for caller in self.callers[which]:
            caller.cancel()
        del self.callers[which]
        return await self.count()

    async def speak(self, cost, rounds=1):
        """Each stream gets a minute of speech a round, which costs `cost(streams)` a second."""
        for _ in range(rounds):
            streams = await self.count()
            self.streams.note(0, StreamCost(60 * streams * cost(streams), 60 * streams))
        return await self.count()


@pytest.fixture
async def house():
    yield (house := House())
    await house.leave()


async def knowing(house, cost):
    """It has had one stream, and two."""
    for _ in range(2):
        await house.come(1)
        await house.speak(lambda _: cost)
    await house.leave()


@pytest.mark.parametrize(("cost", "speed", "admitted"), [(0.1, 1, 9), (0.2, 1, 4), (0.1, 2, 4), (0.01, 1, 16)])
async def test_as_many_are_admitted_as_the_measured_cost_leaves_time_for(house, cost, speed, admitted):
    await knowing(house, cost * 0.99)
    assert await house.come(16, speed) == admitted


async def test_freed_permit_goes_to_the_first_who_is_still_waiting(house):
    await knowing(house, 0.2)
    await house.come(4)
    for speed in (1.01, 1.02, 1.03):
        assert await house.come(1, speed) == 4
    await house.leave(slice(4, 5))
    assert await house.leave(slice(1)) == 4 and house.admitted[-1].speed == 1.02


async def test_busiest_process_decides(house):
    await house.come(1)
    for _ in range(100):
        house.streams.note(0, StreamCost(0.2, 0))
        house.streams.note(1, StreamCost(0.15, 1))
    assert await house.come(15) == 4


async def test_streams_that_share_their_steps_are_found_to_fit_and_remembered(house):
    def shared(streams):
        return (0.6 + 0.009 * streams) / streams

    await house.come(1)
    await house.speak(shared)
    assert await house.come(49) == 2
    assert await house.speak(shared, rounds=20) == 34
    await house.leave()
    assert await house.come(50) == 33


async def test_number_that_proved_too_many_is_not_tried_again_for_a_while(house):
    await knowing(house, 0.6)
    assert await house.come(3) == 1
    house.now += 301
    assert await house.speak(lambda _: 0.6) == 2


async def test_machine_that_slows_down_admits_fewer(house):
    await knowing(house, 0.05)
    await house.come(8)
    await house.speak(lambda _: 0.2)
    assert await house.come(1) == 8


async def test_cold_server_admits_one_stream_at_a_time_until_it_knows_their_cost(house):
    assert await house.come(16) == 1
    house.now += 2
    house.streams.note(0, None)
    assert await house.count() == 2
    assert await house.speak(lambda _: 0.099, rounds=16) in (9, 10)


async def test_nobody_is_kept_out_where_one_stream_is_too_much(house):
    await knowing(house, 3)
    assert await house.come(5) == 5


async def test_lone_caller_is_served_at_any_speed(house):
    await knowing(house, 0.6)
    assert await house.come(2, speed=4) == 1


async def test_stream_that_is_made_frees_its_permit_before_it_is_read(house):
    await knowing(house, 0.6)
    await house.come(2)
    house.admitted[0].made = lambda: True
    house.streams.note(0, None)
    assert await house.count() == 2


async def test_wait_ends_in_a_refusal_but_not_for_speech_that_may_not_wait(house):
    await knowing(house, 0.6)
    await house.come(1)
    async with AsyncExitStack() as stack:
        with pytest.raises(OverloadedError, match=r"as many listeners as it can in real time \(1\)"):
            await stack.enter_async_context(house.streams.admit(1, patience_s=0))
        await stack.enter_async_context(house.streams.admit(1, patience_s=None))
        await house.leave()
        assert await house.come(1) == 0
    assert await house.count() == 1
