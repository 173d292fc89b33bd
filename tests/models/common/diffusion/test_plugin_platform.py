"""Diffusion on a plugin platform with its own collectives and VAE tile size."""

from functools import partial

import torch
import torch.nn.functional as F

from omnirt.backend import VaeTile
from omnirt.parallel.mesh import ParallelConfig
from omnirt.pipelines.diffusion import DiffusionConfig
from omnirt.platforms.cpu.platform import CpuPlatform
from tests.support.diffusion import h3_reference as h3
from tests.support.ranks import on_processes

USED = set()


class AllReduceOnlyCollectives:
    """Collectives for a device whose library has only all-reduce."""

    def __init__(self, mesh):
        self._group, self._rank, self._size = mesh.get_group(), mesh.get_local_rank(), mesh.size()

    def _all_gather(self, own, name):
        USED.add(name)
        table = own.new_zeros(self._size, *own.shape)
        table[self._rank] = own
        torch.distributed.all_reduce(table, group=self._group)
        return table

    def all_reduce(self, tensor):
        tensor.copy_(self._all_gather(tensor, "all_reduce").sum(0))

    def broadcast(self, tensor):
        tensor.copy_(self._all_gather(tensor, "broadcast")[0])

    def all_gather(self, gathered, own):
        gathered.copy_(self._all_gather(own, "all_gather").flatten())

    def all_to_all(self, received, sent, received_sizes, sent_sizes):
        longest = int(self._all_gather(torch.tensor(sent_sizes), "all_to_all").max())
        runs = torch.stack([F.pad(run, (0, longest - len(run))) for run in sent.split(sent_sizes)])
        own = self._all_gather(runs, "all_to_all")[:, self._rank]
        torch.cat([run[:size] for run, size in zip(own, received_sizes, strict=True)], out=received)

    def shift(self, received, sent):
        return partial(received.copy_, self._all_gather(sent, "shift")[self._rank - 1])


class PluginPlatform(CpuPlatform):
    vae_tile = VaeTile(64, 16)

    def collectives(self, mesh):
        return AllReduceOnlyCollectives(mesh)


def generate_on_rank(folder, diffusion_config, inputs, mesh):
    return h3.on_rank(folder, diffusion_config, [inputs], mesh, PluginPlatform)[0], USED


def test_video_is_generated_with_a_platforms_own_collectives_and_tiles(tiny_h3):
    inputs = h3.text_inputs(width=96, height=32, frames=22, steps=1)
    diffusion_config = DiffusionConfig(ParallelConfig(ulysses=2, ring=2, text=2, vae=4), task="t2va")
    work = partial(generate_on_rank, tiny_h3, diffusion_config, inputs)
    result, used = on_processes(
        diffusion_config.parallel_config, work, ["omnirt.models.minimax_h3.pipeline"], PluginPlatform
    )[0]
    h3.assert_same(result, h3.run_diffusers(tiny_h3, inputs, tile=(64, 16)))
    assert (result.frames - h3.run_diffusers(tiny_h3, inputs).frames).abs().max() > 2
    assert used >= {"all_reduce", "all_gather", "all_to_all", "shift"}
