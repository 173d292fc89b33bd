"""An edge between two processes, whose messages the test carries by hand."""

import time
from types import SimpleNamespace

import pytest

from omnirt.core.policy import PriorityLevel
from omnirt.protocol import serialization
from omnirt.protocol.stage import Append, EndInput, ReplacePrompt, SamplingParams, StageRequest
from omnirt.protocol.worker import AddRequest, Address, ChunkBatch, Host, Peer, StreamCost
from omnirt.runner.input_processor import StageFeeder
from omnirt.testing.probes import Vocoder
from omnirt.testing.reference import ReferencePlatform
from omnirt.testing.rig import Rig
from omnirt.worker import connector
from omnirt.worker.router import Router
from tests.worker.test_router import Codes, run, sounds

TOKENS = 30


class Pair:
    def __init__(self, rig, *updates, seconds=1, speed=None):
        self.forth, self.back = [], []
        self.writer = Router({0: rig.actor().runner}, None, lambda _, sent: self.forth.extend(sent))
        self.speaker = Router(
            {1: rig.stepwise(Vocoder()).runner},
            lambda stage, options: StageFeeder(Codes(options)),
            lambda _, sent: self.back.extend(sent),
        )
        anywhere, sampling = Address("", Host()), SamplingParams(temperature=0, max_tokens=TOKENS)
        first = StageRequest(0, sampling, [Append(rig.prompt(4)), *updates])
        self.writer.expect(AddRequest("1", [first], speed, 1, sink=Peer(anywhere, "2", 1)))
        self.writer.begin("1")
        second = StageRequest(1, sampling, processor_options={"seconds": seconds}, emits=True)
        self.second = AddRequest("2", [second], speed, 2, source=Peer(anywhere, "1", 0))

    def start_speaker(self):
        self.speaker.expect(self.second)
        self.speaker.begin("2")
        return self

    def deliver(self):
        for router, queue in ((self.speaker, self.forth), (self.writer, self.back)):
            for message in serialization.Decoder(ChunkBatch).decode(serialization.encode(ChunkBatch(queue))).messages:
                router.receive(message)
            queue.clear()

    def finish(self):
        outputs = []
        while run(self.writer)[0] or self.forth or self.back or self.speaker.by_urgency():
            self.deliver()
            outputs += run(self.speaker)[1]
        return outputs


@pytest.fixture(scope="module")
def rig():
    return Rig(ReferencePlatform())


def spoken(rig, prompt):
    return [("2", token) for token in rig.alone(prompt, max_tokens=TOKENS)]


def test_output_that_overtakes_its_legs_start_is_kept(rig):
    pair = Pair(rig, EndInput())
    run(pair.writer)
    pair.deliver()
    assert sounds(pair.start_speaker().finish()) == spoken(rig, rig.prompt(4))
    assert len(pair.speaker) == 0


def test_output_for_a_leg_that_has_ended_is_dropped(rig):
    pair = Pair(rig, EndInput()).start_speaker()
    pair.speaker.abort("2")
    run(pair.writer)
    pair.deliver()
    assert not pair.start_speaker().finish()


def test_writer_stays_until_all_its_output_has_arrived(rig):
    pair = Pair(rig, EndInput()).start_speaker()
    run(pair.writer)
    assert len(pair.writer) == 1
    pair.deliver()
    pair.speaker.collect()
    pair.deliver()
    assert len(pair.writer) == 0


def test_writer_waits_for_a_speaker_that_is_behind_and_nothing_is_lost(rig, monkeypatch):
    monkeypatch.setattr(connector, "WINDOW_BYTES", 2000)
    pair = Pair(rig, EndInput()).start_speaker()
    assert len(run(pair.writer)[0]) == 4
    pair.deliver()
    pair.speaker.collect()  # It has the output, and has not run any of it.
    pair.deliver()
    assert run(pair.writer)[0] == []
    assert sounds(pair.finish()) == spoken(rig, rig.prompt(4))


@pytest.mark.parametrize(("reached", "cause"), [(True, "took no input"), (False, "could not be reached")])
def test_wait_for_the_next_stage_has_a_deadline_and_names_it(rig, monkeypatch, reached, cause):
    monkeypatch.setattr(connector, "WINDOW_BYTES", 2000)
    pair = Pair(rig, EndInput()).start_speaker()
    run(pair.writer)
    if reached:
        pair.deliver()
        pair.speaker.collect()
        pair.deliver()
    pair.writer.check_edges(3600)
    assert len(pair.writer) == 1
    pair.writer.check_edges(0)
    ((stage, output),) = (report := pair.writer.collect()).outputs
    assert (stage, output.finish.reason, report.loads[0].blocks_used) == (1, "error", 0)
    assert cause in output.finish.message


def test_lost_message_fails_the_request_rather_than_leave_a_hole(rig):
    pair = Pair(rig, EndInput()).start_speaker()
    run(pair.writer)
    del pair.forth[5]
    pair.deliver()
    assert "lost" in run(pair.speaker)[1][-1].finish.message


def test_writer_learns_how_much_the_listener_has_left_until_it_is_interrupted(rig):
    pair = Pair(rig, seconds=1000, speed=1).start_speaker()
    run(pair.writer, steps=1)
    pair.deliver()
    run(pair.speaker)
    pair.deliver()
    assert pair.writer.stages[0].priority()[1] > time.monotonic() + 500
    run(pair.writer, steps=1)
    pair.deliver()
    run(pair.speaker)
    pair.writer.feed("1", ReplacePrompt(rig.prompt(6, seed=1)))
    pair.writer.collect()
    pair.deliver()  # with a receipt from before the interruption
    assert pair.writer.stages[0].priority()[1] < time.monotonic() + 500
    assert sounds(pair.finish()) == spoken(rig, rig.prompt(6, seed=1))


def test_writer_learns_how_much_waits_to_be_voiced_and_reports_its_steps_for_the_listener(rig):
    pair = Pair(rig, seconds=5, speed=1).start_speaker()
    run(pair.writer, steps=10)
    pair.deliver()
    run(pair.speaker, steps=1)
    pair.deliver()
    (work,) = step = (writer := pair.writer.stages[0]).start_step()
    scheduling, now = work.request.scheduling, time.monotonic()
    assert scheduling.far_ahead(now, writes=True) and not scheduling.far_ahead(now, writes=False)
    writer.run_step(step)
    writer.finish_step(step)
    assert pair.writer.collect((0, 0.25)).stream_cost == StreamCost(0.25, 0)


def test_speaker_that_works_through_a_long_backlog_is_not_taken_for_stuck(rig, monkeypatch):
    monkeypatch.setattr(connector, "WINDOW_BYTES", 5000)
    monkeypatch.setattr(connector, "time", SimpleNamespace(monotonic=lambda: now))
    now, pair = 0, Pair(rig, EndInput()).start_speaker()
    run(pair.writer)
    for now in range(5):  # noqa: B007
        pair.deliver()
        run(pair.speaker, steps=1)
        pair.writer.check_edges(1.5)
        assert len(pair.writer) == 1 and not pair.writer.by_urgency()


def test_listener_gives_the_writer_a_head_start_only_while_the_speaker_waits_for_it(rig):
    pair = Pair(rig, speed=100).start_speaker()
    run(pair.writer, steps=5)
    for steps, ahead in ((1, False), (100, True)):
        pair.deliver()
        run(pair.speaker, steps)
        pair.deliver()
        assert (pair.writer.stages[0].priority()[0] is PriorityLevel.AUDIO) == ahead
