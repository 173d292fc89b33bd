from collections import Counter

import pytest
import torch

from omnirt.platforms.discovery import load_platform
from omnirt.protocol.sampling import SamplingParams
from omnirt.runner.sampler import (
    PenalizeToken,
    SamplerState,
    SuppressEos,
    SuppressTokens,
    count_recent,
    divide_recent,
    gather_logprobs,
    sample_tokens,
)
from omnirt.testing.reference import ReferencePlatform

PLATFORM = ReferencePlatform()
SHARES = {3: 0.4, 300: 0.3, 301: 0.2, 699: 0.1}  # in different groups, and in the ragged last one


def logits_of(shares, size=700):
    logits = torch.full([size], -torch.inf)
    logits[list(shares)] = torch.tensor(list(shares.values())).log()
    return logits


@pytest.fixture(params=[PLATFORM, load_platform("cpu")], ids=["reference", "cpu"])
def frequencies(request):
    def measure(logits, count=4000, **params):
        samplers = [SamplerState(SamplingParams(seed=seed, **params)) for seed in range(count)]
        tokens = sample_tokens(logits.repeat(count, 1), samplers, request.param).wait()
        return {token: n / count for token, n in Counter(tokens).items()}

    return measure


@pytest.mark.parametrize(
    ("params", "weights"),
    [
        ({}, SHARES),
        ({"temperature": 0.5}, {3: 16, 300: 9, 301: 4, 699: 1}),
        ({"temperature": 0}, {3: 1}),
        ({"top_k": 2}, {3: 4, 300: 3}),
        ({"top_k": 5000}, SHARES),
        ({"top_p": 0.75}, {3: 4, 300: 3, 301: 2}),
        ({"top_p": 0.01}, {3: 1}),
        ({"top_k": 2, "top_p": 0.5}, {3: 1}),
        ({"min_p": 0.6}, {3: 4, 300: 3}),
        ({"logit_bias": {3: -100.0}}, {300: 3, 301: 2, 699: 1}),
    ],
)
def test_samples_follow_the_distribution_requested(frequencies, params, weights):
    expected = {token: weight / sum(weights.values()) for token, weight in weights.items()}
    assert frequencies(logits_of(SHARES), **params) == pytest.approx(expected, abs=0.025)


def test_nucleus_wider_than_the_shortlist_is_kept_whole(frequencies):
    sampled = frequencies(-1e-5 * torch.arange(600.0), top_p=0.5)
    assert set(sampled) == set(range(300))


def test_penalties_count_the_reply_and_repetition_also_the_prompt():
    sampler = SamplerState(SamplingParams(repetition_penalty=2, presence_penalty=0.5, frequency_penalty=0.25))
    sampler.add_prompt([0, 1])
    for token in (2, 2, 3):
        sampler.accept(token)
    logits = torch.tensor([4.0, -4, 4, 4, 4])
    sampler.penalize(logits, PLATFORM)
    assert logits.tolist() == [2, -8, 1, 1.25, 4]


def test_sample_repeats_until_accepted_and_streams_differ():
    sampler = SamplerState(SamplingParams(seed=-7))

    def once(stream=0):
        return sample_tokens(torch.zeros(1, 50_000), [sampler], PLATFORM, stream).wait()

    first = once()
    assert once() == first != once(stream=1)
    sampler.accept(first[0])
    assert once() != first


def test_requests_without_a_seed_differ():
    samplers = [SamplerState(SamplingParams()) for _ in range(8)]
    assert len(set(sample_tokens(torch.zeros(8, 50_000), samplers, PLATFORM).wait())) > 1


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_numbers_are_an_error(temperature):
    with pytest.raises(FloatingPointError):
        sample_tokens(torch.tensor([[0, torch.nan]]), [SamplerState(SamplingParams(temperature))], PLATFORM).wait()


def test_logprobs_list_the_likeliest_alternatives():
    entry = gather_logprobs(torch.tensor([-3.0, -1, -2]), torch.tensor([0]), 2, PLATFORM)()
    assert (entry.token_id, entry.logprob, entry.alternatives) == (0, -3, [(1, -1), (2, -2)])


def test_processors_replace_the_standard_penalties_and_run_in_order():
    sampler = SamplerState(SamplingParams(0, repetition_penalty=2, logit_bias={0: 100.0}), window=2)
    for token in (0, 1, 2):
        sampler.accept(token)
    logits = torch.tensor([[4.0, -4, 4, 9, -3, 8]])
    processors = [SuppressTokens([3, 99], 6, PLATFORM), divide_recent, PenalizeToken(4, 2), SuppressEos(5, [True])]
    assert sample_tokens(logits, [sampler], PLATFORM, processors=processors).wait() == [0]
    assert logits.tolist() == [[4, -2, 2, -torch.inf, -6, -torch.inf]]


def test_raw_sample_ignores_the_requests_cuts_and_temperature():
    def sample(options, **params):
        samplers = [SamplerState(SamplingParams(seed=seed, **params)) for seed in range(50)]
        return sample_tokens(logits_of(SHARES).repeat(50, 1), samplers, PLATFORM, **options).wait()

    raw = sample({"truncate": False, "temperature": 1.0}, temperature=0.1, top_k=1, min_p=0.9)
    assert raw == sample({}) and set(raw) == set(SHARES)


def test_skipped_token_changes_the_random_numbers_but_is_not_recent():
    sampler = SamplerState(SamplingParams(seed=0), window=3)
    sampler.accept(7)
    noise = sampler.gumbel_noise(4, 0).tolist()
    sampler.skip()
    assert sampler.gumbel_noise(4, 0).tolist() != noise
    assert count_recent(torch.tensor([7, 0]), [sampler] * 2, PLATFORM).tolist() == [1, 0]
