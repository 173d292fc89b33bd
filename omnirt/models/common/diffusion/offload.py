"""Layers whose weights stay on the host. Each is on the device for its turn, while the next is on its way."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from omnirt.models.common.diffusion.modules import Forward, ancestors, around
from omnirt.models.common.diffusion.parts import Part


class Offload:
    def __init__(self, parts: Mapping[str, Part]) -> None:
        """By path, in the order of their turns. One that is called out of turn is only waited for longer."""
        self.parts = parts
        self.doubtful: str | None = None  # the turn of this part may not come, so it is not fetched ahead
        self._following = dict(pairwise(parts))
        self._coming: dict[str, Callable[[], Sequence[Tensor]]] = {}  # at most one
        self._depth = 0
        for part in parts.values():
            part.stay_on_host()

    def attach(self, root: nn.Module) -> None:
        for path in self.parts:
            around(root.get_submodule(path), partial(self._run_layer, path))
        # A family may call any of them, rather than the root.
        for path in {ancestor for layer in self.parts for ancestor in ancestors(layer)}:
            around(root.get_submodule(path), self._run_ancestor)

    @contextmanager
    def passing(self) -> Iterator[None]:
        """However the outermost pass ends, it leaves nothing on the device."""
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            if not self._depth:
                self._drop_coming()

    @contextmanager
    def turn(self, path: str) -> Iterator[None]:
        part = self.parts[path]
        with self.passing():
            try:
                if path not in self._coming:
                    self._drop_coming()
                    self._coming[path] = part.fetch()
                part.arrive(self._coming.pop(path)())
                if (following := self._following.get(path)) and following != self.doubtful:
                    self._coming[following] = self.parts[following].fetch()
                yield
            finally:
                part.leave()

    def _drop_coming(self) -> None:
        if self._coming:
            self._coming.popitem()[1]()  # Its memory cannot be given back while it is written to.

    def _run_layer(self, path: str, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        with self.turn(path):
            return forward(*args, **kwargs)

    def _run_ancestor(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        with self.passing():
            return forward(*args, **kwargs)
