import inspect
from functools import partial

import pytest
import torch

from omnirt.errors import ConfigError
from omnirt.models.common.diffusion.component import Component
from omnirt.models.common.diffusion.denoiser import Denoiser
from omnirt.parallel.mesh import ParallelConfig
from omnirt.platforms.cpu.platform import CpuPlatform
from omnirt.testing.ranks import run_on_mesh
from tests.support.diffusion.dits import DIT_CONFIGS, assert_close, twice_with_cache
from tests.support.ranks import on_processes

each_class = pytest.mark.parametrize("name", DIT_CONFIGS)
PARALLEL_CONFIGS = {
    "one rank": ParallelConfig(),
    "tensor": ParallelConfig(tensor=2),
    "ulysses": ParallelConfig(ulysses=3),
    "ring": ParallelConfig(ring=2),
    "all three": ParallelConfig(tensor=2, ulysses=2, ring=2),
}


@each_class
@pytest.mark.parametrize("parallel_config", PARALLEL_CONFIGS.values(), ids=PARALLEL_CONFIGS)
def test_every_rank_matches_diffusers(dits, name, parallel_config):
    dit = dits[name]
    # With one text token, some ranks have none.
    cases = [dit.inputs(), dit.inputs(text=1, batch=2, seed=1)]

    def work(mesh):
        denoiser = dit.denoiser(mesh)
        return [denoiser(**inputs) for inputs in cases]

    assert_close(
        run_on_mesh(parallel_config, work), [[dit.original(**inputs) for inputs in cases]] * parallel_config.ranks
    )


@pytest.mark.parametrize("parallel_config", [ParallelConfig(), ParallelConfig(tensor=2, ulysses=2, ring=2)])
def test_padding_of_the_text_is_not_attended_to(dits, parallel_config):
    dit = dits["qwen"]
    masks = [[[1, 1, 1, 1, 1], [1, 0, 0, 0, 0]], [[1, 1, 1, 0, 0], [1, 1, 1, 1, 0]], [[1] * 5] * 2]
    cases = [dit.inputs(batch=2) | {"encoder_hidden_states_mask": torch.tensor(mask)} for mask in masks]

    def work(mesh):
        denoiser = dit.denoiser(mesh)
        return [denoiser(**inputs) for inputs in cases]

    assert_close(run_on_mesh(parallel_config, work)[-1], [dit.original(**inputs) for inputs in cases])


@pytest.mark.slow
@each_class
def test_parallel_offloaded_cached_processes_match_diffusers(dits, name):
    dit, inputs = dits[name], dits[name].inputs(text=3)
    inputs |= {"encoder_hidden_states_mask": torch.tensor([[1, 0, 0]])} if name == "qwen" else {}
    for output, skips in on_processes(ParallelConfig(tensor=2, ulysses=2), partial(twice_with_cache, dit, inputs)):
        assert skips == [[False, True]]
        assert_close(output, dit.original(**inputs))


def test_per_token_timesteps_are_sharded_with_the_tokens(dits):
    dit = dits["wan"]
    inputs = dit.inputs() | {"timestep": torch.arange(9.0)[None]}
    assert_close(
        run_on_mesh(ParallelConfig(ulysses=2), lambda mesh: dit.denoiser(mesh)(**inputs))[1], dit.original(**inputs)
    )


class RecordingPlatform(CpuPlatform):
    def __init__(self):
        super().__init__()
        self.seen = []

    def dense_attention(self, queries, keys, values, scale):
        self.seen.append((queries.shape[1], keys.shape[1], queries.shape[2]))
        return super().dense_attention(queries, keys, values, scale)


@pytest.mark.parametrize(
    ("name", "ranks", "queries_keys_and_heads"),
    [
        ("h3", 1, [(5, 5, 4)] + [(23, 23, 4)] * 4),
        ("h3", 2, [(5, 5, 4)] + [(23, 23, 2)] * 4),
        ("wan", 2, [(9, 9, 2), (5, 5, 4)] * 4),
        ("flux", 2, [(20, 20, 2)] * 4),
        ("qwen", 2, [(20, 20, 2)] * 4),
    ],
)
def test_all_attention_uses_the_platform_and_only_sharded_keys_are_exchanged(dits, name, ranks, queries_keys_and_heads):
    def work(mesh):
        dits[name].denoiser(mesh, platform=(platform := RecordingPlatform()))(**dits[name].inputs())
        return platform.seen

    assert run_on_mesh(ParallelConfig(ulysses=ranks), work)[0] == queries_keys_and_heads


@each_class
def test_bfloat16_error_is_comparable_to_diffusers(dits, name):
    dit = dits[name]
    inputs, exact = dit.inputs(dtype=torch.bfloat16), dit.original(**dit.inputs())[0]
    theirs = type(dit.original).from_config(dit.original.config)
    theirs.load_state_dict(dit.original.state_dict())
    fp32_modules = set(theirs._keep_in_fp32_modules or ())
    for key, weight in theirs.requires_grad_(False).named_parameters():
        weight.data = weight.data.to(torch.bfloat16 if fp32_modules.isdisjoint(key.split(".")) else torch.float32)

    def work(mesh):
        denoiser = dit.denoiser(mesh, torch.bfloat16)
        return denoiser(**inputs)[0], {key: weight.dtype for key, weight in denoiser.named_parameters()}

    ours, dtypes = run_on_mesh(ParallelConfig(tensor=2, ulysses=2), work)[0]
    assert dtypes == {key: weight.dtype for key, weight in theirs.named_parameters()}
    assert (ours - exact).norm() < 1.5 * (theirs(**inputs)[0] - exact).norm()


def test_denoiser_exposes_the_dits_config_dtype_and_signature(dits):
    dit = dits["h3"]
    denoiser = dit.denoiser(dtype=torch.bfloat16, offload=True)
    assert (denoiser.config.num_layers, denoiser.dtype, denoiser.device.type) == (4, torch.bfloat16, "cpu")
    assert inspect.signature(denoiser.forward) == inspect.signature(dit.original.forward)


def test_unsupported_parallel_degrees_are_rejected_with_the_reason(dits):
    checkpoint = dits["wan"].component().checkpoint
    with pytest.raises(ConfigError, match="WanTransformer3DModel has no tensor-parallel plan"):
        Denoiser.check(Component(checkpoint, "wan"), ParallelConfig(tensor=2))
    with pytest.raises(ConfigError, match="has no plan for it"):
        Denoiser.check(
            Component(checkpoint, "wan", adapt=lambda dit: setattr(dit, "_cp_plan", None)), ParallelConfig(ring=2)
        )
    for name in DIT_CONFIGS:
        with pytest.raises(ConfigError, match=rf"4 attention heads of the {name} .* cannot be split over 8 ranks"):
            Denoiser.check(dits[name].component(), ParallelConfig(tensor=8))
