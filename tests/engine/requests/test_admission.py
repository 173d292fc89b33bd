import asyncio
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

from omnirt.config.schema import Limits
from omnirt.engine.observability.metrics import Metrics
from omnirt.engine.requests.admission import AdmissionController, AdmissionRequest, RequestPlan
from omnirt.errors import OverloadedError
from omnirt.protocol.stage import RequestClass

LIVE, INTERACTIVE, STANDARD, BATCH = RequestClass


@pytest.fixture
async def admit():
    worker_pool, limits = SimpleNamespace(streams=None, all_down=False), Limits(max_queued_requests=32)
    controller = AdmissionController(limits, 1, {"chat": 8, "transcription": 8}, worker_pool, Metrics("any"))

    async def enter(task="chat", size="unknown", audio_s=0, **fields):
        async def planner(request_class):
            return RequestPlan([], audio_s)

        return await stack.enter_async_context(controller.admit(AdmissionRequest(task, size, **fields), planner))

    async with AsyncExitStack() as stack:
        yield enter


@pytest.mark.parametrize(("streamed", "lower"), [(False, BATCH), (True, STANDARD)])
async def test_fifth_like_chat_shows_a_bulk_job_and_another_kind_still_goes_first(admit, streamed, lower):
    bulk, told = [await admit(amount=100, streamed=streamed) for _ in range(4)], []
    assert {ticket.request_class for ticket in bulk} == {INTERACTIVE}
    bulk[0].on_reclassify = told.append
    bulk.append(await admit(amount=100, streamed=streamed))
    assert {ticket.request_class for ticket in bulk} == {lower} and told == [lower]
    assert (await admit(streamed=streamed)).request_class is INTERACTIVE


async def test_many_short_requests_stay_ahead_of_batch_work_and_behind_a_much_shorter_one(admit):
    many = [await admit("speech", "short", amount=amount) for amount in range(150, 200, 10)]
    assert {ticket.request_class for ticket in many} == {STANDARD}
    assert (await admit("speech", "short", amount=30)).request_class is INTERACTIVE


async def test_small_file_of_long_audio_is_batch_work_unless_it_is_a_turn(admit):
    tickets = [
        await admit("transcription", "short", seconds, live=live) for seconds, live in ((2, 0), (60, 0), (60, 1))
    ]
    assert [ticket.request_class for ticket in tickets] == [INTERACTIVE, BATCH, LIVE]


async def test_batch_request_waits_until_another_has_left_the_workers_though_its_reader_is_slow(admit):
    first, *_ = [await admit(size="long") for _ in range(16)]
    waiting = asyncio.create_task(admit(size="long"))
    await admit(size="short")
    await asyncio.sleep(0)
    assert not waiting.done()
    first.leave_workers()
    assert (await waiting).request_class is BATCH


async def test_recordings_beyond_the_budget_keep_out_no_short_one_and_no_turn(admit):
    await admit("transcription", "long", 14_400)
    with pytest.raises(OverloadedError, match="holds 14400 s of audio"):
        await admit("transcription", "long", 60)
    assert (await admit("transcription", "short", 2)).plan.audio_s == 2
    assert (await admit("transcription", "short", 60, live=True)).plan.audio_s == 60
