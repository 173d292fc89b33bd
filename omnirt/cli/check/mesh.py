"""`python -m omnirt.cli.check.mesh PLATFORM FOLDER SIZE RANK`: one rank of the checks that `--ranks` adds."""

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from omnirt.device.platform import Platform
from omnirt.errors import first_line
from omnirt.parallel.group import Group, join
from omnirt.parallel.mesh import Mesh, ParallelConfig, make_mesh
from omnirt.platforms.discovery import load_platform
from omnirt.testing.mesh_trials import try_attention_layer, try_collectives, try_tiles
from omnirt.testing.op_parity import Trial


def cases(size: int) -> dict[str, tuple[ParallelConfig, Callable[[Mesh, Platform, Trial], None]]]:
    meshes = [{"tensor": size}, {"ulysses": size}, {"ring": size}]
    if few := next((factor for factor in range(2, size) if size % factor == 0), None):
        meshes += [{"ulysses": size // few, "ring": few}, {"tensor": few, "ulysses": size // few}]
    names = (" x ".join(f"{kind} {degree}" for kind, degree in parallel_config.items()) for parallel_config in meshes)
    return {
        "each collective": (ParallelConfig(tensor=size), try_collectives),
        **{
            name: (ParallelConfig(**parallel_config), try_attention_layer)
            for name, parallel_config in zip(names, meshes, strict=True)
        },
        "tiles": (ParallelConfig(ulysses=size, vae=size), try_tiles),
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

    for case, (parallel_config, attempt) in cases(size).items():
        mesh = make_mesh(parallel_config, range(size), shared)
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
