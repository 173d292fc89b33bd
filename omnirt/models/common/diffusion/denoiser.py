"""One rank's part of any DiT of diffusers, which the library's blocks call in the DiT's place."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeVar

from torch import nn

from omnirt.errors import ConfigError
from omnirt.models.common.diffusion import declared
from omnirt.models.common.diffusion.attention import Attention
from omnirt.models.common.diffusion.component import Component
from omnirt.models.common.diffusion.modules import Forward, around
from omnirt.models.common.diffusion.rows import Rows
from omnirt.models.common.diffusion.step_cache import Branch, StepCache, Streams
from omnirt.parallel.mesh import ParallelConfig
from omnirt.pipelines.diffusion import LoadContext

T = TypeVar("T")


@dataclass(slots=True)
class _Pass:
    branch: Branch | None = None
    first: Streams | None = None  # what the first block returned
    guess: Streams | None = None  # at what the last would, if the others are skipped


class Denoiser:
    """It takes and returns whole tensors, the same on every rank. Any other attribute is the DiT's."""

    def __init__(self, component: Component, studio: LoadContext, left_out: Sequence[str] = ()) -> None:
        """`left_out` holds patterns of modules, as "blocks.*.modulation", that only `visit` brings to the device."""
        mesh = studio.mesh
        self.check(component, ParallelConfig(mesh.tensor.size, mesh.ulysses.size, mesh.ring.size))
        self._loaded = component.load(studio, mesh.tensor, studio.diffusion_config.offload, left_out)
        self.module = self._loaded.module
        self._ranks = mesh.whole
        self._branches: Iterator[Branch] | None = None
        self._pass = _Pass()
        # Layers that lie deeper, as a refiner of the text does, are no part of the stack.
        stack = {path: layer for path, layer in declared.layers(self.module).items() if path.count(".") == 1}
        self._second = next(iter(list(stack)[1:]), None)
        if len(blocks := list(stack.values())) > 1:
            around(blocks[0], self._run_first)
            around(blocks[-1], self._run_last)
            for block in blocks[1:]:
                around(block, self._run_or_skip)
        self._rows = Rows(self.module, mesh.sequence)
        self._attention = Attention(self.module, blocks, self._rows, studio)
        around(self.module, self._run)

    @staticmethod
    def check(component: Component, parallel_config: ParallelConfig) -> None:
        """Refuse degrees that the DiT does not allow. It needs no weights."""
        component.check_split(parallel_config.tensor)
        if parallel_config.ulysses * parallel_config.ring > 1 and not declared.sequence_plan(component.blank):
            kind = type(component.blank).__name__
            raise ConfigError(f"the rows of the {component.subfolder} cannot be shared out: {kind} has no plan for it")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "module"), name)

    def visit(self, work: Callable[[nn.Module], T]) -> dict[str, T]:
        """By path, what `work` makes of each module that was left out. All ranks call it together."""
        return self._loaded.visit(work)

    @contextmanager
    def step(self, cache: StepCache | None = None, answers: Mapping[str, Any] | None = None) -> Iterator[None]:
        """Around one noise level of a request, and never around a `yield`. Its nth call is its nth guidance branch.

        Each module that was left out returns what `answers` has for its path.
        """
        self._branches = None if cache is None else (cache.branch((id(self), nth)) for nth in count())
        try:
            with self._loaded.answering(answers or {}):
                yield
        finally:
            self._branches = None

    def _run(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        from diffusers import attention_backend

        branch = next(self._branches) if self._branches else None
        self._pass = _Pass(branch)
        self._loaded.offload.doubtful = self._second if branch and branch.may_skip else None
        try:
            with attention_backend("native"):  # whatever the environment chooses
                return forward(*args, **kwargs)
        finally:
            self._pass = _Pass()
            self._rows.forget()
            self._attention.forget()

    def _run_first(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        if branch := self._pass.branch:
            self._pass.first = output
            self._pass.guess = branch.after_first(args[0] if args else kwargs["hidden_states"], output, self._ranks)
        return output

    def _run_or_skip(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs) if self._pass.guess is None else self._pass.guess

    def _run_last(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        if self._pass.branch and self._pass.first is not None:
            self._pass.branch.after_last(self._pass.first, output)
        return output
