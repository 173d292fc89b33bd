"""Gives each rank its share of a DiT's rows, and joins them again, at the points that the DiT's class names."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from omnirt.models.common.diffusion import declared
from omnirt.models.common.diffusion.modules import Forward, around, matching
from omnirt.parallel.group import Group
from omnirt.parallel.sequence import share, shares, whole

_PICTURE, _TEXT = "hidden_states", "encoder_hidden_states"


class Rows:
    def __init__(self, root: nn.Module, group: Group) -> None:
        self._group = group
        self._lengths: dict[str, int] = {}  # of the arguments that this pass has split
        for pattern, points in declared.sequence_plan(root).items() if group.size > 1 else ():
            for module in matching(root, pattern).values():
                if isinstance(points, Mapping):
                    around(module, partial(self._split, points, list(inspect.signature(module.forward).parameters)))
                else:
                    around(module, partial(self._join, points.gather_dim))

    def forget(self) -> None:
        self._lengths.clear()

    def attending(self) -> list[int]:
        """How many rows each rank brings to self-attention. Where the text is split too, it attends with the rest."""
        streams = [shares(self._lengths[name], self._group) for name in (_PICTURE, _TEXT) if name in self._lengths]
        return [sum(counts) for counts in zip(*streams, strict=True)]

    def _split(self, points: Mapping[Any, Any], names: list[str], forward: Forward, /, *args: Any, **named: Any) -> Any:
        named |= zip(names, args, strict=False)
        for name in points.keys() & named.keys():
            if _applies(points[name], named[name]):
                self._lengths[name] = named[name].shape[points[name].split_dim]
            named[name] = self._share(points[name], named[name])
        output = forward(**named)
        if not any(point.split_output for point in points.values()):
            return output
        if isinstance(output, Tensor):
            return self._share(points[0], output)
        return tuple(self._share(points.get(index), part) for index, part in enumerate(output))

    def _share(self, point: Any, value: Any) -> Any:
        return share(value, point.split_dim, self._group) if _applies(point, value) else value

    def _join(self, dim: int, forward: Forward, /, *args: Any, **kwargs: Any) -> Tensor:
        return whole(forward(*args, **kwargs), dim, self._lengths[_PICTURE], self._group)


def _applies(point: Any, value: Any) -> bool:
    """An argument may be absent, or be one value for all rows."""
    return point is not None and isinstance(value, Tensor) and point.expected_dims in (None, value.ndim)
