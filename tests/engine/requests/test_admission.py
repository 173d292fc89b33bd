import asyncio
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

from omnirt.config.schema import Limits
from omnirt.engine.observability.metrics import Metrics
from omnirt.engine.requests.admission import AdmissionController, AdmissionRequest, ProcessedInputs
from omnirt.errors import OverloadedError
from omnirt.protocol.stage import RequestClass

LIVE, INTERACTIVE, STANDARD, BATCH = RequestClass


@pytest.fixture
async def admit():
    workers, limits = SimpleNamespace(all_down=False), Limits(max_queued_requests=32)
    controller = AdmissionController(limits, 1, {"chat": 8, "transcription": 8}, None, workers, Metrics("any"))

    async def enter(task="chat", size="unknown", audio_s=0, **fields):
        async def process(request_class):
            return ProcessedInputs([], audio_s)

        return await stack.enter_async_context(controller.admit(AdmissionRequest(task, size, **fields), process))

    async with AsyncExitStack() as stack:
        yield enter


@pytest.mark.parametrize(("streamed", "bulk_class"), [(False, BATCH), (True, STANDARD)])
async def test_fifth_similar_chat_demotes_the_bulk_job_but_not_other_requests(admit, streamed, bulk_class):
    bulk, notified = [await admit(amount=100, streamed=streamed) for _ in range(4)], []
    assert {admission.request_class for admission in bulk} == {INTERACTIVE}
    bulk[0].on_reclassify = notified.append
    bulk.append(await admit(amount=100, streamed=streamed))
    assert {admission.request_class for admission in bulk} == {bulk_class} and notified == [bulk_class]
    assert (await admit(streamed=streamed)).request_class is INTERACTIVE


async def test_many_short_requests_stay_ahead_of_batch_work_and_behind_a_much_shorter_one(admit):
    many = [await admit("speech", "short", amount=amount) for amount in range(150, 200, 10)]
    assert {admission.request_class for admission in many} == {STANDARD}
    assert (await admit("speech", "short", amount=30)).request_class is INTERACTIVE


async def test_small_file_of_long_audio_is_batch_work_unless_it_is_a_turn(admit):
    admissions = [
        await admit("transcription", "short", seconds, live=live) for seconds, live in ((2, 0), (60, 0), (60, 1))
    ]
    assert [admission.request_class for admission in admissions] == [INTERACTIVE, BATCH, LIVE]


async def test_batch_request_waits_until_another_releases_its_worker_slot(admit):
    first, *_ = [await admit(size="long") for _ in range(16)]
    waiting = asyncio.create_task(admit(size="long"))
    await admit(size="short")
    await asyncio.sleep(0)
    assert not waiting.done()
    first.release_dispatch_permit()
    assert (await waiting).request_class is BATCH


async def test_recordings_beyond_the_budget_block_neither_short_recordings_nor_turns(admit):
    await admit("transcription", "long", 14_400)
    with pytest.raises(OverloadedError, match="holds 14400 s of audio"):
        await admit("transcription", "long", 60)
    assert (await admit("transcription", "short", 2)).inputs.audio_s == 2
    assert (await admit("transcription", "short", 60, live=True)).inputs.audio_s == 60
