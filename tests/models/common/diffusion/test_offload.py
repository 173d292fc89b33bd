import threading
import weakref

import psutil
import pytest
import torch

from omnirt.models.common.diffusion.step_cache import StepCache
from omnirt.parallel.mesh import ParallelConfig
from omnirt.platforms.cpu.platform import CpuPlatform
from omnirt.testing.ranks import on_mesh
from tests.support.diffusion.dits import CLASSES, MODULATION, assert_close


class Watched(CpuPlatform):
    """Notes how many fetches' copies are alive as each begins."""

    def __init__(self):
        super().__init__()
        self.sources, self.copies, self.alive_before = [], [], []

    def prefetch(self, *tensors):
        self.alive_before.append(self.alive)
        copies = super().prefetch(*tensors)()
        self._copier.submit(int).result()  # Its thread has let go of them.
        self.sources += tensors
        self.copies.append([weakref.ref(copy.untyped_storage()) for copy in copies])
        return lambda: copies

    @property
    def alive(self):
        return sum(any(copy() is not None for copy in fetch) for fetch in self.copies)


@pytest.mark.parametrize("name", CLASSES)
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

    on_mesh(parallel_config, work)


def test_the_next_layer_is_fetched_before_this_one_computes_and_no_third_is_there(dits):
    denoiser, begun = dits["h3"].denoiser(offload=True, platform=(platform := Watched())), []
    assert not platform.copies
    for block in denoiser.transformer_blocks:
        block.norm1.register_forward_pre_hook(lambda *_: begun.append((len(platform.copies), platform.alive)))
    denoiser(**dits["h3"].inputs())
    assert begun == [(3, 2), (4, 2), (5, 2), (5, 1)]  # The refiner's came first.
    assert (max(platform.alive_before), platform.alive) == (1, 0)


def test_a_copy_is_made_while_its_caller_goes_on():
    released = threading.Event()

    class Slow(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            assert func is not torch.Tensor.to or released.wait(30)
            return super().__torch_function__(func, types, args, kwargs)

    source = torch.arange(12.0).view(3, 4)[:, 1:3]
    arrival = CpuPlatform().prefetch(source.as_subclass(Slow))
    released.set()
    (copy,) = arrival()
    assert copy.is_contiguous() and copy.tolist() == source.tolist()


@pytest.mark.parametrize("name", ["h3", "flux"])
def test_a_ranks_shards_stay_in_the_mapped_file(dits, name):
    def work(mesh):
        dits[name].denoiser(mesh, offload=True, platform=(platform := Watched()))(**dits[name].inputs())
        return platform.sources

    sources = on_mesh(ParallelConfig(tensor=2), work)[1]
    maps = [one.addr for one in psutil.Process().memory_maps(False) if one.path.startswith(str(dits[name].folder))]
    spans = [range(*(int(end, 16) for end in addresses.split("-"))) for addresses in maps]
    assert sources and all(any(source.data_ptr() in span for span in spans) for source in sources)


@pytest.mark.parametrize("where", ["transformer_blocks.1.ff", "token_refiner.final_norm", "transformer_blocks.2"])
def test_a_raise_within_or_between_layers_leaves_nothing_on_the_device(dits, where):
    dit = dits["h3"]
    denoiser = dit.denoiser(offload=True, platform=(platform := Watched()))
    hook = denoiser.get_submodule(where).register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        denoiser(**dit.inputs())
    assert platform.copies and not platform.alive
    hook.remove()
    assert_close(denoiser(**dit.inputs()), dit.original(**dit.inputs()))


def test_skipped_layers_are_not_fetched(dits):
    dit, cache, fetched = dits["qwen"], StepCache(warm_up=1), []
    denoiser = dit.denoiser(offload=True, platform=(platform := Watched()))
    for seed in (0, 0, 0, 1):
        with denoiser.step(cache):
            denoiser(**dit.inputs(seed=seed))
        fetched.append(len(platform.copies) - sum(fetched))
    assert (cache.skips, fetched) == ([[False, True, False, False]], [4, 1, 4, 4])


@pytest.mark.parametrize("offload", [False, True])
def test_modules_that_were_left_out_are_visited_once_and_answered_for(dits, offload):
    dit, inputs = dits["h3"], dits["h3"].inputs()

    def work(mesh):
        denoiser = dit.denoiser(mesh, offload=offload, platform=(platform := Watched()), left_out=MODULATION)
        time = denoiser.time_embedder(denoiser.time_proj(inputs["timestep"]))
        answers = denoiser.visit(lambda module: module(time))
        assert (len(platform.copies), max(platform.alive_before), platform.alive) == (4, 1, 0)
        assert not any(weight.numel() for key, weight in denoiser.named_parameters() if "adaln_proj" in key)
        with denoiser.step(answers=answers):
            assert_close(denoiser(**inputs), dit.denoiser(mesh)(**inputs), tolerance=0)
        with pytest.raises(RuntimeError, match=r"transformer_blocks\.0\.adaln_proj was left out"):
            denoiser(**inputs)

    on_mesh(ParallelConfig(tensor=2), work)
