"""The rules about a diffusion model's work that is split over ranks."""

from collections.abc import Callable

import pytest

from omnirt.device.platform import Platform
from omnirt.parallel.mesh import Mesh, ParallelConfig
from omnirt.testing.mesh_trials import try_attention_layer, try_tiles
from omnirt.testing.op_parity import Trial
from omnirt.testing.ranks import on_mesh
from omnirt.testing.rig import Rig

_DEGREES = {
    "tensor 2": ParallelConfig(tensor=2),
    "ulysses 3": ParallelConfig(ulysses=3),
    "ring 3": ParallelConfig(ring=3),
    "ulysses 2 x ring 2": ParallelConfig(ulysses=2, ring=2),
    "tensor 2 x ulysses 2": ParallelConfig(tensor=2, ulysses=2),
}


def _hold(rig: Rig, parallel_config: ParallelConfig, attempt: Callable[[Mesh, Platform, Trial], None]) -> None:
    def work(mesh: Mesh) -> None:
        for dtype in dict.fromkeys((rig.dtype, rig.platform.dtypes()[0])):
            attempt(mesh, rig.platform, Trial(rig.platform, dtype))

    on_mesh(parallel_config, work)


class MeshRules:
    @pytest.mark.parametrize("parallel_config", _DEGREES.values(), ids=_DEGREES)
    def test_split_attention_gives_one_ranks_result(self, rig: Rig, parallel_config: ParallelConfig) -> None:
        _hold(rig, parallel_config, try_attention_layer)

    def test_spread_tiles_give_one_ranks_result(self, rig: Rig) -> None:
        _hold(rig, ParallelConfig(ulysses=3, vae=3), try_tiles)
