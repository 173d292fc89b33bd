"""Admission, preemption and ordering of live, interactive and batch requests in one stage."""

import time

import pytest
import torch

from omnirt.core import admission
from omnirt.core.deadline import SchedulingState
from omnirt.core.scheduler import SchedulerConfig
from omnirt.protocol.sampling import SamplingParams
from omnirt.protocol.stage import Append, EndInput, MultiModalItem, ReplacePrompt, RequestClass, Snapshot, TokenInputs
from omnirt.testing.driver import StageDriver
from omnirt.testing.harness import Harness
from omnirt.testing.reference import ReferencePlatform
from omnirt.testing.toy_models import ToyVocoder
from tests.support.stages import step_sizes

LIVE, INTERACTIVE, STANDARD, BATCH = RequestClass


@pytest.fixture(scope="module")
def harness():
    return Harness(ReferencePlatform())


def stage_of(harness, slots=8, blocks=64, model=None, **more):
    scheduler_config = SchedulerConfig(slots, 512, min(blocks, 32) * harness.block_size, blocks, **more)
    return StageDriver(model or harness.decoder_stage().model, harness.platform, scheduler_config, harness.dtype)


def submit(stage, name, request_class, *updates, max_tokens=4):
    scheduling = SchedulingState(time.monotonic(), request_class)
    stage.runner.submit(name, SamplingParams(temperature=0, max_tokens=max_tokens), scheduling)
    stage.update(name, *(Append(update) if isinstance(update, TokenInputs) else update for update in updates))
    return scheduling


def test_each_class_has_the_steps_to_itself_until_it_is_done(harness):
    stage = stage_of(harness)
    for seed, request_class in enumerate([BATCH, INTERACTIVE, LIVE]):
        submit(stage, request_class.name, request_class, harness.prompt(4, seed), EndInput(), max_tokens=2)
    assert [list(step_sizes(stage)) for _ in range(6)] == 2 * [["LIVE"]] + 2 * [["INTERACTIVE"]] + 2 * [["BATCH"]]


def test_session_has_a_slot_of_its_own_and_preempts_nothing(harness):
    stage = stage_of(harness, slots=2, session_slots=1)
    for seed, name in enumerate("abc"):
        submit(stage, name, BATCH, harness.prompt(4, seed), max_tokens=50)
    assert list(step_sizes(stage)) == ["a", "b"]
    submit(stage, "session", LIVE, harness.prompt(4, 9))
    assert list(step_sizes(stage)) == ["session"] and stage.runner.stats().preemptions == 0


def test_session_does_not_wait_for_a_vocoder_that_cannot_be_preempted(harness):
    (vocoder := ToyVocoder()).keeps_slot = True
    stage = stage_of(harness, slots=1, model=vocoder, session_slots=1)
    for name, request_class in (("holder", BATCH), ("next", BATCH), ("session", LIVE)):
        submit(stage, name, request_class, Snapshot({"codes": [1]}))
        stage.step()
    assert [stage.chunks(name) for name in ("holder", "next", "session")] == [[[1]], [], [[1]]]


@pytest.mark.parametrize("request_class", [LIVE, INTERACTIVE])
@pytest.mark.parametrize("scarce", [{"slots": 3}, {"blocks": 6}])
def test_slots_and_kv_are_taken_from_the_youngest_batch_request_without_changing_its_answer(
    harness, request_class, scarce
):
    stage, prompts = stage_of(harness, **scarce), [harness.prompt(harness.block_size + 1, seed) for seed in range(4)]
    for name in range(3):
        submit(stage, str(name), BATCH, prompts[name], EndInput(), max_tokens=8)
    stage.step(3)
    submit(stage, "3", request_class, prompts[3], EndInput(), max_tokens=8)
    assert list(step_sizes(stage)) == ["3"]
    stage.drain()
    assert [stage.tokens(str(name)) for name in range(4)] == [
        harness.generate_alone(prompt, max_tokens=8) for prompt in prompts
    ]
    assert stage.runner.stats().preemptions == 1
    assert stage.finish("2").usage.computed_tokens > stage.finish("0").usage.computed_tokens


def test_many_streamed_chats_take_slots_from_batch_work_and_yield_them_to_a_short_request(harness):
    stage = stage_of(harness, slots=2)
    for seed, (name, request_class) in enumerate([("oldest", BATCH), ("batch", BATCH), ("streamed", INTERACTIVE)]):
        scheduling = submit(stage, name, request_class, harness.prompt(4, seed), max_tokens=50)
        stage.step()
    assert list(step_sizes(stage)) == ["streamed"]
    scheduling.reclassify(STANDARD)
    assert set(step_sizes(stage)) == {"oldest", "streamed"}
    submit(stage, "short", INTERACTIVE, harness.prompt(4, 9))
    assert list(step_sizes(stage)) == ["short"] and stage.runner.stats().preemptions == 2


def test_growing_turn_takes_blocks_from_an_older_batch_request(harness):
    stage = stage_of(harness, blocks=3)
    submit(stage, "batch", BATCH, harness.prompt(harness.block_size + 1), EndInput(), max_tokens=4)
    stage.step()
    submit(stage, "session", LIVE, harness.prompt(harness.block_size - 1, 1), EndInput(), max_tokens=6)
    assert [list(step_sizes(stage)) for _ in range(6)] == 6 * [["session"]]


def test_interactive_requests_leave_batch_work_its_last_slot(harness):
    stage = stage_of(harness, slots=2)
    submit(stage, "batch", BATCH, harness.prompt(4), max_tokens=50)
    stage.step()
    for seed, name in enumerate("ab", 1):
        submit(stage, name, INTERACTIVE, harness.prompt(4, seed), max_tokens=50)
    assert list(step_sizes(stage)) == ["a"] and stage.runner.stats().preemptions == 0


def test_batch_request_that_has_waited_gets_the_next_slot_before_interactive_ones(harness):
    stage = stage_of(harness, slots=1)
    submit(stage, "interactive", INTERACTIVE, harness.prompt(4))
    submit(stage, "batch", BATCH, harness.prompt(4, 1)).deadline -= 10
    assert list(step_sizes(stage)) == ["batch"]


def test_with_one_slot_batch_work_and_interactive_requests_take_turns(harness):
    stage, order = stage_of(harness, slots=1), []
    for name, request_class in (("b1", BATCH), ("b2", BATCH), ("i1", INTERACTIVE), ("i2", INTERACTIVE)):
        submit(stage, name, request_class, harness.prompt(4), EndInput(), max_tokens=1).deadline -= 10
    for _ in range(4):
        order += step_sizes(stage)
    assert order == ["b1", "i1", "b2", "i2"]


def test_waiting_batch_request_does_not_keep_a_short_one_from_a_streamed_chats_slot(harness):
    stage = stage_of(harness, slots=1)
    submit(stage, "streamed", STANDARD, harness.prompt(4), max_tokens=50)
    stage.step()
    submit(stage, "batch", BATCH, harness.prompt(4, 1)).deadline -= 10
    submit(stage, "short", INTERACTIVE, harness.prompt(4, 2))
    assert list(step_sizes(stage)) == ["short"]


def test_idle_sessions_in_every_slot_do_not_lock_requests_out(harness):
    stage = stage_of(harness, slots=1, session_slots=1)
    for seed, name in enumerate("ab"):
        submit(stage, name, LIVE, harness.prompt(4, seed), max_tokens=1)
    stage.drain()
    submit(stage, "batch", BATCH, harness.prompt(4, 2), EndInput())
    assert list(step_sizes(stage)) == ["batch"] and stage.runner.stats().preemptions == 1


def test_turn_that_needs_an_encoder_does_not_stall_a_stage_of_one_slot(harness):
    def encode_stepwise(media):
        yield
        return model.encode([media])[0]

    model = harness.decoder_stage().model
    model.has_encode_stepwise, model.encode_stepwise = True, encode_stepwise
    stage = stage_of(harness, slots=1, model=model, step_s=1e-12, session_slots=2)
    submit(stage, "a", LIVE, harness.prompt(4), EndInput())
    stage.step()
    submit(stage, "b", LIVE, TokenInputs([1, 2], context=MultiModalItem(torch.zeros(1, harness.width))), EndInput())
    stage.step(30)
    assert stage.finish("a").reason == "length" and stage.finish("b")


def test_session_keeps_its_kv_between_turns_while_batch_work_waits_or_passes_by(harness):
    stage = stage_of(harness, blocks=4)
    session = submit(stage, "session", LIVE, history := harness.prompt(2 * harness.block_size + 1), max_tokens=1)
    stage.drain()
    session.deadline -= 100
    submit(stage, "large", BATCH, harness.prompt(2 * harness.block_size, 1), EndInput())
    submit(stage, "small", BATCH, harness.prompt(4, 2), EndInput())
    stage.step(6)
    assert stage.finish("small") and not stage.tokens("large")
    stage.update("session", ReplacePrompt(TokenInputs([*history.token_ids, 1])))
    assert step_sizes(stage) == {"session": 2}


@pytest.mark.parametrize("grows", [False, True])
def test_request_that_cannot_fit_beside_an_idle_session_still_finishes(harness, monkeypatch, grows):
    stage, prompt = (
        stage_of(harness, blocks=4),
        harness.prompt(harness.block_size - 1 if grows else 2 * harness.block_size, 1),
    )
    session = submit(stage, "session", LIVE, harness.prompt(2 * harness.block_size + 1), max_tokens=1)
    stage.drain()
    submit(stage, "large", BATCH, prompt, EndInput(), max_tokens=8)
    monkeypatch.setattr(admission, "_SESSION_WAIT_S", 0)
    session.deadline = time.monotonic() + 1000
    stage.step(10)
    assert len(stage.tokens("large")) < 8
    session.deadline = time.monotonic() - 1000
    stage.drain()
    assert stage.tokens("large") == harness.generate_alone(prompt, max_tokens=8)


def test_long_answer_is_demoted_and_shares_its_steps_with_batch_work(harness):
    stage = stage_of(harness)
    submit(stage, "batch", BATCH, harness.prompt(4), max_tokens=500)
    submit(stage, "endless", INTERACTIVE, harness.prompt(4, 1), max_tokens=500)
    stage.step(140)
    assert 0 < len(stage.tokens("batch")) < 20 and set(step_sizes(stage)) == {"batch", "endless"}


def test_prompt_and_encoder_are_cut_into_steps_between_which_a_turn_is_served(harness):
    def encode_stepwise(media):
        for _ in range(3):
            yield
        return model.encode([media])[0]

    model, prompt = harness.decoder_stage().model, harness.prompt(200, image=1)
    model.has_encode_stepwise, model.encode_stepwise = True, encode_stepwise
    stage = stage_of(harness, model=model, step_s=1e-12)
    submit(stage, "batch", BATCH, prompt, EndInput())
    assert [step_sizes(stage) for _ in range(2)] == [{"batch": 1}, {"batch": 0}]
    submit(stage, "session", LIVE, harness.prompt(4, 1), EndInput(), max_tokens=1)
    assert [step_sizes(stage) for _ in range(4)] == [{"session": 4}] + 3 * [{"batch": 0}]
    assert step_sizes(stage) == {"batch": 64}
    stage.drain()
    assert stage.tokens("batch") == harness.generate_alone(prompt, max_tokens=4)
    assert (stage.slots_and_blocks(), model.encodings.alive) == ((0, 0), 0)


def test_encoder_that_fails_in_a_later_part_fails_only_its_request(harness):
    def encode_stepwise(media):
        yield
        raise ArithmeticError("as scripted")

    model = harness.decoder_stage().model
    model.has_encode_stepwise, model.encode_stepwise = True, encode_stepwise
    stage = stage_of(harness, model=model, step_s=1e-12)
    submit(stage, "bad", BATCH, TokenInputs([1, 2], context=MultiModalItem(torch.zeros(1, harness.width))), EndInput())
    submit(stage, "good", BATCH, harness.prompt(4), EndInput())
    stage.drain()
    assert (stage.finish("bad").reason, stage.finish("good").reason, stage.slots_and_blocks()) == (
        "error",
        "length",
        (0, 0),
    )
