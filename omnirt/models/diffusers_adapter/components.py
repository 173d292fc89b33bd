"""The parts of a pipeline that have weights, less what making a picture from text does not use."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from omnirt.device.platform import Platform
from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.common.diffusion.component import Component
from omnirt.models.diffusers_adapter.layout import Layout


class Components:
    def __init__(self, checkpoint: Checkpoint, layout: Layout) -> None:
        self._checkpoint, self._layout = checkpoint, layout
        self.encoders = [
            Component(checkpoint, reader.encoder, reader.kind, plan=reader.plan, adapt=partial(_drop, reader.unused))
            for reader in layout.family.readers
        ]
        self.vae = Component(checkpoint, "vae", adapt=partial(_drop, ("encoder", "quant_conv")))

    def denoisers(self, platform: Platform | None = None) -> list[Component]:
        """Without a platform, they can only tell their sizes."""
        family = self._layout.family
        adapt = partial(family.fit, platform) if family.fit and platform else None
        return [Component(self._checkpoint, name, plan=family.plan, adapt=adapt) for name in self._layout.denoisers]

    def vae_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if self._layout.family.precise else dtype


def _drop(paths: Sequence[str], root: Any) -> None:
    for path in paths:
        parent, _, name = path.rpartition(".")
        setattr(root.get_submodule(parent), name, None)
