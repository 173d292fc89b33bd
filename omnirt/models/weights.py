"""Reads a checkpoint's tensors onto a platform, one at a time."""

from collections.abc import Callable
from typing import TypeVar

import torch
from safetensors import safe_open
from torch import Tensor, nn

from omnirt.errors import ConfigError
from omnirt.models.checkpoint import Checkpoint
from omnirt.platforms.base import Linear, Platform

ModuleT = TypeVar("ModuleT", bound=nn.Module)


class _PlatformLinear(nn.Module):
    def __init__(self, linear: Linear) -> None:
        super().__init__()
        self.forward = linear


class Weights:
    def __init__(self, checkpoint: Checkpoint, platform: Platform, dtype: torch.dtype) -> None:
        self.platform = platform
        self.dtype = dtype
        self._source = checkpoint.source
        files = [safe_open(path, "pt") for path in checkpoint.weight_files()]
        self._files = {name: file for file in files for name in file.keys()}  # noqa: SIM118

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._files:
            raise ConfigError(f"{self._source} lacks the weight {name}")
        # A view would keep the whole file mapped, and resident, for as long as one small tensor lives.
        tensor: Tensor = self._files[name].get_tensor(name).to(self.platform.device, self.dtype, copy=True)
        return tensor

    def get(self, name: str) -> Tensor | None:
        return self[name] if name in self._files else None

    def linear(self, *names: str) -> Linear:
        """The named linear layers as one, their outputs side by side."""
        weights = [self[f"{name}.weight"] for name in names]
        biases = [self.get(f"{name}.bias") for name in names]
        bias = None
        if any(part is not None for part in biases):
            bias = torch.cat([w.new_zeros(len(w)) if b is None else b for w, b in zip(weights, biases, strict=True)])
        return self.platform.linear(torch.cat(weights) if len(names) > 1 else weights[0], bias)

    def module(self, build: Callable[[], ModuleT], prefix: str) -> ModuleT:
        """A library's module with these weights, its linear layers run by the platform."""
        with torch.device("meta"):
            module = build()
        for name, child in list(module.named_modules()):
            if isinstance(child, nn.Linear):
                module.set_submodule(name, _PlatformLinear(self.linear(prefix + name)))
        module.load_state_dict({name: self[prefix + name] for name in module.state_dict()}, assign=True)
        return module.eval().requires_grad_(False)
