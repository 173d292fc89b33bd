"""The adapter on several ranks, as real processes."""

from functools import cache, partial
from unittest.mock import patch

import pytest
import torch

from omnirt.parallel.mesh import ParallelConfig
from tests.support.diffusion.adapter import (
    MODELS,
    assert_same,
    classic_pipeline,
    generate_on_rank,
    make_inputs,
    make_params,
    run_diffusers,
)
from tests.support.ranks import on_processes

_PRELOAD = (
    "omnirt.models.diffusers_adapter.pipeline",
    *(f"diffusers.models.transformers.transformer_{name}" for name in ("flux", "qwenimage", "wan")),
    *(f"transformers.models.{name}.modeling_{name}" for name in ("clip", "t5", "umt5", "qwen2_5_vl")),
    "diffusers.schedulers.scheduling_unipc_multistep",
    "transformers.conversion_mapping",
)
slow = partial(pytest.param, marks=pytest.mark.slow)


@cache
def _reference(folder, tiled, **params):
    with patch.object(classic_pipeline(folder).vae, "use_tiling", tiled):
        return run_diffusers(folder, params)


def _assert_matches_diffusers(parallel_config, requests, **diffusion_config):
    jobs = {folder: [make_inputs(folder, params) for params in cases] for folder, cases in requests.items()}
    first, *others = on_processes(parallel_config, partial(generate_on_rank, jobs, diffusion_config), _PRELOAD)
    for folder, cases in requests.items():
        for index, params in enumerate(cases):
            assert_same(first[folder][index], _reference(folder, parallel_config.vae > 1, **params))
            for rank in others:
                assert torch.equal(rank[folder][index].latents, first[folder][index].latents)
                assert rank[folder][index].pixels is None


@pytest.mark.parametrize(
    "parallel_config",
    [
        ParallelConfig(ulysses=2),
        ParallelConfig(ring=2),
        ParallelConfig(ulysses=2, ring=2),
        ParallelConfig(tensor=2, text=2),
        slow(ParallelConfig(ulysses=3)),
        slow(ParallelConfig(ring=4, text=2)),
        slow(ParallelConfig(tensor=2, ulysses=2, text=4)),
        slow(ParallelConfig(ulysses=8, text=8)),
    ],
    ids=str,
)
def test_parallel_output_matches_diffusers_at_odd_lengths(tiny_pipeline, parallel_config):
    _assert_matches_diffusers(
        parallel_config, {tiny_pipeline(name): [make_params(name), make_params(name, True)] for name in MODELS}
    )


@pytest.mark.slow
def test_parallel_offloaded_wan_22_matches_diffusers(tiny_pipeline):
    requests = {tiny_pipeline(name): [make_params(name, True)] for name in ("wan-a14b", "wan-5b")}
    _assert_matches_diffusers(ParallelConfig(tensor=2, ring=2, text=2), requests, offload=True)


@pytest.mark.parametrize(
    "parallel_config", [ParallelConfig(ulysses=3, vae=3), slow(ParallelConfig(ulysses=2, ring=2, vae=2))], ids=str
)
def test_parallel_vae_matches_diffusers_tiled_decode_with_more_ranks_than_work(tiny_pipeline, parallel_config):
    """One request has two tiles and another has one latent token: both fewer than the ranks."""
    requests = {}
    for name in MODELS:
        short = {"num_inference_steps": 2} | ({"num_frames": 5} if name == "wan" else {})
        sizes = [(272, 80), (16, 16), *[(400, 208)] * (parallel_config.vae == 2)]
        requests[tiny_pipeline(name)] = [
            make_params(name, width=width, height=height, **short) for width, height in sizes
        ]
    _assert_matches_diffusers(parallel_config, requests)
