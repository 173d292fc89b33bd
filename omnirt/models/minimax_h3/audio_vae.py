"""diffusers' audio VAE, which takes each channel as a sound of its own. All comes from and goes to the host."""

from typing import Any

import torch
from torch import Tensor, nn

from omnirt.device.platform import Platform


class AudioVae:
    def __init__(self, vae: Any, platform: Platform) -> None:
        self._vae, self._platform = vae, platform
        for module in vae.modules():
            if hasattr(module, "weight_g"):
                _fold_weight_norm(module, platform)
        self._mean, self._std = (
            torch.tensor(one)[:, None] for one in (vae.config.latents_mean, vae.config.latents_std)
        )

    def encode(self, sound: Tensor) -> Tensor:
        """[2, samples] to the DiT's rows, [2 x latents, channels]."""
        posterior = self._vae.encode(self._platform.upload(sound)[:, None], return_dict=False)[0]
        (latents,) = self._platform.download(posterior.mode().float())()
        return ((latents - self._mean) / self._std).transpose(1, 2).flatten(0, 1)

    def decode(self, latents: Tensor) -> Tensor:
        """[2, channels, latents] to [2, samples]."""
        sound = self._vae.decode(self._platform.upload(latents * self._std + self._mean), return_dict=False)[0]
        return self._platform.download(sound[:, 0].float())()[0]


def _fold_weight_norm(module: Any, platform: Platform) -> None:
    """Once and on the host: not every device has the op, and each call would leave a second copy of the weight."""
    on_host = platform.download(module.weight_g.detach(), module.weight_v.detach())()
    module.weight_g, module.weight_v = (nn.Parameter(part, requires_grad=False) for part in on_host)
    nn.utils.remove_weight_norm(module)
    module.weight = nn.Parameter(platform.upload(module.weight.detach()), requires_grad=False)
