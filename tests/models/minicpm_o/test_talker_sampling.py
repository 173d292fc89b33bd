from unittest import mock

import pytest
import torch

from omnirt.models.minicpm_o import talker_sampling
from omnirt.models.minicpm_o.talker_sampling import Chooser, choose
from omnirt.platforms.discovery import load_platform
from omnirt.protocol.stage import SamplingParams

CODES = 40


def plainly(logits, params, spoken, filtered, barred):
    """The chance of each code."""
    scores = (logits / params.temperature).double()
    for code in spoken[-16:]:
        scores[code] *= params.repetition_penalty if scores[code] < 0 else 1 / params.repetition_penalty
    if filtered:
        chances, mass = scores.softmax(0), 0.0
        for rank, code in enumerate(scores.argsort(descending=True)):
            outside = mass >= params.top_p or 0 < params.top_k <= rank or chances[code] < params.min_p * chances.max()
            if rank >= 3 and outside:
                scores[code] = -torch.inf
            mass += chances[code]
    if barred:
        scores[-1] = -torch.inf
    return scores.softmax(0).float()


def chooser_after(spoken, params):
    chooser = Chooser(params)
    for code in spoken:
        chooser.accept(code)
    return chooser


def test_each_row_of_a_batch_follows_the_rule():
    random, rows = torch.Generator().manual_seed(0), []
    for n in range(120):
        filters = {"top_k": (25, 1, 0, 5, 99)[n % 5], "top_p": (0.85, 0.01, 1.0)[n % 3], "min_p": 0.2 * (n % 11 == 0)}
        params = SamplingParams((0.8, 2.0)[n % 2], repetition_penalty=(1.05, 1.7, 1.0, 0.8)[n % 4], **filters)
        logits = 2 * torch.randn(CODES, generator=random)
        logits[-1] += 3
        rows.append((logits, params, torch.randint(8, (n % 30,), generator=random).tolist(), n % 7 > 0, n % 13 < 6))
    logits, params, spoken, filtered, barred = zip(*rows, strict=True)
    with mock.patch.object(talker_sampling, "draw", lambda logits, *_: logits):
        given = choose(
            torch.stack(logits), list(map(chooser_after, spoken, params)), filtered, barred, load_platform("cpu")
        )
    for scores, row in zip(given, rows, strict=True):
        actual, expected = (scores / row[1].temperature).softmax(0), plainly(*row)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)


def test_draws_come_with_those_chances():
    logits, spoken, count = torch.linspace(-2, 2, CODES), [38, 38, 37], 3000
    settings = {"temperature": 0.8, "top_k": 6, "top_p": 0.85, "repetition_penalty": 1.05}
    choosers = [chooser_after(spoken, SamplingParams(seed=seed, **settings)) for seed in range(count)]
    drawn = choose(logits.repeat(count, 1), choosers, [True] * count, [True] * count, load_platform("cpu")).tokens
    expected, seen = plainly(logits, choosers[0].params, spoken, True, True), drawn.bincount(minlength=CODES) / count
    assert torch.equal(seen > 0, expected > 0)
    torch.testing.assert_close(seen, expected, rtol=0, atol=0.025)


def test_draw_after_a_dropped_one_meets_new_random_numbers():
    chooser, drawn = Chooser(SamplingParams(seed=0)), set()
    for _ in range(8):
        (code,) = choose(torch.zeros(1, CODES), [chooser], [False], [False], load_platform("cpu")).wait()
        chooser.discard(code)
        drawn.add(code)
    assert len(drawn) > 4 and not chooser.recent


@pytest.mark.parametrize("penalty", [1e-3, 1e3])
def test_extreme_penalty_still_gives_a_code(penalty):
    chooser = chooser_after([3] * 16, SamplingParams(seed=0, top_k=5, repetition_penalty=penalty))
    (code,) = choose(torch.ones(1, CODES), [chooser], [True], [True], load_platform("cpu")).wait()
    assert (code == 3) == (penalty < 1)


def test_logits_that_are_not_numbers_fail_the_request():
    logits = torch.full((1, CODES), torch.nan)
    with pytest.raises(FloatingPointError):
        choose(logits, [Chooser(SamplingParams(top_k=5))], [True], [True], load_platform("cpu")).wait()
