"""The ranks of one diffusion stage, arranged into a process group for each kind of parallelism."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from einops import rearrange
from msgspec import Struct

from omnirt.parallel.group import Group, GroupFactory


class ParallelConfig(Struct, frozen=True):
    """The degree of each kind of parallelism.

    `text` (the text encoder) and `vae` must divide `ranks`. If one is smaller, each group of neighbours repeats the
    same work.
    """

    tensor: int = 1
    ulysses: int = 1
    ring: int = 1
    text: int = 1
    vae: int = 1

    @property
    def ranks(self) -> int:
        return self.tensor * self.ulysses * self.ring


@dataclass(frozen=True, slots=True)
class Mesh:
    """The groups that one rank belongs to. `tensor`, `ulysses`, `ring` and `sequence` carry no host messages."""

    world: Group = field(default_factory=Group)  # every rank of the stage
    tensor: Group = field(default_factory=Group)  # shards the DiT's weights
    ulysses: Group = field(default_factory=Group)
    ring: Group = field(default_factory=Group)
    sequence: Group = field(default_factory=Group)  # ring x ulysses: shards the DiT's tokens
    text: Group = field(default_factory=Group)  # shards the text encoder's weights
    vae: Group = field(default_factory=Group)  # splits the VAE's tiles


def make_mesh(config: ParallelConfig, members: Sequence[int], new_group: GroupFactory) -> Mesh | None:
    """Create a stage's groups. Every process must call this, and those outside `members` get None."""
    # Tensor parallelism communicates most, so its ranks are adjacent.
    grid = torch.tensor(members).view(config.ring, config.ulysses, config.tensor)
    layouts = {
        "vae": grid.view(-1, config.vae),
        "text": grid.view(-1, config.text),
        "all": grid.view(1, -1),
        "tensor": rearrange(grid, "ring ulysses tensor -> (ring ulysses) tensor"),
        "ulysses": rearrange(grid, "ring ulysses tensor -> (ring tensor) ulysses"),
        "ring": rearrange(grid, "ring ulysses tensor -> (ulysses tensor) ring"),
        "sequence": rearrange(grid, "ring ulysses tensor -> tensor (ring ulysses)"),
    }
    by_ranks: dict[tuple[int, ...], Group | None] = {}  # Groups with the same ranks share a communicator.
    groups = {}
    for kind, layout in layouts.items():
        for ranks in map(tuple, layout.tolist()):
            if ranks not in by_ranks:
                by_ranks[ranks] = new_group(ranks, messages=kind in ("vae", "text"))
            if group := by_ranks[ranks]:
                groups[kind] = group
    # A failed rank reports its error while the others may be in any collective, and gloo aborts if two different
    # collectives meet. So control messages have a communicator to themselves.
    control = new_group(members, tensors=False)
    if control is None:
        return None
    return Mesh(replace(groups.pop("all"), host=control.host), **groups)
