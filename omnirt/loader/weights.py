"""Reads a checkpoint's tensors onto a platform, one at a time."""

import pickle
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from omnirt.device.platform import Linear, Platform
from omnirt.errors import ConfigError, first_line
from omnirt.loader.checkpoint import Checkpoint

ModuleT = TypeVar("ModuleT", bound=nn.Module)


class _LinearModule(nn.Module):
    def __init__(self, linear: Linear) -> None:
        super().__init__()
        self.forward = linear


class StoredWeights:
    """A checkpoint's tensors by name, memory-mapped on the host."""

    def __init__(self, checkpoint: Checkpoint, file: str | None = None, stem: str = "model") -> None:
        """Open the safetensors files named `stem`, or one `file` that holds a pickled state dict."""
        self._source = f"{checkpoint.source}/{stem}".rpartition("/")[0]
        self._readers: dict[str, Callable[[], Tensor]]
        if file is None:
            files = [_open(path) for path in checkpoint.weight_files(stem)]
            self._readers = {name: partial(each.get_tensor, name) for each in files for name in each.keys()}  # noqa: SIM118
        else:
            tensors = _read_state_dict(checkpoint.file(file))
            self._readers = {name: partial(tensors.__getitem__, name) for name in tensors}

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def stored(self, name: str, *shape: int) -> Tensor:
        """Return a view of the file's tensor, in its stored dtype. `shape` is checked if given."""
        if name not in self._readers:
            raise ConfigError(f"{self._source} lacks the weight {name}")
        tensor = self._readers[name]()
        if shape and tensor.shape != shape:
            raise ConfigError(f"{name} of {self._source} is {list(tensor.shape)}, and its config implies {list(shape)}")
        return tensor


class Weights(StoredWeights):
    """Copies a checkpoint's tensors to a platform's device and dtype."""

    def __init__(self, checkpoint: Checkpoint, platform: Platform, dtype: torch.dtype, file: str | None = None) -> None:
        super().__init__(checkpoint, file)
        self.platform = platform
        self.dtype = dtype

    def __getitem__(self, name: str) -> Tensor:
        return self.tensor(name)

    def tensor(self, name: str, *shape: int) -> Tensor:
        # A view would keep the whole file mapped, and resident, for as long as one small tensor lives.
        return self.stored(name, *shape).to(self.platform.device, self.dtype, copy=True)

    def get(self, name: str, *shape: int) -> Tensor | None:
        return self.tensor(name, *shape) if name in self._readers else None

    def weight_and_bias(self, name: str, *shape: int) -> tuple[Tensor, Tensor]:
        """`shape` is that of the weight."""
        return self.tensor(f"{name}.weight", *shape), self.tensor(f"{name}.bias", *shape[:1])

    def layer_norm(self, name: str, *shape: int, eps: float = 1e-5) -> Linear:
        weight, bias = self.weight_and_bias(name, *shape)
        return partial(F.layer_norm, normalized_shape=weight.shape, weight=weight, bias=bias, eps=eps)

    def linear(self, *names: str, shape: tuple[int, ...] = (), needs_bias: bool = False) -> Linear:
        """Merge the named linear layers into one with concatenated outputs. `shape` is that of each weight."""
        weights = [self.tensor(f"{name}.weight", *shape) for name in names]
        read_bias = self.tensor if needs_bias else self.get
        biases = [read_bias(f"{name}.bias", len(weight)) for name, weight in zip(names, weights, strict=True)]
        bias = None
        if any(part is not None for part in biases):
            bias = torch.cat([w.new_zeros(len(w)) if b is None else b for w, b in zip(weights, biases, strict=True)])
        return self.platform.linear(torch.cat(weights) if len(names) > 1 else weights[0], bias)

    def module(self, build: Callable[[], ModuleT], prefix: str) -> ModuleT:
        """Build a library's module and load its weights, replacing its linear layers with the platform's."""
        with torch.device("meta"):
            module = build()
        for name, child in list(module.named_modules()):
            if isinstance(child, nn.Linear):
                linear = self.linear(prefix + name, shape=child.weight.shape, needs_bias=child.bias is not None)
                module.set_submodule(name, _LinearModule(linear))
        state = {name: self.tensor(prefix + name, *blank.shape) for name, blank in module.state_dict().items()}
        module.load_state_dict(state, assign=True)
        return module.eval().requires_grad_(False)


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise ConfigError(f"{path} is damaged or incomplete: {error}") from error
    except (OSError, RuntimeError) as error:  # Linux refuses to map a file that is larger than memory.
        raise ConfigError(f"{path} cannot be mapped into memory: {first_line(error)}") from error


def _read_state_dict(path: Path) -> dict[str, Tensor]:
    """Memory-map a pickled state dict without running any code in the file."""
    try:
        tensors = torch.load(path, weights_only=True, mmap=True, map_location=lambda storage, _: storage)
    except (RuntimeError, pickle.UnpicklingError, EOFError, OSError) as error:
        raise ConfigError(f"{path} is damaged, incomplete or no file of weights: {first_line(error)}") from error
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise ConfigError(f"{path} must hold a flat state dict")
    return tensors
