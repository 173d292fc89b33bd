"""The M-RoPE positions of a request's rows, and of a step's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from omnirt.device.platform import Platform
from omnirt.protocol.stage import MultiModalItem
from omnirt.runner.interfaces import ForwardBatch


class Places:
    def __init__(self, media: Sequence[MultiModalItem] = ()) -> None:
        parts, end, free = [torch.empty(3, 0)], 0, 0.0
        for item in media:
            positions: Tensor = item.metadata["positions"]
            parts += [torch.arange(item.offset - end).add(free).expand(3, -1), positions]
            end, free = item.offset + item.length, max(free, float(positions.max()) + 1)
        self.known = torch.cat(parts, dim=1)  # [3, rows], up to the end of the last media item
        self.shift = free - end  # after that every axis is the row's index plus this


def positions_of(batch: ForwardBatch, places: Sequence[Places], platform: Platform) -> Tensor:
    """[rows] where the axes agree, as in every decode; else [3, rows]."""
    past_media = all(span.start >= each.known.shape[1] for span, each in zip(batch.slices, places, strict=True))
    if past_media and not any(each.shift for each in places):
        return batch.positions
    linear = [
        span.start + row + each.shift
        for span, each in zip(batch.slices, places, strict=True)
        for row in range(span.tokens.stop - span.tokens.start)
    ]
    if past_media:
        return platform.upload(torch.tensor(linear))
    positions = torch.tensor(linear).repeat(3, 1)
    for span, each in zip(batch.slices, places, strict=True):
        known = each.known[:, span.start : span.start + span.tokens.stop - span.tokens.start]
        positions[:, span.tokens.start : span.tokens.start + known.shape[1]] = known
    return platform.upload(positions)
