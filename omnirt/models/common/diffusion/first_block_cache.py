"""First-block cache: skips a DiT's other blocks at a timestep where the first block's residual has barely changed."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from omnirt.parallel.group import Group
from omnirt.pipelines.diffusion import DiffusionConfig

BlockOutput = Tensor | tuple[Tensor, ...]  # The latent tokens come last.


@dataclass(slots=True)
class FirstBlockCache:
    """One request's cache, with separate state for each guidance branch of each DiT."""

    threshold: float = 0.04  # for the relative change in the first block's residual
    warmup_steps: int = 4  # never skipped
    max_consecutive_skips: int = 1
    branches: dict[Hashable, "BranchCache"] = field(default_factory=dict)

    @property
    def skips(self) -> list[list[bool]]:
        """For each branch, whether each step was skipped."""
        return [branch.skips for branch in self.branches.values()]

    def branch(self, key: Hashable) -> "BranchCache":
        return self.branches.setdefault(key, BranchCache(self.threshold, self.warmup_steps, self.max_consecutive_skips))


def make_cache(requested: bool | None, config: DiffusionConfig) -> FirstBlockCache | None:
    """Return a new cache if the request asks for one or, where it does not say, the stage does."""
    enabled = config.step_cache if requested is None else requested
    return FirstBlockCache() if enabled else None


@dataclass(slots=True)
class BranchCache:
    """One guidance branch's residuals from its last full forward pass, for this rank's tokens."""

    threshold: float
    warmup_steps: int
    max_consecutive_skips: int
    skips: list[bool] = field(default_factory=list)
    _first_residual: Tensor | None = None
    _tail_residuals: list[Tensor] | None = None  # of all the other blocks together

    @property
    def may_skip(self) -> bool:
        steps, limit = len(self.skips), self.max_consecutive_skips
        at_limit = steps >= limit and all(self.skips[steps - limit :])
        return self._tail_residuals is not None and steps >= self.warmup_steps and not at_limit

    def after_first_block(self, hidden: Tensor, output: BlockOutput, group: Group) -> BlockOutput | None:
        """Return an estimate of the last block's output, or None if the other blocks must run."""
        residual = _as_tuple(output)[-1] - hidden
        self.skips.append(self.may_skip and self._is_similar(residual, group))
        if not self.skips[-1]:
            self._first_residual, self._tail_residuals = residual, None
            return None
        assert self._tail_residuals is not None
        estimate = tuple(x + tail for x, tail in zip(_as_tuple(output), self._tail_residuals, strict=True))
        return estimate[0] if isinstance(output, Tensor) else estimate

    def after_last_block(self, first: BlockOutput, last: BlockOutput) -> None:
        self._tail_residuals = [end - start for start, end in zip(_as_tuple(first), _as_tuple(last), strict=True)]

    def _is_similar(self, residual: Tensor, group: Group) -> bool:
        """Decide from sums over all ranks: a rank that skipped alone would leave the others in a collective."""
        assert self._first_residual is not None
        terms = (residual - self._first_residual, self._first_residual)
        sums = torch.stack([term.abs().sum(dtype=torch.float32) for term in terms])
        change, magnitude = group.all_reduce(sums).tolist()
        return bool(change < self.threshold * magnitude)


def _as_tuple(output: BlockOutput) -> tuple[Tensor, ...]:
    return (output,) if isinstance(output, Tensor) else output
