"""Moving weights to the device: once for resident weights, or layer by layer with prefetch for offloaded ones."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice, pairwise

import torch
from torch import Tensor, nn

from omnirt.device.platform import Platform
from omnirt.models.common.diffusion.modules import parent_paths
from omnirt.models.common.diffusion.tensor_parallel import PlatformLinear


@dataclass(slots=True)
class HostWeight:
    """This rank's shard of one weight, and the module attributes that it is assigned to."""

    targets: Sequence[tuple[nn.Module, str]]  # several if the weight is tied
    slices: Sequence[Tensor]  # on the host; the shard is their concatenation along `dim`
    dim: int
    dtype: torch.dtype

    def assign(self, slices: Sequence[Tensor]) -> None:
        tensor = torch.cat(list(slices), self.dim) if len(slices) > 1 else slices[0]
        if isinstance(getattr(*self.targets[0]), nn.Parameter):
            tensor = nn.Parameter(tensor, requires_grad=False)
        for module, name in self.targets:
            setattr(module, name, tensor)


class WeightGroup:
    """Weights that move to and from the device together, such as those of one layer."""

    def __init__(self, weights: Sequence[HostWeight], platform: Platform) -> None:
        self._weights, self._platform = weights, platform
        owners = {module for weight in weights for module, _ in weight.targets}
        self._linears = [module for module in owners if isinstance(module, PlatformLinear)]

    def make_resident(self) -> None:
        """Copy the weights to the device for good. Even on the CPU, a view would keep the whole file mapped."""
        for weight in self._weights:
            to = self._platform.device, weight.dtype
            weight.assign([x.to(*to, copy=True, memory_format=torch.contiguous_format) for x in weight.slices])
        self._pack()

    def make_offloaded(self) -> None:
        """Keep the weights on the host. One stored in the right dtype stays a view of its file, shared by all ranks."""
        for weight in self._weights:
            weight.slices = [x.to(weight.dtype) for x in weight.slices]
        self.evict()

    def prefetch(self) -> Callable[[], Sequence[Tensor]]:
        """Start copying to the device. The result waits for the copies and returns them, for `install`."""
        return self._platform.prefetch(*(x for weight in self._weights for x in weight.slices))

    def install(self, copies: Sequence[Tensor]) -> None:
        remaining = iter(copies)
        for weight in self._weights:
            weight.assign(list(islice(remaining, len(weight.slices))))
        self._pack()

    def evict(self) -> None:
        """Free the device copies, leaving empty weights from which the library can read the dtype and device."""
        for weight in self._weights:
            weight.assign([torch.empty(0, dtype=weight.dtype, device=self._platform.device)])
        for linear in self._linears:
            linear.release()

    def _pack(self) -> None:
        for linear in self._linears:
            linear.pack(self._platform)


class LayerwiseOffload:
    """Keeps a layer's weights on the device only while it runs, and prefetches the next layer's meanwhile."""

    def __init__(self, layers: Mapping[str, WeightGroup]) -> None:
        """`layers` is by path, in execution order. A layer that runs out of order just misses its prefetch."""
        self.layers = layers
        self.no_prefetch: str | None = None  # a layer that may be skipped
        self._next_layer = dict(pairwise(layers))
        self._prefetched: dict[str, Callable[[], Sequence[Tensor]]] = {}  # at most one
        self._depth = 0
        for weights in layers.values():
            weights.make_offloaded()

    def attach(self, root: nn.Module) -> None:
        """Wrap the layers' `forward`, using the context managers below as decorators."""
        for path in self.layers:
            module = root.get_submodule(path)
            module.forward = self.on_device(path)(module.forward)
        # A pipeline may call any enclosing module instead of the root.
        for path in {parent for layer in self.layers for parent in parent_paths(layer)}:
            module = root.get_submodule(path)
            module.forward = self.forward_pass()(module.forward)

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        """Leave no prefetched layer on the device when the outermost pass ends, even by an exception."""
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            if not self._depth:
                self._discard_prefetch()

    @contextmanager
    def on_device(self, path: str) -> Iterator[None]:
        weights = self.layers[path]
        with self.forward_pass():
            try:
                if path not in self._prefetched:
                    self._discard_prefetch()
                    self._prefetched[path] = weights.prefetch()
                weights.install(self._prefetched.pop(path)())
                next_layer = self._next_layer.get(path)
                if next_layer and next_layer != self.no_prefetch:
                    self._prefetched[next_layer] = self.layers[next_layer].prefetch()
                yield
            finally:
                weights.evict()

    def _discard_prefetch(self) -> None:
        if self._prefetched:
            _, wait = self._prefetched.popitem()
            wait()  # Its memory cannot be freed while the copy writes to it.
