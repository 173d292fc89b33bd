import threading
import time
from queue import Queue

import pytest

from omnirt.core.deadline import SchedulingState
from omnirt.errors import InvalidRequestError
from omnirt.protocol.stage import Append, AudioChunk, EndInput, ReplacePrompt, SamplingParams, Snapshot, StageRequest
from omnirt.protocol.worker import AbortRequest, AddRequest, StepReport, WorkerFailed
from omnirt.runner.input_processor import StageFeeder, StageInputProcessor
from omnirt.testing.probes import Vocoder
from omnirt.testing.reference import ReferencePlatform
from omnirt.testing.rig import Rig
from omnirt.worker.loop import StepLoop
from omnirt.worker.router import Router

GREEDY = SamplingParams(temperature=0, max_tokens=3)


class Codes(StageInputProcessor):
    """Each token becomes that many seconds of sound, since a probe's sample lasts a second."""

    def __init__(self, options):
        self._options = options

    def push(self, items):
        if self._options.get("refuses"):
            raise InvalidRequestError("no", "field")
        return [Snapshot({"codes": [item.token_id] * self._options["seconds"]}) for item in items]

    def reset(self):
        return [ReplacePrompt()]


@pytest.fixture(scope="module")
def rig():
    return Rig(ReferencePlatform())


def router_of(rig, streaming=True, vocoder=None):
    stages = {0: rig.actor().runner, 1: rig.stepwise(vocoder or Vocoder()).runner}
    return Router(stages, lambda stage, options: StageFeeder(Codes(options), streaming), None)


def start(router, name, *stage_requests, speed=None):
    router.expect(AddRequest(name, list(stage_requests), speed))
    router.begin(name)


def talk(rig, *updates, **edge):
    return StageRequest(0, GREEDY, [Append(rig.prompt(4)), *updates]), StageRequest(
        1, GREEDY, processor_options={"seconds": 1, **edge}, emits=True
    )


def run(router, steps=100):
    """The stages that ran, and the outputs."""
    order, outputs = [], router.collect().outputs
    while len(order) < steps and (due := router.by_urgency()):
        if step := router.stages[due[0]].start_step():
            router.stages[due[0]].run_step(step)
            router.stages[due[0]].finish_step(step)
            order.append(due[0])
        outputs += router.collect().outputs
    return order, [output for _, output in outputs]


def sounds(outputs):
    return [(o.request_id, int(item.samples[0])) for o in outputs for item in o.items if isinstance(item, AudioChunk)]


@pytest.mark.parametrize(("streaming", "expected"), [(True, [0, 1, 0, 1, 0, 1, 1]), (False, [0, 0, 0, 1, 1, 1, 1])])
def test_output_crosses_the_edge_as_it_comes_unless_streaming_is_off(rig, streaming, expected):
    start(router := router_of(rig, streaming), "a", *talk(rig, EndInput()))
    order, outputs = run(router)
    assert (order, len(router)) == (expected, 0)
    assert sounds(outputs) == [("a", token) for token in rig.alone(rig.prompt(4), max_tokens=3)]


def test_listener_nearest_to_running_dry_goes_first(rig):
    vocoder = Vocoder()
    vocoder.batch_size = 1
    router = router_of(rig, vocoder=vocoder)
    for name, seconds in (("ample", 5000), ("short", 1000)):
        start(router, name, StageRequest(1, GREEDY, [Snapshot({"codes": [0] * seconds})] * 3, emits=True), speed=1)
    assert [name for name, _ in sounds(run(router)[1])] == ["ample", "short", "short", "short", "ample", "ample"]


def test_speech_far_ahead_of_playback_gets_no_step_while_another_request_wants_one(rig):
    router = router_of(rig)
    for name, seconds in (("ahead", 5000), ("near", 1)):
        start(router, name, StageRequest(1, GREEDY, [Snapshot({"codes": [0] * seconds})] * 3, emits=True), speed=1)
    assert [name for name, _ in sounds(run(router)[1])] == ["ahead", "near", "near", "near", "ahead", "ahead"]


def test_writer_leaves_out_a_listener_whose_text_is_far_ahead_though_not_yet_voiced(rig):
    router, long = router_of(rig), SamplingParams(temperature=0, max_tokens=8)
    prompt = [Append(rig.prompt(4))]
    start(
        router,
        "heard",
        StageRequest(0, long, prompt),
        StageRequest(1, long, processor_options={"seconds": 7}, emits=True),
        speed=1,
    )
    run(router, steps=2)
    start(router, "read", StageRequest(0, long, prompt))
    writer, steps = router.stages[0], []
    while step := writer.start_step():
        writer.run_step(step)
        writer.finish_step(step)
        router.collect()
        steps.append({work.request.id for work in step})
    assert steps == 2 * [{"heard", "read"}] + 6 * [{"read"}] + 5 * [{"heard"}]


def test_request_that_waits_for_a_slot_does_not_starve_the_other_stages(rig):
    router = Router({0: rig.actor(slots=1).runner, 1: rig.stepwise(Vocoder()).runner}, None, None)
    for name in ("running", "waiting"):
        start(router, name, StageRequest(0, SamplingParams(max_tokens=50), [Append(rig.prompt(4)), EndInput()]))
    start(router, "speech", StageRequest(1, GREEDY, [Snapshot({"codes": [1]})], emits=True))
    assert run(router, steps=2)[0] == [0, 1]


def test_listener_running_dry_goes_before_overdue_newcomers_and_shares_no_step_with_their_prompts(rig):
    stage, listener, newcomer = rig.actor(), SchedulingState(), SchedulingState()
    for name, scheduling in (("listener", listener), ("newcomer", newcomer)):
        stage.runner.submit(name, SamplingParams(max_tokens=50), scheduling)
        stage.update(name, Append(rig.prompt(4)))
        if scheduling is listener:
            stage.step()
    newcomer.deadline -= 1000
    listener.heard(0.5, now := time.monotonic())
    assert listener.priority(now) < newcomer.priority(now)
    stage.step()
    assert (len(stage.tokens("listener")), stage.tokens("newcomer")) == (2, [])
    listener.heard(1000, now)
    stage.step()
    assert len(stage.tokens("newcomer")) == 1


def test_listener_whose_steps_give_no_sound_stops_going_first():
    scheduling = SchedulingState()
    scheduling.heard(1, now=100)
    scheduling.served(now=102)
    assert scheduling.deadline == 101
    scheduling.served(now=104)
    assert scheduling.deadline == 106


def test_stage_cut_off_by_the_last_ones_end_reports_its_counts(rig):
    start(router := router_of(rig), "a", talk(rig)[0], StageRequest(1, GREEDY, [EndInput()], emits=True))
    finishes = [(o.finish.reason, o.finish.usage.prompt_tokens) for o in run(router)[1] if o.finish]
    assert [reason for reason, _ in finishes] == ["length", "stop"] and len(router) == 0


def test_stage_that_is_cut_off_finishes_in_its_own_epoch(rig):
    start(router := router_of(rig), "a", StageRequest(0, GREEDY), StageRequest(1, GREEDY, emits=True))
    for _ in range(2):
        router.feed("a", ReplacePrompt(rig.prompt(4)))
    router.collect()
    router.conclude("a")
    assert [(stage, output.epoch) for stage, output in router.collect().outputs] == [(0, 2), (1, 0)]


def test_failing_edge_ends_its_request_in_every_stage_and_no_other(rig):
    start(router := router_of(rig), "bad", *talk(rig, refuses=True))
    start(router, "good", *talk(rig, EndInput()))
    outputs = run(router)[1]
    assert [(o.finish.reason, o.finish.param) for o in outputs if o.request_id == "bad"] == [("invalid", "field")]
    assert len(sounds(outputs)) == 3
    assert [(stage.load().running, stage.load().blocks_used) for stage in router.stages.values()] == [(0, 0), (0, 0)]


def test_replaced_prompt_drops_the_sound_that_was_still_queued(rig):
    start(router := router_of(rig), "a", *talk(rig))
    assert sounds(run(router, steps=1)[1]) == []
    router.feed("a", ReplacePrompt(rig.prompt(6, seed=1)))
    assert sounds(run(router)[1]) == [("a", token) for token in rig.alone(rig.prompt(6, seed=1), max_tokens=3)]


def test_abort_waits_neither_for_a_step_nor_for_another_requests_preparation(rig):
    stepping, release = threading.Event(), threading.Event()

    class Slow(Vocoder):
        def prepared(self, payload):
            return None

        def prepare(self, payload):
            release.wait()

        def step(self, jobs):
            stepping.set()
            release.wait()
            return super().step(jobs)

    reports = Queue()
    loop = StepLoop(router_of(rig, vocoder=Slow()), reports.put)
    threading.Thread(target=loop.run, daemon=True).start()
    loop.handle(
        AddRequest(
            "preparing", [StageRequest(1, GREEDY, [Snapshot({"codes": [1]}), EndInput()], prepare={}, emits=True)]
        )
    )
    loop.handle(AddRequest("aborted", [StageRequest(1, GREEDY, [Snapshot({"codes": [2]}), EndInput()], emits=True)]))
    stepping.wait()
    loop.handle(AbortRequest("aborted"))
    assert list(reports.queue)[-1].requests == 1
    release.set()
    outputs = []
    while not (outputs and outputs[-1].finish):
        outputs += [output for _, output in reports.get().outputs]
    assert sounds(outputs) == [("preparing", 1)]


def watched(rig, vocoder, *stage_requests):
    notices = Queue()
    loop = StepLoop(router_of(rig, vocoder=vocoder), notices.put)
    threading.Thread(target=loop.run, daemon=True).start()
    threading.Thread(target=loop.watch, args=[{0: 3600, 1: 0.01}, 3600], daemon=True).start()
    for index, hop in enumerate(stage_requests):
        loop.handle(AddRequest(str(index), [hop], request_id=f"order-{index}"))
    return iter(notices.get, None)


def test_step_that_outlasts_its_stages_deadline_gives_the_worker_up(rig):
    class Stuck(Vocoder):
        def step(self, jobs):
            release.wait()
            return super().step(jobs)

    release = threading.Event()
    notices = watched(rig, Stuck(), StageRequest(1, GREEDY, [Snapshot({"codes": [1]})]))
    assert next(n for n in notices if isinstance(n, WorkerFailed)).message == "stage 1 made no progress for 0.01 s"
    release.set()


def test_preparation_that_outlasts_the_deadline_fails_its_request_and_is_logged_with_its_id(rig, caplog):
    class Stuck(Vocoder):
        def prepared(self, payload):
            return None

        def prepare(self, payload):
            release.wait()

    release = threading.Event()
    notices = watched(rig, Stuck(), StageRequest(1, GREEDY, prepare={}))
    ((stage, output),) = next(n for n in notices if isinstance(n, StepReport) and n.outputs).outputs
    release.set()
    assert (stage, output.finish.reason) == (1, "error") and "not ready" in output.finish.message
    assert caplog.records[-1].fields["request_id"] == "order-0"
