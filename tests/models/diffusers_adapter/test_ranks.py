"""With real processes."""

from functools import cache, partial
from unittest.mock import patch

import pytest
import torch

from omnirt.parallel.mesh import ParallelConfig
from tests.support.diffusion.adapter import (
    THREE,
    asking,
    assert_same,
    classic,
    classic_pipeline,
    order_of,
    paint_on_rank,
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
def _reference(folder, tiled, **asked):
    with patch.object(classic_pipeline(folder).vae, "use_tiling", tiled):
        return classic(folder, asked)


def _hold_to_diffusers(parallel_config, requests, **diffusion_config):
    jobs = {folder: [order_of(folder, asked) for asked in some] for folder, some in requests.items()}
    first, *others = on_processes(parallel_config, partial(paint_on_rank, jobs, diffusion_config), _PRELOAD)
    for folder, some in requests.items():
        for index, asked in enumerate(some):
            assert_same(first[folder][index], _reference(folder, parallel_config.vae > 1, **asked))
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
def test_ranks_paint_what_one_process_of_diffusers_does_at_odd_lengths(tiny_pipeline, parallel_config):
    _hold_to_diffusers(parallel_config, {tiny_pipeline(name): [asking(name), asking(name, True)] for name in THREE})


@pytest.mark.slow
def test_wan_22_on_ranks_with_offload(tiny_pipeline):
    requests = {tiny_pipeline(name): [asking(name, True)] for name in ("wan-a14b", "wan-5b")}
    _hold_to_diffusers(ParallelConfig(tensor=2, ring=2, text=2), requests, offload=True)


@pytest.mark.parametrize(
    "parallel_config", [ParallelConfig(ulysses=3, vae=3), slow(ParallelConfig(ulysses=2, ring=2, vae=2))], ids=str
)
def test_tiles_over_ranks_give_diffusers_tiled_decode_and_one_row_needs_none(tiny_pipeline, parallel_config):
    """Two tiles, and one row of the denoiser: both are fewer than the ranks."""
    requests = {}
    for name in THREE:
        brief = {"num_inference_steps": 2} | ({"num_frames": 5} if name == "wan" else {})
        sizes = [(272, 80), (16, 16), *[(400, 208)] * (parallel_config.vae == 2)]
        requests[tiny_pipeline(name)] = [asking(name, width=width, height=height, **brief) for width, height in sizes]
    _hold_to_diffusers(parallel_config, requests)
