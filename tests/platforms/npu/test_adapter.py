import pytest
import torch

from tests.support.diffusion.adapter import MODELS, checkpoint_factory, generate, load, make_inputs, make_params

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def tiny_pipeline(tmp_path_factory):
    pytest.importorskip("diffusers")
    return checkpoint_factory(tmp_path_factory)


@pytest.mark.parametrize("name", [*MODELS, pytest.param("wan-5b", marks=pytest.mark.slow)])
def test_output_matches_the_cpu_with_and_without_tiling_and_offload(tiny_pipeline, platform, name):
    folder = tiny_pipeline(name)
    for size, diffusion_config in (({}, {}), ({"width": 288, "height": 96}, {"tiling": True, "offload": True})):
        inputs = make_inputs(folder, make_params(name, True, **size))
        result, reference = (generate(load(folder, platform=on, **diffusion_config), inputs) for on in (platform, None))
        torch.testing.assert_close(result.latents, reference.latents, atol=1e-5, rtol=0)
        assert (result.pixels.int() - reference.pixels).abs().max() <= 1


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_bfloat16_stays_near_the_cpu(tiny_pipeline, platform, name):
    folder = tiny_pipeline(name)
    inputs = make_inputs(folder, make_params(name, True))
    result, reference = (generate(load(folder, dtype=torch.bfloat16, platform=on), inputs) for on in (platform, None))
    assert (result.latents - reference.latents).norm() < 0.03 * reference.latents.norm()
