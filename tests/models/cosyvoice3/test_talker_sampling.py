import math
from collections import Counter

import pytest
import torch

from omnirt.models.cosyvoice3.config import RasConfig
from omnirt.models.cosyvoice3.talker.model import sample_repetition_aware
from omnirt.platforms.discovery import load_platform
from omnirt.protocol.sampling import SamplingParams
from omnirt.runner.sampler import SamplerState

RULE = RasConfig(top_p=0.8, top_k=25, win_size=10, tau_r=0.1)
PEAKED = [0.5, 0.25, 0.1, 0.06, 0.05, 0.04]
FLAT = [0.995**n for n in range(60)]  # Its 25 likeliest hold under half of the mass.


def expected_probs(shares, history):
    """Each token's probability, computed naively."""
    shares, nucleus = [share / sum(shares) for share in shares], {}
    for token in sorted(range(len(shares)), key=lambda token: -shares[token]):
        if sum(nucleus.values()) < 0.8 and len(nucleus) < 25:
            nucleus[token] = shares[token]
    likelihood = Counter()
    for token, share in nucleus.items():
        sampled = share / sum(nucleus.values())
        if token not in history[-10:]:
            likelihood[token] += sampled
            continue
        for other in set(range(len(shares))) - {token}:
            likelihood[other] += sampled * shares[other] / (1 - shares[token])
    return likelihood


def sample(shares, history, seeds, **changes):
    settings = {"top_k": 25, "top_p": 0.8, **changes}
    samplers = [SamplerState(SamplingParams(**settings, seed=seed), window=RULE.win_size) for seed in seeds]
    for sampler in samplers:
        for token in history:
            sampler.accept(token)
    return sample_repetition_aware(
        torch.tensor(shares).log().repeat(len(samplers), 1), samplers, RULE, load_platform("cpu")
    ).wait()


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
def test_samples_follow_the_rule(shares, history):
    count, expected = 1500, expected_probs(shares, history)
    sampled = Counter(sample(shares, history, range(count)))
    assert {token for token, share in expected.items() if share > 0.01} <= sampled.keys() <= expected.keys()
    for token, share in expected.items():
        assert abs(sampled[token] - count * share) < 1 + 4 * math.sqrt(count * share * (1 - share))


def test_sample_does_not_depend_on_neighbours():
    together = sample(FLAT, [0, 1, 2], range(20))
    assert together == [sample(FLAT, [0, 1, 2], [seed])[0] for seed in range(20)] and len(set(together)) > 5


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
def test_settings_are_applied(changes, tokens):
    assert set(sample(PEAKED, [], range(200), **changes)) == tokens


def test_logits_that_are_not_numbers_are_an_error():
    with pytest.raises(FloatingPointError):
        sample([math.nan] * 30, [], [0])
