"""What the thinker remembers of a call: its rows, the embeddings behind them, and the window over them."""

import secrets
from collections import deque
from dataclasses import dataclass

import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from omnirt.models.minicpm_o.duplex_floor import UNIT_TOKENS
from omnirt.models.minicpm_o.prompt import joined
from omnirt.protocol.stage import Finish, MultiModalItem, TokenInputs
from omnirt.runner.interfaces import StepOutput

_LEFT = 7 / 8  # of a window after it slides, as the makers' 3,500 of 4,000 tokens
_NOTHING = torch.empty(0)


class Terms(Struct, frozen=True):
    """A call's, as its first update brings them."""

    context: int
    listens: int = 0
    window: int | None = None


@dataclass(eq=False, slots=True)
class Ear:
    cache: Tensor | None = None  # the audio encoder's


@dataclass(eq=False, slots=True)
class Percept:
    """A unit's sound or frame. It is encoded only once, since the ear's cache moves on and a replay must not."""

    data: Tensor  # its features, and then its embeddings
    ear: Ear | None  # a sound's
    encoded: bool = False


class Memory:
    def __init__(self, prefix: TokenInputs, terms: Terms) -> None:
        self.ear = Ear()
        self._prefix, self._terms = prefix, terms
        self._length = len(prefix.token_ids)
        self._units: deque[TokenInputs] = deque()  # only with a window

    def add(self, tokens: list[int]) -> None:
        """To the latest unit."""
        self._length += len(tokens)
        if self._units:
            self._units[-1].token_ids.extend(tokens)

    def begin(self, closing: list[int], unit: TokenInputs) -> StepOutput:
        """Go on with `unit`, after the tokens that close the one before it."""
        self.add(closing)
        unit, context = (
            TokenInputs(list(unit.token_ids), [self._held(media) for media in unit.media]),
            self._terms.context,
        )
        kept = self._slide(context - len(unit.token_ids) - UNIT_TOKENS)
        self._length += len(unit.token_ids)
        if self._length + UNIT_TOKENS > context:
            return StepOutput(failure=Finish("context_full", f"the call has outgrown its context of {context} tokens"))
        if self._terms.window:
            self._units.append(unit)
        return StepOutput(feed=joined(closing, unit)) if kept is None else StepOutput(restart=joined(kept, unit))

    def _slide(self, room: int) -> TokenInputs | None:
        """`room` is what the context has left beside the next unit, which may be less than the window."""
        if self._terms.window is None or self._length <= (window := min(self._terms.window, room)):
            return None
        while self._units and self._length > _LEFT * window:
            self._length -= len(self._units.popleft().token_ids)
        units = joined(*self._units)
        # Ready embeddings do not count against what one step may encode.
        ready = [replace(media, data=media.metadata["percept"].data, encoded=True) for media in units.media]
        return joined(self._prefix, TokenInputs(units.token_ids, ready))

    def _held(self, media: MultiModalItem) -> MultiModalItem:
        percept = Percept(media.data, None if media.data.dtype is torch.uint8 else self.ear)
        # A sound's rows depend on all that the ear has heard. Under a key of their own, only a replay finds their KV.
        key = secrets.token_bytes(16) if percept.ear else media.key
        return replace(media, data=_NOTHING, key=key, metadata={"percept": percept})
