import pytest
import torch

from omnirt.models.minicpm_o.talker.model import PENALTY_WINDOW, sample_codes
from omnirt.platforms.discovery import load_platform
from omnirt.protocol.sampling import SamplingParams
from omnirt.runner.sampler import SamplerState

CODES = 40


def expected_probs(logits, params, history, cut, no_eos):
    """Each code's probability, computed naively."""
    scores = (logits / params.temperature).double()
    for code in history[-16:]:
        scores[code] *= params.repetition_penalty if scores[code] < 0 else 1 / params.repetition_penalty
    if cut:
        probs, mass = scores.softmax(0), 0.0
        for rank, code in enumerate(scores.argsort(descending=True)):
            outside = mass >= params.top_p or 0 < params.top_k <= rank or probs[code] < params.min_p * probs.max()
            if rank >= 3 and outside:
                scores[code] = -torch.inf
            mass += probs[code]
    if no_eos:
        scores[-1] = -torch.inf
    return scores.softmax(0).float()


def sampler_after(history, params):
    sampler = SamplerState(params, window=PENALTY_WINDOW)
    for code in history:
        sampler.accept(code)
    return sampler


def test_each_row_of_a_batch_follows_the_rule():
    random, rows = torch.Generator().manual_seed(0), []
    for n in range(120):
        filters = {"top_k": (25, 1, 0, 5, 99)[n % 5], "top_p": (0.85, 0.01, 1.0)[n % 3], "min_p": 0.2 * (n % 11 == 0)}
        params = SamplingParams((0.8, 2.0)[n % 2], repetition_penalty=(1.05, 1.7, 1.0, 0.8)[n % 4], **filters)
        logits = 2 * torch.randn(CODES, generator=random)
        logits[-1] += 3
        rows.append((logits, params, torch.randint(8, (n % 30,), generator=random).tolist(), n % 7 > 0, n % 13 < 6))
    logits, params, history, cut, no_eos = zip(*rows, strict=True)
    processed = torch.stack(logits)  # The processors change it in place.
    sample_codes(processed, list(map(sampler_after, history, params)), cut, no_eos, load_platform("cpu"))
    for scores, row in zip(processed, rows, strict=True):
        actual, expected = (scores / row[1].temperature).softmax(0), expected_probs(*row)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)


def test_samples_come_with_those_probabilities():
    logits, history, count = torch.linspace(-2, 2, CODES), [38, 38, 37], 3000
    settings = {"temperature": 0.8, "top_k": 6, "top_p": 0.85, "repetition_penalty": 1.05}
    samplers = [sampler_after(history, SamplingParams(seed=seed, **settings)) for seed in range(count)]
    sampled = sample_codes(
        logits.repeat(count, 1), samplers, [True] * count, [True] * count, load_platform("cpu")
    ).tokens
    expected, seen = (
        expected_probs(logits, samplers[0].params, history, True, True),
        sampled.bincount(minlength=CODES) / count,
    )
    assert torch.equal(seen > 0, expected > 0)
    torch.testing.assert_close(seen, expected, rtol=0, atol=0.025)


def test_sample_after_a_dropped_one_meets_new_random_numbers():
    sampler, sampled = sampler_after([], SamplingParams(seed=0)), set()
    for _ in range(8):
        (code,) = sample_codes(torch.zeros(1, CODES), [sampler], [False], [False], load_platform("cpu")).wait()
        sampler.skip()
        sampled.add(code)
    assert len(sampled) > 4 and not sampler.recent


@pytest.mark.parametrize("penalty", [1e-3, 1e3])
def test_extreme_penalty_still_gives_a_code(penalty):
    sampler = sampler_after([3] * 16, SamplingParams(seed=0, top_k=5, repetition_penalty=penalty))
    (code,) = sample_codes(torch.ones(1, CODES), [sampler], [True], [True], load_platform("cpu")).wait()
    assert (code == 3) == (penalty < 1)


def test_logits_that_are_not_numbers_fail_the_request():
    logits = torch.full((1, CODES), torch.nan)
    with pytest.raises(FloatingPointError):
        sample_codes(logits, [sampler_after([], SamplingParams(top_k=5))], [True], [True], load_platform("cpu")).wait()
