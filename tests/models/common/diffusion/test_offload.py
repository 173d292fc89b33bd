import threading
import weakref

import psutil
import pytest
import torch

from omnirt.models.common.diffusion.first_block_cache import FirstBlockCache
from omnirt.parallel.mesh import ParallelConfig
from omnirt.platforms.cpu.platform import CpuPlatform
from omnirt.testing.ranks import run_on_mesh
from tests.support.diffusion.dits import DIT_CONFIGS, MODULATION, assert_close


class PrefetchRecorder(CpuPlatform):
    """Records how many earlier prefetches are still alive when each one starts."""

    def __init__(self):
        super().__init__()
        self.sources, self.copies, self.alive_before = [], [], []

    def prefetch(self, *tensors):
        self.alive_before.append(self.alive)
        copies = super().prefetch(*tensors)()
        self._copier.submit(int).result()  # Wait until the copy thread has dropped its references.
        self.sources += tensors
        self.copies.append([weakref.ref(copy.untyped_storage()) for copy in copies])
        return lambda: copies

    @property
    def alive(self):
        return sum(any(copy() is not None for copy in fetch) for fetch in self.copies)


@pytest.mark.parametrize("name", DIT_CONFIGS)
@pytest.mark.parametrize(
    ("dtype", "parallel_config"),
    [(torch.bfloat16, ParallelConfig()), (torch.float32, ParallelConfig(tensor=2, ulysses=2))],
    ids=["1", "4"],
)
def test_offload_changes_no_bit(dits, name, dtype, parallel_config):
    inputs = dits[name].inputs(dtype=dtype)

    def work(mesh):
        resident, offloaded = (dits[name].denoiser(mesh, dtype, offload) for offload in (False, True))
        assert_close([offloaded(**inputs), offloaded(**inputs)], [resident(**inputs)] * 2, tolerance=0)

    run_on_mesh(parallel_config, work)


def test_next_layer_is_prefetched_and_at_most_two_are_on_the_device(dits):
    denoiser, started = dits["h3"].denoiser(offload=True, platform=(platform := PrefetchRecorder())), []
    assert not platform.copies
    for block in denoiser.transformer_blocks:
        block.norm1.register_forward_pre_hook(lambda *_: started.append((len(platform.copies), platform.alive)))
    denoiser(**dits["h3"].inputs())
    assert started == [(3, 2), (4, 2), (5, 2), (5, 1)]  # The refiner's came first.
    assert (max(platform.alive_before), platform.alive) == (1, 0)


def test_prefetch_does_not_block_its_caller():
    released = threading.Event()

    class Slow(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            assert func is not torch.Tensor.to or released.wait(30)
            return super().__torch_function__(func, types, args, kwargs)

    source = torch.arange(12.0).view(3, 4)[:, 1:3]
    wait = CpuPlatform().prefetch(source.as_subclass(Slow))
    released.set()
    (copy,) = wait()
    assert copy.is_contiguous() and copy.tolist() == source.tolist()


@pytest.mark.parametrize("name", ["h3", "flux"])
def test_a_ranks_shards_stay_in_the_mapped_file(dits, name):
    def work(mesh):
        dits[name].denoiser(mesh, offload=True, platform=(platform := PrefetchRecorder()))(**dits[name].inputs())
        return platform.sources

    sources = run_on_mesh(ParallelConfig(tensor=2), work)[1]
    maps = [one.addr for one in psutil.Process().memory_maps(False) if one.path.startswith(str(dits[name].folder))]
    spans = [range(*(int(end, 16) for end in addresses.split("-"))) for addresses in maps]
    assert sources and all(any(source.data_ptr() in span for span in spans) for source in sources)


@pytest.mark.parametrize("where", ["transformer_blocks.1.ff", "token_refiner.final_norm", "transformer_blocks.2"])
def test_error_within_or_between_layers_leaves_nothing_on_the_device(dits, where):
    dit = dits["h3"]
    denoiser = dit.denoiser(offload=True, platform=(platform := PrefetchRecorder()))
    hook = denoiser.get_submodule(where).register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        denoiser(**dit.inputs())
    assert platform.copies and not platform.alive
    hook.remove()
    assert_close(denoiser(**dit.inputs()), dit.original(**dit.inputs()))


def test_skipped_layers_are_not_fetched(dits):
    dit, cache, fetched = dits["qwen"], FirstBlockCache(warmup_steps=1), []
    denoiser = dit.denoiser(offload=True, platform=(platform := PrefetchRecorder()))
    for seed in (0, 0, 0, 1):
        with denoiser.step(cache):
            denoiser(**dit.inputs(seed=seed))
        fetched.append(len(platform.copies) - sum(fetched))
    assert (cache.skips, fetched) == ([[False, True, False, False]], [4, 1, 4, 4])


@pytest.mark.parametrize("offload", [False, True])
def test_precomputed_modules_run_once_and_their_outputs_are_reused(dits, offload):
    dit, inputs = dits["h3"], dits["h3"].inputs()

    def work(mesh):
        denoiser = dit.denoiser(
            mesh, offload=offload, platform=(platform := PrefetchRecorder()), precomputed=MODULATION
        )
        time = denoiser.time_embedder(denoiser.time_proj(inputs["timestep"]))
        outputs = denoiser.precompute(lambda module: module(time))
        assert (len(platform.copies), max(platform.alive_before), platform.alive) == (4, 1, 0)
        assert not any(weight.numel() for key, weight in denoiser.named_parameters() if "adaln_proj" in key)
        with denoiser.step(outputs=outputs):
            assert_close(denoiser(**inputs), dit.denoiser(mesh)(**inputs), tolerance=0)
        with pytest.raises(RuntimeError, match=r"transformer_blocks\.0\.adaln_proj is precomputed"):
            denoiser(**inputs)

    run_on_mesh(ParallelConfig(tensor=2), work)
