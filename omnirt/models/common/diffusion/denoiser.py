"""Runs any diffusers DiT with tensor and sequence parallelism, layerwise offload and the first-block cache."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeVar

from torch import Tensor

from omnirt.device.platform import Platform
from omnirt.errors import ConfigError
from omnirt.models.common.diffusion.attention import AttentionDispatcher
from omnirt.models.common.diffusion.component import Component
from omnirt.models.common.diffusion.first_block_cache import BlockOutput, BranchCache, FirstBlockCache
from omnirt.models.common.diffusion.modules import Forward, find_layers, get_sp_plan, wrap_forward
from omnirt.parallel.mesh import ParallelConfig
from omnirt.pipelines.diffusion import LoadContext

T = TypeVar("T")


def upload_tensors(kwargs: Mapping[str, Any], platform: Platform) -> dict[str, Any]:
    """Move the tensors among a module's keyword arguments to the device."""
    return {name: platform.upload(value) if isinstance(value, Tensor) else value for name, value in kwargs.items()}


@dataclass(slots=True)
class _ForwardState:
    cache: BranchCache | None = None
    first_output: BlockOutput | None = None
    cached_output: BlockOutput | None = None  # if set, the other blocks return it instead of running


class Denoiser:
    """One rank's part of a DiT, called like the DiT itself, to which it forwards unknown attributes.

    Inputs and outputs are full tensors, the same on every rank.
    """

    def __init__(self, component: Component, context: LoadContext, precomputed: Sequence[str] = ()) -> None:
        """`precomputed` has patterns, such as "blocks.*.modulation", of modules that run only in `precompute`."""
        mesh = context.mesh
        self.check(component, ParallelConfig(mesh.tensor.size, mesh.ulysses.size, mesh.ring.size))
        self._loaded = component.load(context, mesh.tensor, context.diffusion_config.offload, precomputed)
        self.module = self._loaded.module
        self._group = mesh.world
        self._branches: Iterator[BranchCache] | None = None
        self._state = _ForwardState()
        # More deeply nested layers, such as a text refiner's, are not part of the main stack.
        stack = {path: layer for path, layer in find_layers(self.module).items() if path.count(".") == 1}
        blocks = list(stack.values())
        self._second_block = list(stack)[1] if len(blocks) > 1 else None
        if len(blocks) > 1:
            wrap_forward(blocks[0], self._run_first_block)
            wrap_forward(blocks[-1], self._run_last_block)
            for block in blocks[1:]:
                wrap_forward(block, self._run_or_skip)
        self._attention = AttentionDispatcher(self.module, blocks, context)
        wrap_forward(self.module, self._run)

    @staticmethod
    def check(component: Component, config: ParallelConfig) -> None:
        """Reject parallel degrees that the DiT does not support. This needs no weights."""
        component.check_tensor_parallel(config.tensor)
        if config.ulysses * config.ring > 1 and not get_sp_plan(component.meta_module):
            cause = f"{type(component.meta_module).__name__} has no plan for it"
            raise ConfigError(f"the {component.subfolder} cannot use sequence parallelism: {cause}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "module"), name)

    def precompute(self, compute: Callable[[Forward], T]) -> dict[str, T]:
        """Return `compute(forward)` for each precomputed module, by path. All ranks must call this together."""
        return self._loaded.precompute(compute)

    @contextmanager
    def step(self, cache: FirstBlockCache | None = None, outputs: Mapping[str, Any] | None = None) -> Iterator[None]:
        """Scope one denoising step of a request; never `yield` inside it. Its nth call is the nth guidance branch.

        `outputs` has what each precomputed module returns in this step, by path.
        """
        self._branches = None if cache is None else (cache.branch((id(self), index)) for index in count())
        self._loaded.outputs = outputs or {}
        try:
            yield
        finally:
            self._branches, self._loaded.outputs = None, {}

    def _run(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        from diffusers import attention_backend

        cache = next(self._branches) if self._branches else None
        self._state = _ForwardState(cache)
        self._loaded.offload.no_prefetch = self._second_block if cache and cache.may_skip else None
        try:
            with attention_backend("native"):  # SDPA, which we intercept, whatever the environment selects
                return forward(*args, **kwargs)
        finally:
            self._state = _ForwardState()
            self._attention.reset()

    def _run_first_block(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        output, state = forward(*args, **kwargs), self._state
        if state.cache:
            hidden = args[0] if args else kwargs["hidden_states"]
            state.first_output = output
            state.cached_output = state.cache.after_first_block(hidden, output, self._group)
        return output

    def _run_or_skip(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs) if self._state.cached_output is None else self._state.cached_output

    def _run_last_block(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        output, state = forward(*args, **kwargs), self._state
        if state.cache and state.first_output is not None:
            state.cache.after_last_block(state.first_output, output)
        return output
