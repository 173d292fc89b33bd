"""Skips all of a DiT's blocks but the first, at a noise level where the first does much what it did before."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from omnirt.parallel.group import Group

Streams = Tensor | tuple[Tensor, ...]  # what a block returns; the picture's rows come last


@dataclass(slots=True)
class StepCache:
    """One request's. Its guidance branches, and its DiTs if it has several, are kept apart."""

    threshold: float = 0.04  # of the relative change in what the first block adds
    warm_up: int = 4  # passes that are never skipped
    in_a_row: int = 1  # the most that are
    branches: dict[Hashable, "Branch"] = field(default_factory=dict)

    @property
    def skips(self) -> list[list[bool]]:
        """For each branch, whether each of its passes was skipped."""
        return [branch.skips for branch in self.branches.values()]

    def branch(self, key: Hashable) -> "Branch":
        return self.branches.setdefault(key, Branch(self.threshold, self.warm_up, self.in_a_row))


@dataclass(slots=True)
class Branch:
    threshold: float
    warm_up: int
    in_a_row: int
    skips: list[bool] = field(default_factory=list)
    # Of the last pass that ran in full, and for this rank's rows: what the first block added, and what the others did.
    _first_added: Tensor | None = None
    _rest_added: list[Tensor] | None = None

    @property
    def may_skip(self) -> bool:
        rested = len(self.skips) < self.in_a_row or not all(self.skips[len(self.skips) - self.in_a_row :])
        return self._rest_added is not None and len(self.skips) >= self.warm_up and rested

    def after_first(self, before: Tensor, after: Streams, ranks: Group) -> Streams | None:
        """What the last block would return, if the others are to be skipped."""
        added = _each(after)[-1] - before
        self.skips.append(self.may_skip and self._is_like_before(added, ranks))
        if not self.skips[-1]:
            self._first_added, self._rest_added = added, None
            return None
        assert self._rest_added is not None
        guess = tuple(stream + rest for stream, rest in zip(_each(after), self._rest_added, strict=True))
        return guess[0] if isinstance(after, Tensor) else guess

    def after_last(self, first: Streams, last: Streams) -> None:
        self._rest_added = [end - start for start, end in zip(_each(first), _each(last), strict=True)]

    def _is_like_before(self, added: Tensor, ranks: Group) -> bool:
        """From sums over all ranks: one that skipped alone would leave the others waiting for it."""
        assert self._first_added is not None
        parts = (added - self._first_added, self._first_added)
        sums = torch.stack([part.abs().sum(dtype=torch.float32) for part in parts])
        change, size = ranks.all_reduce(sums).tolist()
        return bool(change < self.threshold * size)


def _each(streams: Streams) -> tuple[Tensor, ...]:
    return (streams,) if isinstance(streams, Tensor) else streams
