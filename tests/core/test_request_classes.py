"""Live, interactive and batch requests in one stage."""

import time

import pytest
import torch

from omnirt.core import kv_cache_manager
from omnirt.core.deadline import SchedulingState
from omnirt.core.scheduler import SchedulerConfig
from omnirt.protocol.stage import (
    Append,
    EndInput,
    MultiModalItem,
    ReplacePrompt,
    RequestClass,
    SamplingParams,
    Snapshot,
    TokenInputs,
)
from omnirt.testing.driver import Driver
from omnirt.testing.probes import Vocoder
from omnirt.testing.reference import ReferencePlatform
from omnirt.testing.rig import Rig
from tests.core.test_scheduler import shares

LIVE, INTERACTIVE, STANDARD, BATCH = RequestClass


@pytest.fixture(scope="module")
def rig():
    return Rig(ReferencePlatform())


def stage_of(rig, slots=8, blocks=64, model=None, **more):
    scheduler_config = SchedulerConfig(slots, 512, min(blocks, 32) * rig.block, blocks, **more)
    return Driver(model or rig.actor().model, rig.platform, scheduler_config, rig.dtype)


def submit(stage, name, request_class, *updates, max_tokens=4):
    scheduling = SchedulingState(request_class=request_class)
    stage.runner.submit(name, SamplingParams(temperature=0, max_tokens=max_tokens), scheduling)
    stage.update(name, *(Append(update) if isinstance(update, TokenInputs) else update for update in updates))
    return scheduling


def test_each_class_has_the_steps_to_itself_until_it_is_done(rig):
    stage = stage_of(rig)
    for seed, request_class in enumerate([BATCH, INTERACTIVE, LIVE]):
        submit(stage, request_class.name, request_class, rig.prompt(4, seed), EndInput(), max_tokens=2)
    assert [list(shares(stage)) for _ in range(6)] == 2 * [["LIVE"]] + 2 * [["INTERACTIVE"]] + 2 * [["BATCH"]]


def test_session_has_a_slot_of_its_own_and_takes_nobodys(rig):
    stage = stage_of(rig, slots=2, session_slots=1)
    for seed, name in enumerate("abc"):
        submit(stage, name, BATCH, rig.prompt(4, seed), max_tokens=50)
    assert list(shares(stage)) == ["a", "b"]
    submit(stage, "call", LIVE, rig.prompt(4, 9))
    assert list(shares(stage)) == ["call"] and stage.runner.load().preemptions == 0


def test_session_does_not_wait_for_a_vocoder_that_cannot_be_preempted(rig):
    (vocoder := Vocoder()).keeps_slot = True
    stage = stage_of(rig, slots=1, model=vocoder, session_slots=1)
    for name, request_class in (("holder", BATCH), ("next", BATCH), ("call", LIVE)):
        submit(stage, name, request_class, Snapshot({"codes": [1]}))
        stage.step()
    assert [stage.chunks(name) for name in ("holder", "next", "call")] == [[[1]], [], [[1]]]


@pytest.mark.parametrize("request_class", [LIVE, INTERACTIVE])
@pytest.mark.parametrize("scarce", [{"slots": 3}, {"blocks": 6}])
def test_slots_and_kv_are_taken_from_the_youngest_batch_request_which_answers_the_same(rig, request_class, scarce):
    stage, prompts = stage_of(rig, **scarce), [rig.prompt(rig.block + 1, seed) for seed in range(4)]
    for name in range(3):
        submit(stage, str(name), BATCH, prompts[name], EndInput(), max_tokens=8)
    stage.step(3)
    submit(stage, "3", request_class, prompts[3], EndInput(), max_tokens=8)
    assert list(shares(stage)) == ["3"]
    stage.drain()
    assert [stage.tokens(str(name)) for name in range(4)] == [rig.alone(prompt, max_tokens=8) for prompt in prompts]
    assert stage.runner.load().preemptions == 1
    assert stage.finish("2").usage.computed_tokens > stage.finish("0").usage.computed_tokens


def test_many_streamed_chats_take_slots_from_batch_work_and_yield_them_to_a_short_request(rig):
    stage = stage_of(rig, slots=2)
    for seed, (name, request_class) in enumerate([("oldest", BATCH), ("batch", BATCH), ("streamed", INTERACTIVE)]):
        scheduling = submit(stage, name, request_class, rig.prompt(4, seed), max_tokens=50)
        stage.step()
    assert list(shares(stage)) == ["streamed"]
    scheduling.reclassify(STANDARD)
    assert set(shares(stage)) == {"oldest", "streamed"}
    submit(stage, "short", INTERACTIVE, rig.prompt(4, 9))
    assert list(shares(stage)) == ["short"] and stage.runner.load().preemptions == 2


def test_growing_turn_takes_blocks_from_an_older_batch_request(rig):
    stage = stage_of(rig, blocks=3)
    submit(stage, "batch", BATCH, rig.prompt(rig.block + 1), EndInput(), max_tokens=4)
    stage.step()
    submit(stage, "call", LIVE, rig.prompt(rig.block - 1, 1), EndInput(), max_tokens=6)
    assert [list(shares(stage)) for _ in range(6)] == 6 * [["call"]]


def test_interactive_requests_leave_batch_work_its_last_slot(rig):
    stage = stage_of(rig, slots=2)
    submit(stage, "batch", BATCH, rig.prompt(4), max_tokens=50)
    stage.step()
    for seed, name in enumerate("ab", 1):
        submit(stage, name, INTERACTIVE, rig.prompt(4, seed), max_tokens=50)
    assert list(shares(stage)) == ["a"] and stage.runner.load().preemptions == 0


def test_batch_request_that_has_waited_gets_the_next_slot_before_interactive_ones(rig):
    stage = stage_of(rig, slots=1)
    submit(stage, "interactive", INTERACTIVE, rig.prompt(4))
    submit(stage, "batch", BATCH, rig.prompt(4, 1)).deadline -= 10
    assert list(shares(stage)) == ["batch"]


def test_with_one_slot_batch_work_and_interactive_requests_take_turns(rig):
    stage, order = stage_of(rig, slots=1), []
    for name, request_class in (("b1", BATCH), ("b2", BATCH), ("i1", INTERACTIVE), ("i2", INTERACTIVE)):
        submit(stage, name, request_class, rig.prompt(4), EndInput(), max_tokens=1).deadline -= 10
    for _ in range(4):
        order += shares(stage)
    assert order == ["b1", "i1", "b2", "i2"]


def test_waiting_batch_request_does_not_keep_a_short_one_from_a_streamed_chats_slot(rig):
    stage = stage_of(rig, slots=1)
    submit(stage, "streamed", STANDARD, rig.prompt(4), max_tokens=50)
    stage.step()
    submit(stage, "batch", BATCH, rig.prompt(4, 1)).deadline -= 10
    submit(stage, "short", INTERACTIVE, rig.prompt(4, 2))
    assert list(shares(stage)) == ["short"]


def test_idle_sessions_in_every_slot_do_not_lock_requests_out(rig):
    stage = stage_of(rig, slots=1, session_slots=1)
    for seed, name in enumerate("ab"):
        submit(stage, name, LIVE, rig.prompt(4, seed), max_tokens=1)
    stage.drain()
    submit(stage, "batch", BATCH, rig.prompt(4, 2), EndInput())
    assert list(shares(stage)) == ["batch"] and stage.runner.load().preemptions == 1


def test_turn_that_needs_an_encoder_does_not_stall_a_stage_of_one_slot(rig):
    def encode_stepwise(media):
        yield
        return model.encode([media])[0]

    model = rig.actor().model
    model.has_encode_stepwise, model.encode_stepwise = True, encode_stepwise
    stage = stage_of(rig, slots=1, model=model, step_s=1e-12, session_slots=2)
    submit(stage, "a", LIVE, rig.prompt(4), EndInput())
    stage.step()
    submit(stage, "b", LIVE, TokenInputs([1, 2], context=MultiModalItem(torch.zeros(1, rig.width))), EndInput())
    stage.step(30)
    assert stage.finish("a").reason == "length" and stage.finish("b")


def test_session_keeps_its_kv_between_turns_while_batch_work_waits_or_passes_by(rig):
    stage = stage_of(rig, blocks=4)
    call = submit(stage, "call", LIVE, history := rig.prompt(2 * rig.block + 1), max_tokens=1)
    stage.drain()
    call.deadline -= 100
    submit(stage, "large", BATCH, rig.prompt(2 * rig.block, 1), EndInput())
    submit(stage, "small", BATCH, rig.prompt(4, 2), EndInput())
    stage.step(6)
    assert stage.finish("small") and not stage.tokens("large")
    stage.update("call", ReplacePrompt(TokenInputs([*history.token_ids, 1])))
    assert shares(stage) == {"call": 2}


@pytest.mark.parametrize("grows", [False, True])
def test_request_that_cannot_fit_beside_an_idle_session_ends_all_the_same(rig, monkeypatch, grows):
    stage, prompt = stage_of(rig, blocks=4), rig.prompt(rig.block - 1 if grows else 2 * rig.block, 1)
    call = submit(stage, "call", LIVE, rig.prompt(2 * rig.block + 1), max_tokens=1)
    stage.drain()
    submit(stage, "large", BATCH, prompt, EndInput(), max_tokens=8)
    monkeypatch.setattr(kv_cache_manager, "_SESSION_WAIT_S", 0)
    call.deadline = time.monotonic() + 1000
    stage.step(10)
    assert len(stage.tokens("large")) < 8
    call.deadline = time.monotonic() - 1000
    stage.drain()
    assert stage.tokens("large") == rig.alone(prompt, max_tokens=8)


def test_answer_that_goes_on_and_on_shares_its_steps_with_batch_work(rig):
    stage = stage_of(rig)
    submit(stage, "batch", BATCH, rig.prompt(4), max_tokens=500)
    submit(stage, "endless", INTERACTIVE, rig.prompt(4, 1), max_tokens=500)
    stage.step(140)
    assert 0 < len(stage.tokens("batch")) < 20 and set(shares(stage)) == {"batch", "endless"}


def test_prompt_and_encoder_are_cut_into_steps_between_which_a_turn_is_served(rig):
    def encode_stepwise(media):
        for _ in range(3):
            yield
        return model.encode([media])[0]

    model, prompt = rig.actor().model, rig.prompt(200, picture=1)
    model.has_encode_stepwise, model.encode_stepwise = True, encode_stepwise
    stage = stage_of(rig, model=model, step_s=1e-12)
    submit(stage, "batch", BATCH, prompt, EndInput())
    assert [shares(stage) for _ in range(2)] == [{"batch": 1}, {"batch": 0}]
    submit(stage, "call", LIVE, rig.prompt(4, 1), EndInput(), max_tokens=1)
    assert [shares(stage) for _ in range(4)] == [{"call": 4}] + 3 * [{"batch": 0}]
    assert shares(stage) == {"batch": 64}
    stage.drain()
    assert stage.tokens("batch") == rig.alone(prompt, max_tokens=4)
    assert (stage.holds(), model.encodings.alive) == ((0, 0), 0)


def test_encoder_that_fails_in_a_later_part_fails_only_its_request(rig):
    def encode_stepwise(media):
        yield
        raise ArithmeticError("as scripted")

    model = rig.actor().model
    model.has_encode_stepwise, model.encode_stepwise = True, encode_stepwise
    stage = stage_of(rig, model=model, step_s=1e-12)
    submit(stage, "bad", BATCH, TokenInputs([1, 2], context=MultiModalItem(torch.zeros(1, rig.width))), EndInput())
    submit(stage, "good", BATCH, rig.prompt(4), EndInput())
    stage.drain()
    assert (stage.finish("bad").reason, stage.finish("good").reason, stage.holds()) == ("error", "length", (0, 0))
