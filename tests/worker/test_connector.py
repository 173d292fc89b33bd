"""An edge between two processes, whose messages the test delivers itself."""

import time
from types import SimpleNamespace

import pytest

from omnirt.core.policy import PriorityLevel
from omnirt.protocol import serialization
from omnirt.protocol.sampling import SamplingParams
from omnirt.protocol.stage import Append, EndInput, ReplacePrompt, StageRequest
from omnirt.protocol.worker import AddRequest, Address, ChunkBatch, Host, Peer, StreamCost
from omnirt.runner.input_processor import StageFeeder
from omnirt.testing.harness import Harness
from omnirt.testing.reference import ReferencePlatform
from omnirt.testing.toy_models import ToyVocoder
from omnirt.worker import connector
from omnirt.worker.router import Router
from tests.support.stages import CodesProcessor, audio_of, run_router

TOKENS = 30


class ProcessPair:
    def __init__(self, harness, *updates, seconds=1, speed=None):
        self.chunks, self.acks = [], []
        self.producer = Router({0: harness.decoder_stage().runner}, None, lambda _, sent: self.chunks.extend(sent))
        self.consumer = Router(
            {1: harness.stepwise(ToyVocoder()).runner},
            lambda stage, options: StageFeeder(CodesProcessor(options)),
            lambda _, sent: self.acks.extend(sent),
        )
        anywhere, sampling = Address("", Host()), SamplingParams(temperature=0, max_tokens=TOKENS)
        first = StageRequest(0, sampling, [Append(harness.prompt(4)), *updates])
        self.producer.add_request(AddRequest("1", [first], speed, 1, sink=Peer(anywhere, "2", 1)))
        self.producer.start_request("1")
        second = StageRequest(1, sampling, processor_options={"seconds": seconds}, emits=True)
        self.second = AddRequest("2", [second], speed, 2, source=Peer(anywhere, "1", 0))

    def start_consumer(self):
        self.consumer.add_request(self.second)
        self.consumer.start_request("2")
        return self

    def deliver(self):
        for router, queue in ((self.consumer, self.chunks), (self.producer, self.acks)):
            for message in (
                serialization.MessageDecoder(ChunkBatch).decode(serialization.encode(ChunkBatch(queue))).messages
            ):
                router.receive(message)
            queue.clear()

    def finish(self):
        outputs = []
        while run_router(self.producer)[0] or self.chunks or self.acks or self.consumer.order_stages():
            self.deliver()
            outputs += run_router(self.consumer)[1]
        return outputs


@pytest.fixture(scope="module")
def harness():
    return Harness(ReferencePlatform())


def expected_audio(harness, prompt):
    return [("2", token) for token in harness.generate_alone(prompt, max_tokens=TOKENS)]


def test_output_that_overtakes_its_add_request_is_kept(harness):
    pair = ProcessPair(harness, EndInput())
    run_router(pair.producer)
    pair.deliver()
    assert audio_of(pair.start_consumer().finish()) == expected_audio(harness, harness.prompt(4))
    assert len(pair.consumer) == 0


def test_output_for_a_sub_request_that_has_ended_is_dropped(harness):
    pair = ProcessPair(harness, EndInput()).start_consumer()
    pair.consumer.abort("2")
    run_router(pair.producer)
    pair.deliver()
    assert not pair.start_consumer().finish()


def test_producer_stays_until_all_its_output_has_arrived(harness):
    pair = ProcessPair(harness, EndInput()).start_consumer()
    run_router(pair.producer)
    assert len(pair.producer) == 1
    pair.deliver()
    pair.consumer.collect()
    pair.deliver()
    assert len(pair.producer) == 0


def test_producer_waits_for_a_consumer_that_is_behind_and_nothing_is_lost(harness, monkeypatch):
    monkeypatch.setattr(connector, "WINDOW_BYTES", 2000)
    pair = ProcessPair(harness, EndInput()).start_consumer()
    assert len(run_router(pair.producer)[0]) == 4
    pair.deliver()
    pair.consumer.collect()  # It has the output, and has not run any of it.
    pair.deliver()
    assert run_router(pair.producer)[0] == []
    assert audio_of(pair.finish()) == expected_audio(harness, harness.prompt(4))


@pytest.mark.parametrize(("reached", "cause"), [(True, "took no input"), (False, "could not be reached")])
def test_wait_for_the_next_stage_has_a_deadline_and_names_it(harness, monkeypatch, reached, cause):
    monkeypatch.setattr(connector, "WINDOW_BYTES", 2000)
    pair = ProcessPair(harness, EndInput()).start_consumer()
    run_router(pair.producer)
    if reached:
        pair.deliver()
        pair.consumer.collect()
        pair.deliver()
    pair.producer.check_edges(3600)
    assert len(pair.producer) == 1
    pair.producer.check_edges(0)
    ((stage, output),) = (report := pair.producer.collect()).outputs
    assert (stage, output.finish.reason, report.loads[0].blocks_used) == (1, "error", 0)
    assert cause in output.finish.message


def test_lost_message_fails_the_request_rather_than_leave_a_hole(harness):
    pair = ProcessPair(harness, EndInput()).start_consumer()
    run_router(pair.producer)
    del pair.chunks[5]
    pair.deliver()
    assert "lost" in run_router(pair.consumer)[1][-1].finish.message


def test_producer_learns_how_much_audio_is_buffered_until_it_is_interrupted(harness):
    pair = ProcessPair(harness, seconds=1000, speed=1).start_consumer()
    run_router(pair.producer, steps=1)
    pair.deliver()
    run_router(pair.consumer)
    pair.deliver()
    assert pair.producer.stages[0].priority()[1] > time.monotonic() + 500
    run_router(pair.producer, steps=1)
    pair.deliver()
    run_router(pair.consumer)
    pair.producer.feed("1", ReplacePrompt(harness.prompt(6, seed=1)))
    pair.producer.collect()
    pair.deliver()  # includes an ack from before the interruption
    assert pair.producer.stages[0].priority()[1] < time.monotonic() + 500
    assert audio_of(pair.finish()) == expected_audio(harness, harness.prompt(6, seed=1))


def test_producer_learns_how_much_waits_to_be_spoken_and_reports_its_stream_cost(harness):
    pair = ProcessPair(harness, seconds=5, speed=1).start_consumer()
    run_router(pair.producer, steps=10)
    pair.deliver()
    run_router(pair.consumer, steps=1)
    pair.deliver()
    (scheduled,) = step = (producer := pair.producer.stages[0]).start_step()
    scheduling, now = scheduled.request.scheduling, time.monotonic()
    assert scheduling.far_ahead(now, count_queued=True) and not scheduling.far_ahead(now, count_queued=False)
    producer.run_step(step)
    producer.finish_step(step)
    assert pair.producer.collect((0, 0.25)).stream_cost == StreamCost(0.25, 0)


def test_consumer_that_works_through_a_long_backlog_is_not_taken_for_stuck(harness, monkeypatch):
    monkeypatch.setattr(connector, "WINDOW_BYTES", 5000)
    monkeypatch.setattr(connector, "time", SimpleNamespace(monotonic=lambda: now))
    now, pair = 0, ProcessPair(harness, EndInput()).start_consumer()
    run_router(pair.producer)
    for now in range(5):  # noqa: B007
        pair.deliver()
        run_router(pair.consumer, steps=1)
        pair.producer.check_edges(1.5)
        assert len(pair.producer) == 1 and not pair.producer.order_stages()


def test_underrun_makes_the_producer_urgent_only_while_the_consumer_waits_for_it(harness):
    pair = ProcessPair(harness, speed=100).start_consumer()
    run_router(pair.producer, steps=5)
    for steps, ahead in ((1, False), (100, True)):
        pair.deliver()
        run_router(pair.consumer, steps)
        pair.deliver()
        assert (pair.producer.stages[0].priority()[0] is PriorityLevel.AUDIO) == ahead
