import copy

import pytest

from omnirt.models.common.diffusion.first_block_cache import FirstBlockCache
from omnirt.parallel.mesh import ParallelConfig
from omnirt.testing.ranks import run_on_mesh
from tests.support.diffusion.dits import DIT_CONFIGS, assert_close

DRIFTS = [0, 0.002, 0.004, 0.006, 0.5, 0.502]


def drifting(dit, drift, seed=0):
    inputs = dit.inputs(seed=seed)
    return inputs | {"hidden_states": inputs["hidden_states"] + drift * dit.inputs(seed=9)["hidden_states"]}


def denoise(denoiser, cache, steps):
    outputs = []
    for branches in steps:
        with denoiser.step(cache):
            outputs += [denoiser(**inputs) for inputs in branches]
    return outputs


@pytest.mark.parametrize("name", DIT_CONFIGS)
def test_parallel_ranks_skip_the_same_steps_and_match_one_rank(dits, name):
    dit = dits[name]
    steps = [[drifting(dit, drift)] for drift in DRIFTS]

    def work(mesh):
        return denoise(dit.denoiser(mesh), cache := FirstBlockCache(warmup_steps=1), steps), cache.skips

    ((alone, skips),) = run_on_mesh(ParallelConfig(), work)
    assert skips == [[False, True, False, True, False, True]]
    for output, [inputs], skipped in zip(alone, steps, skips[0], strict=True):
        error = (output[0] - dit.original(**inputs)[0]).abs().max()
        assert 1e-5 < error < 0.05 if skipped else error < 1e-5
    for outputs, own in run_on_mesh(ParallelConfig(tensor=2, ring=2), work):
        assert own == skips
        assert_close(outputs, alone)


@pytest.mark.parametrize("name", ["flux", "wan"])
def test_cache_matches_diffusers_first_block_cache(dits, name):
    from diffusers import FirstBlockCacheConfig

    dit, theirs = dits[name], copy.deepcopy(dits[name].original)
    steps, cache = (
        [[drifting(dit, drift)] for drift in DRIFTS],
        FirstBlockCache(warmup_steps=0, max_consecutive_skips=99),
    )
    theirs.enable_cache(FirstBlockCacheConfig(cache.threshold))
    with theirs.cache_context("cond"):
        assert_close(denoise(dit.denoiser(), cache, steps), [theirs(**inputs) for [inputs] in steps])
    assert cache.skips == [[False, True, True, True, False, True]]


def test_by_default_four_steps_warm_up_and_no_two_in_a_row_are_skipped(dits):
    denoise(dits["wan"].denoiser(), cache := FirstBlockCache(), [[dits["wan"].inputs()]] * 8)
    assert cache.skips == [[False] * 4 + [True, False] * 2]


@pytest.mark.parametrize(("threshold", "skipped"), [(0.6, True), (0.15, False)])
def test_ranks_agree_even_when_their_local_tokens_would_not(dits, threshold, skipped):
    dit = dits["wan"]
    first, second = dit.inputs(), dit.inputs()
    second["hidden_states"][:, :, 2] *= -1  # The last frame is the last rank's.

    def work(mesh):
        denoiser, added = dit.denoiser(mesh), []
        block = denoiser.blocks[0]
        block.norm1.register_forward_pre_hook(lambda _, args: added.append(-args[0]))
        block.register_forward_hook(lambda *call: added.append(added.pop() + call[-1]))
        denoise(denoiser, cache := FirstBlockCache(threshold, warmup_steps=1), [[first], [second]])
        return float((added[1] - added[0]).abs().sum() / added[0].abs().sum()), cache.skips

    changes, skips = zip(*run_on_mesh(ParallelConfig(ulysses=3), work), strict=True)
    assert min(changes) < threshold < max(changes)
    assert skips == ([[False, skipped]],) * 3


def test_requests_and_guidance_branches_keep_their_own_state(dits):
    dit, denoiser = dits["qwen"], dits["qwen"].denoiser()
    caches, mixed = [FirstBlockCache(warmup_steps=1), FirstBlockCache(warmup_steps=1)], [[], []]
    for drift in DRIFTS:
        for request, cache in enumerate(caches):
            mixed[request] += denoise(denoiser, cache, [[drifting(dit, drift, 2 * request + nth) for nth in (0, 1)]])
        assert_close(denoiser(**drifting(dit, drift)), dit.original(**drifting(dit, drift)))  # one without a cache
    for seed in range(4):
        alone = denoise(
            denoiser, cache := FirstBlockCache(warmup_steps=1), [[drifting(dit, drift, seed)] for drift in DRIFTS]
        )
        assert any(cache.skips[0])
        assert_close(mixed[seed // 2][seed % 2 :: 2], alone, tolerance=0)
