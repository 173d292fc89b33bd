import math
from collections import Counter

import pytest
import torch

from omnirt.models.cosyvoice3.config import RepetitionSampling
from omnirt.models.cosyvoice3.sampling import Chooser, choose
from omnirt.platforms.discovery import load_platform
from omnirt.protocol.stage import SamplingParams

RULE = RepetitionSampling(top_p=0.8, top_k=25, win_size=10, tau_r=0.1)
PEAKED = [0.5, 0.25, 0.1, 0.06, 0.05, 0.04]
FLAT = [0.995**n for n in range(60)]  # Its 25 likeliest hold under half of the mass.


def by_the_rule(shares, history):
    """How likely each token is."""
    shares, kept = [share / sum(shares) for share in shares], {}
    for token in sorted(range(len(shares)), key=lambda token: -shares[token]):
        if sum(kept.values()) < 0.8 and len(kept) < 25:
            kept[token] = shares[token]
    likelihood = Counter()
    for token, share in kept.items():
        drawn = share / sum(kept.values())
        if token not in history[-10:]:
            likelihood[token] += drawn
            continue
        for other in set(range(len(shares))) - {token}:
            likelihood[other] += drawn * shares[other] / (1 - shares[token])
    return likelihood


def draws(shares, history, seeds, **changes):
    choosers = [Chooser(SamplingParams(**{"top_k": 25, "top_p": 0.8, "seed": n, **changes}), RULE) for n in seeds]
    for chooser in choosers:
        for token in history:
            chooser.accept(token)
    return choose(torch.tensor(shares).log().repeat(len(choosers), 1), choosers, RULE, load_platform("cpu")).wait()


@pytest.mark.parametrize(
    ("shares", "history"),
    [
        (PEAKED, []),
        (FLAT, []),
        (PEAKED, [0, 1]),
        (PEAKED, [0] + [5] * 9),
        (PEAKED, [0] + [5] * 10),
        (FLAT[::-1], [59, 50]),
    ],
    ids=["top-p", "top-k", "repeats", "tenth from last", "eleventh from last", "repeats in a wide nucleus"],
)
def test_draws_follow_the_rule(shares, history):
    count, expected = 1500, by_the_rule(shares, history)
    drawn = Counter(draws(shares, history, range(count)))
    assert {token for token, share in expected.items() if share > 0.01} <= drawn.keys() <= expected.keys()
    for token, share in expected.items():
        assert abs(drawn[token] - count * share) < 1 + 4 * math.sqrt(count * share * (1 - share))


def test_draw_does_not_depend_on_neighbours():
    together = draws(FLAT, [0, 1, 2], range(20))
    assert together == [draws(FLAT, [0, 1, 2], [seed])[0] for seed in range(20)] and len(set(together)) > 5


@pytest.mark.parametrize(
    ("changes", "tokens"),
    [
        ({"top_k": 2}, {0, 1}),
        ({"top_k": 0, "top_p": 1.0}, set(range(6))),
        ({"temperature": 0.5}, {0, 1}),
        ({"temperature": 0.0}, {0}),
        ({"min_p": 0.3}, {0, 1}),
        ({"logit_bias": {4: 50.0}}, {4}),
    ],
)
def test_settings_are_honoured(changes, tokens):
    assert set(draws(PEAKED, [], range(200), **changes)) == tokens


def test_logits_that_are_not_numbers_are_an_error():
    with pytest.raises(FloatingPointError):
        draws([math.nan] * 30, [], [0])
