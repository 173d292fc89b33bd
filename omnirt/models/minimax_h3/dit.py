"""One request's use of a DiT. diffusers' blocks call it with tensors on the host, and get such back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from omnirt.device.platform import Platform
from omnirt.errors import EngineError
from omnirt.models.common.diffusion.denoiser import Denoiser
from omnirt.models.common.diffusion.step_cache import StepCache

ADALN = "transformer_blocks.*.adaln_proj"


class DenoiseState:
    """Between its steps a request holds nothing on the device but its step cache."""

    def __init__(self, dit: Denoiser, platform: Platform, cache: StepCache | None) -> None:
        self._dit, self._platform, self._cache = dit, platform, cache
        self._modulations: dict[str, Sequence[Tensor]] = {}  # by layer, and then by step
        self._step = 0
        self.config = dit.config
        self.forward = dit.module.forward  # The blocks read its signature.

    def precompute(self, timesteps: Sequence[Tensor]) -> None:
        """What the AdaLN layers, which were left out, make of each step's noise levels."""
        dit, platform = self._dit, self._platform
        embedded = [dit.time_embedder(dit.time_proj(platform.upload(levels))) for levels in timesteps]

        def tabulate(layer: nn.Module) -> Sequence[Tensor]:
            # A step at a time, since one product for all would be rounded otherwise than without this.
            return platform.download(*(torch.stack(layer(one)) for one in embedded))()

        self._modulations = dit.visit(tabulate)

    def __call__(self, position_ids: Tensor, **inputs: Any) -> Sequence[Tensor]:
        upload = self._platform.upload
        inputs["position_ids"] = position_ids.float()  # as the DiT itself does; not every device has float64
        inputs = {name: upload(value) if isinstance(value, Tensor) else value for name, value in inputs.items()}
        answers = {path: upload(steps[self._step]).unbind() for path, steps in self._modulations.items()}
        self._step += 1
        with self._dit.step(self._cache, answers):
            velocities = self._platform.download(*self._dit(**inputs))()
        if not all(velocity.isfinite().all() for velocity in velocities):
            raise EngineError("MiniMax-H3 overflowed; try --dtype bfloat16 or float32")
        return velocities
