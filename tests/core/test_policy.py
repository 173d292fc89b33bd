from collections import Counter

import pytest

from omnirt.core.deadline import SchedulingState
from omnirt.core.policy import PriorityLevel, SchedulingPolicy, TokenBudget
from omnirt.protocol.stage import RequestClass

LIVE, INTERACTIVE, STANDARD, BATCH = RequestClass


def seconds_by_stage(classes, step_s, steps=4000):
    """Each stage has one request that always wants another step."""
    policy, now, used = SchedulingPolicy(), 0, Counter()
    states = [SchedulingState(now, request_class, policy) for request_class in classes]
    for _ in range(steps):
        stage = policy.order_stages({stage: state.priority(now) for stage, state in enumerate(states)})[0]
        now += step_s[stage]
        used[stage] += step_s[stage]
        states[stage].record_step(now)
        policy.record_step(stage, step_s[stage], {state.base_level for state in states})
    return [used[stage] / now for stage in range(len(states))]


def test_stages_of_one_class_share_time_not_turns():
    assert seconds_by_stage([BATCH, BATCH], [0.01, 0.1]) == pytest.approx([0.5, 0.5], abs=0.05)


@pytest.mark.parametrize("classes", [(LIVE, BATCH), (INTERACTIVE, BATCH), (LIVE, INTERACTIVE), (STANDARD, BATCH)])
def test_class_that_would_wait_forever_gets_a_tenth_of_the_time(classes):
    assert seconds_by_stage(classes, [0.05, 0.05]) == pytest.approx([0.9, 0.1], abs=0.01)


def test_long_session_turn_is_not_starved_by_short_requests():
    policy = SchedulingPolicy()
    for _ in range(50):
        policy.served_levels.add(PriorityLevel.INTERACTIVE)
        policy.record_step(0, 0.05, {PriorityLevel.INTERACTIVE, PriorityLevel.BUFFERED})
    assert policy.promotions[PriorityLevel.BUFFERED] < PriorityLevel.INTERACTIVE


def test_turn_of_a_few_seconds_is_never_interrupted():
    assert seconds_by_stage([BATCH, LIVE], [0.05, 0.05], steps=150) == [0, pytest.approx(1)]


def test_turn_goes_before_a_short_request_only_while_its_audio_is_about_to_run_out():
    turn, short = SchedulingState(0, LIVE), SchedulingState(0, INTERACTIVE)
    turn.record_audio(5, now=100)
    assert turn.level(104) < short.level(104) == short.level(100) < turn.level(100) < PriorityLevel.BATCH


@pytest.mark.parametrize(("fixed_s", "token_s", "tokens"), [(0, 0.0005, 100), (0, 0.01, 32), (0.1, 0.002, 256)])
def test_step_holds_as_many_tokens_as_fit_its_time_or_pay_for_reading_the_weights(fixed_s, token_s, tokens):
    budget = TokenBudget(0.05)
    budget.record(1, fixed_s + token_s)
    for _ in range(50):
        budget.record(budget.tokens, fixed_s + budget.tokens * token_s)
    assert budget.tokens == pytest.approx(tokens, abs=3)
