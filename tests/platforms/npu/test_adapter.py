import pytest
import torch

from tests.support.diffusion.adapter import THREE, asking, load, order_of, painted, writing_once

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tiny_pipeline(tmp_path_factory):
    pytest.importorskip("diffusers")
    return writing_once(tmp_path_factory)


@pytest.mark.parametrize("name", [*THREE, "wan-5b"])
def test_it_paints_what_the_cpu_does_whole_and_in_tiles_with_offload(tiny_pipeline, platform, name):
    folder = tiny_pipeline(name)
    for size, diffusion_config in (({}, {}), ({"width": 288, "height": 96}, {"tiling": True, "offload": True})):
        order = order_of(folder, asking(name, True, **size))
        picture, reference = (painted(load(folder, platform=on, **diffusion_config), order) for on in (platform, None))
        torch.testing.assert_close(picture.latents, reference.latents, atol=1e-5, rtol=0)
        assert (picture.pixels.int() - reference.pixels).abs().max() <= 1


@pytest.mark.parametrize("name", THREE)
def test_bfloat16_stays_near_the_cpu(tiny_pipeline, platform, name):
    folder = tiny_pipeline(name)
    order = order_of(folder, asking(name, True))
    picture, reference = (painted(load(folder, dtype=torch.bfloat16, platform=on), order) for on in (platform, None))
    assert (picture.latents - reference.latents).norm() < 0.03 * reference.latents.norm()
