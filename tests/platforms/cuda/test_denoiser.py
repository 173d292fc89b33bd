import torch

from tests.support.diffusion.dits import assert_close, uploaded, write_dit


@torch.inference_mode()
def test_offloaded_dit_matches_diffusers_and_equals_a_resident_one(platform, tmp_path):
    dit = write_dit("h3", tmp_path)
    inputs = uploaded(dit.inputs(), platform)
    resident, offloaded = (dit.denoiser(offload=offload, platform=platform)(**inputs) for offload in (False, True))
    assert_close(offloaded, resident, tolerance=0)
    assert_close(tuple(part.cpu() for part in resident), dit.original(**dit.inputs()), 1e-4)
