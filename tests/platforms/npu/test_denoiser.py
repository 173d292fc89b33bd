import pytest
import torch

from omnirt.models.common.diffusion.first_block_cache import FirstBlockCache
from omnirt.parallel.mesh import ParallelConfig
from omnirt.testing.emulation import npu
from omnirt.testing.ranks import run_on_mesh
from tests.support.diffusion.dits import assert_close, uploaded, write_dit


@pytest.mark.slow
@pytest.mark.parametrize("name", ["h3", "flux", "wan"])
def test_parallel_offloaded_cached_dit_matches_diffusers(name, platform, tmp_path):
    dit = write_dit(name, tmp_path)

    def work(mesh):
        denoiser, cache = dit.denoiser(mesh, offload=True, platform=platform), FirstBlockCache(warmup_steps=1)
        for _ in range(2):
            with denoiser.step(cache):
                output = denoiser(**uploaded(dit.inputs(), platform))
        return tuple(part.cpu() for part in output), cache.skips

    output, skips = run_on_mesh(ParallelConfig(tensor=2, ring=2), work)[-1]
    assert skips == [[False, True]]
    assert_close(output, dit.original(**dit.inputs()), 1e-4)


@torch.inference_mode()
def test_offload_changes_no_bit_and_keeps_at_most_two_layers_on_the_device(platform, tmp_path):
    dit, dtype = write_dit("h3", tmp_path), torch.bfloat16
    inputs = uploaded(dit.inputs(dtype=dtype), platform)
    resident, offloaded = (dit.denoiser(None, dtype, offload, platform) for offload in (False, True))
    layer = sum(weight.numel() * 2 for weight in dit.original.transformer_blocks[0].parameters())
    npu.waits.clear()
    assert_close(*([part.cpu() for part in each(**inputs)] for each in (offloaded, resident)), tolerance=0)
    assert not npu.waits["upload"]
    if npu.installed():  # A real allocator rounds sizes up.
        peaks = [platform.peak_memory(lambda each=each: each(**inputs)) for each in (resident, offloaded)]
        assert layer < peaks[1] - peaks[0] <= 2 * layer
    before = torch.npu.memory_allocated()
    offloaded.transformer_blocks[1].ff.register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        offloaded(**inputs)
    assert torch.npu.memory_allocated() <= before
