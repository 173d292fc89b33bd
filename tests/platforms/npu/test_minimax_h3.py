import pytest
import torch

from omnirt.models.minimax_h3.tiny import write_minimax_h3
from omnirt.parallel.mesh import ParallelConfig
from omnirt.pipelines.diffusion import DiffusionConfig
from omnirt.testing.ranks import run_on_mesh

pytest.importorskip("diffusers")


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.slow)])
def test_parallel_ref2va_matches_diffusers_on_the_cpu(platform, tmp_path, dtype):
    from tests.support.diffusion import h3_reference as h3

    folder, inputs = write_minimax_h3(tmp_path), h3.reference_inputs(width=64, height=32)
    diffusion_config = DiffusionConfig(
        ParallelConfig(ulysses=2, text=2, vae=2), offload=True, precompute=True, task="ref2va"
    )

    def work(mesh):
        return h3.run_omnirt(h3.load(folder, diffusion_config, mesh, platform, dtype), inputs)

    result, other = run_on_mesh(diffusion_config.parallel_config, work)
    expected, within = h3.run_diffusers(folder, inputs), {torch.bfloat16: 0.01, torch.float32: 1e-5}[dtype]
    assert torch.equal(result.video, other.video)
    for name in ("video", "audio", "waveform"):
        assert (getattr(result, name) - getattr(expected, name)).abs().mean() < within, name
    assert (result.frames - expected.frames).abs().mean() < 0.3 + 100 * within
