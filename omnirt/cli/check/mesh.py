"""`python -m omnirt.cli.check.mesh PLATFORM FOLDER SIZE RANK`: one rank of the checks that `--ranks` adds."""

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from omnirt.errors import first_line
from omnirt.parallel.group import Group, join
from omnirt.parallel.mesh import Degrees, Mesh, make_mesh
from omnirt.platforms.base import Platform
from omnirt.platforms.discovery import load_platform
from omnirt.testing.mesh_trials import try_attention_layer, try_collectives, try_tiles
from omnirt.testing.op_parity import Trial


def cases(size: int) -> dict[str, tuple[Degrees, Callable[[Mesh, Platform, Trial], None]]]:
    meshes = [{"tensor": size}, {"ulysses": size}, {"ring": size}]
    if few := next((factor for factor in range(2, size) if size % factor == 0), None):
        meshes += [{"ulysses": size // few, "ring": few}, {"tensor": few, "ulysses": size // few}]
    names = (" x ".join(f"{kind} {degree}" for kind, degree in degrees.items()) for degrees in meshes)
    return {
        "each collective": (Degrees(tensor=size), try_collectives),
        **{name: (Degrees(**degrees), try_attention_layer) for name, degrees in zip(names, meshes, strict=True)},
        "tiles": (Degrees(ulysses=size, vae=size), try_tiles),
    }


def outcome(folder: Path, case: str, rank: int) -> float | str | None:
    """Its largest error, or why it failed; None if the rank did not get to its end."""
    path = folder / f"{case}.{rank}"
    return json.loads(path.read_text() or "null") if path.exists() else None


@torch.inference_mode()
def main(platform: Platform, folder: Path, size: int, rank: int) -> None:
    group_of = join(str(folder / "store"), rank, size, platform)
    made: dict[tuple[int, ...], Group | None] = {}  # The meshes share them, since a communicator takes device memory.

    def shared(members: Sequence[int], messages: bool = True, tensors: bool = True) -> Group | None:
        if (key := tuple(members)) not in made:
            made[key] = group_of(members)
        return made[key]

    for case, (degrees, attempt) in cases(size).items():
        mesh = make_mesh(degrees, range(size), shared)
        assert mesh is not None
        trials, failures = [Trial(platform, dtype) for dtype in platform.dtypes()], []
        for trial in trials:
            try:
                attempt(mesh, platform, trial)
            except AssertionError as error:
                failures.append(first_line(error))
        result = failures[0] if failures else max(trial.largest_error for trial in trials)
        (folder / f"{case}.{rank}").write_text(json.dumps(result))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(load_platform(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
