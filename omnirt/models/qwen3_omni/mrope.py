"""M-RoPE positions (time, height, width) of a request's tokens, for the thinker and the talker."""

from collections.abc import Sequence

import torch
from msgspec import Struct
from torch import Tensor

from omnirt.device.platform import Platform
from omnirt.protocol.payload import from_payload
from omnirt.protocol.stage import MultiModalItem
from omnirt.runner.interfaces import ForwardBatch


class MediaMetadata(Struct):
    """The `metadata` of each `MultiModalItem` in a prompt."""

    positions: Tensor  # [3, tokens] float32
    skip_tokens: int = 0  # audio: the item starts this far into its encoder window
    chunk_frames: int = 0  # audio: the mel frames that the encoder's convolutions take at a time


class MRopePositions:
    """One request's positions: a table up to the end of its last media item, and an offset from there on."""

    def __init__(self, media: Sequence[MultiModalItem] = ()) -> None:
        parts, end, next_position = [torch.empty(3, 0)], 0, 0.0
        for item in media:
            positions = from_payload(item.metadata, MediaMetadata).positions
            parts += [torch.arange(item.offset - end).add(next_position).expand(3, -1), positions]
            end = item.offset + item.length
            next_position = max(next_position, float(positions.max()) + 1)
        self.table = torch.cat(parts, dim=1)  # [3, tokens]
        self.delta = next_position - end  # past the table, every axis is the token's index plus this


def batch_positions(batch: ForwardBatch, requests: Sequence[MRopePositions], platform: Platform) -> Tensor:
    """Return a step's positions: [tokens] if all three axes agree, as in every decode, and otherwise [3, tokens]."""
    pairs = list(zip(batch.slices, requests, strict=True))
    past_media = all(span.start >= mrope.table.shape[1] for span, mrope in pairs)
    if past_media and not any(mrope.delta for mrope in requests):
        return batch.positions
    linear = [
        span.start + n + mrope.delta for span, mrope in pairs for n in range(span.tokens.stop - span.tokens.start)
    ]
    if past_media:
        return platform.upload(torch.tensor(linear))
    positions = torch.tensor(linear).repeat(3, 1)
    for span, mrope in pairs:
        from_table = mrope.table[:, span.start : span.start + span.tokens.stop - span.tokens.start]
        positions[:, span.tokens.start : span.tokens.start + from_table.shape[1]] = from_table
    return platform.upload(positions)
