"""The ranks of one denoising stage, and the groups that each kind of parallelism makes of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from msgspec import Struct

from omnirt.parallel.group import Group, GroupOf


class ParallelConfig(Struct, frozen=True):
    """`text` and `vae` each divide `ranks`. Where they are fewer, each group of neighbours does the same work."""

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
    """As one rank sees it. The ranks are laid out [ring, ulysses, tensor], so that those that talk most are nearest.

    Only `whole`, `text` and `vae` carry messages.
    """

    whole: Group = field(default_factory=Group)
    tensor: Group = field(default_factory=Group)  # they share the denoiser's weights
    ulysses: Group = field(default_factory=Group)
    ring: Group = field(default_factory=Group)
    sequence: Group = field(default_factory=Group)  # ring x ulysses: they share the denoiser's rows
    text: Group = field(default_factory=Group)  # they share the text encoder's weights
    vae: Group = field(default_factory=Group)  # they share the VAE's tiles


def make_mesh(parallel_config: ParallelConfig, members: Sequence[int], group_of: GroupOf) -> Mesh | None:
    """Every process calls it, and those outside `members` get None. Kinds with the same ranks share collectives."""
    grid = torch.tensor(members).view(parallel_config.ring, parallel_config.ulysses, parallel_config.tensor)
    rows_of = {
        "vae": grid.view(-1, parallel_config.vae),
        "text": grid.view(-1, parallel_config.text),
        "whole": grid.view(1, -1),
        "tensor": grid.flatten(0, 1),
        "ulysses": grid.transpose(1, 2).flatten(0, 1),
        "ring": grid.flatten(1).T,
        "sequence": grid.flatten(0, 1).T,
    }
    made: dict[tuple[int, ...], Group | None] = {}
    own = {}
    for kind, rows in rows_of.items():
        for row in map(tuple, rows.tolist()):
            if row not in made:
                made[row] = group_of(row, messages=kind in ("vae", "text"))
            if group := made[row]:
                own[kind] = group
    # A rank that has raised says so while the others are in any collective, and gloo aborts if two kinds of them meet.
    if (apart := group_of(members, tensors=False)) is None:
        return None
    return Mesh(**own | {"whole": replace(own["whole"], host=apart.host)})
