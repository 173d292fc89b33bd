"""The rules about a diffusion model's work that is split over ranks."""

from collections.abc import Callable

import pytest

from omnirt.parallel.mesh import Degrees, Mesh
from omnirt.platforms.base import Platform
from omnirt.testing.mesh_trials import try_attention_layer, try_tiles
from omnirt.testing.op_parity import Trial
from omnirt.testing.ranks import on_mesh
from omnirt.testing.rig import Rig

_DEGREES = {
    "tensor 2": Degrees(tensor=2),
    "ulysses 3": Degrees(ulysses=3),
    "ring 3": Degrees(ring=3),
    "ulysses 2 x ring 2": Degrees(ulysses=2, ring=2),
    "tensor 2 x ulysses 2": Degrees(tensor=2, ulysses=2),
}


def _hold(rig: Rig, degrees: Degrees, attempt: Callable[[Mesh, Platform, Trial], None]) -> None:
    def work(mesh: Mesh) -> None:
        for dtype in dict.fromkeys((rig.dtype, rig.platform.dtypes()[0])):
            attempt(mesh, rig.platform, Trial(rig.platform, dtype))

    on_mesh(degrees, work)


class MeshRules:
    @pytest.mark.parametrize("degrees", _DEGREES.values(), ids=_DEGREES)
    def test_split_attention_gives_one_ranks_result(self, rig: Rig, degrees: Degrees) -> None:
        _hold(rig, degrees, try_attention_layer)

    def test_spread_tiles_give_one_ranks_result(self, rig: Rig) -> None:
        _hold(rig, Degrees(ulysses=3, vae=3), try_tiles)
