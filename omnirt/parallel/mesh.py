"""The ranks of one denoising stage, and the groups that each kind of parallelism makes of them."""

from dataclasses import dataclass, field

from msgspec import Struct

from omnirt.parallel.group import Group


class Degrees(Struct, frozen=True):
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
    """As one rank sees it. The ranks are laid out [ring, ulysses, tensor], so that those that talk most are nearest."""

    whole: Group = field(default_factory=Group)
    tensor: Group = field(default_factory=Group)  # they share the denoiser's weights
    ulysses: Group = field(default_factory=Group)
    ring: Group = field(default_factory=Group)
    sequence: Group = field(default_factory=Group)  # ring x ulysses: they share the denoiser's rows
    text: Group = field(default_factory=Group)  # they share the text encoder's weights
    vae: Group = field(default_factory=Group)  # they share the VAE's tiles
