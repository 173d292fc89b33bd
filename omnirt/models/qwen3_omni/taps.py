"""The thinker's states of recent media. With them at hand a spoken answer can hit the prefix cache past its media, so a
call's turns do not grow dearer with its history."""

from collections import OrderedDict, deque

import torch
from msgspec.structs import replace
from torch import Tensor

from omnirt.protocol.stage import MultiModalItem, TokenInputs

KEPT_ROWS = 2**15  # 42 minutes of sound


class Taps:
    def __init__(self, most_rows: int = KEPT_ROWS) -> None:
        self._states: OrderedDict[bytes | None, Tensor] = OrderedDict()  # by the talker's key, the oldest first
        self._room = most_rows

    def restore(self, prompt: TokenInputs, talker_prompt: TokenInputs) -> tuple[TokenInputs, TokenInputs]:
        """Media whose states are kept is tapped no more, and the talker's prompt gets those as its data."""
        heard, thinker_media, talker_media = iter(talker_prompt.media), [], []
        for media in prompt.media:
            if media.export_hidden:
                talker_media.append(blank := next(heard))
                if (states := self._states.get(blank.key)) is not None:
                    self._states.move_to_end(blank.key)
                    media, talker_media[-1] = replace(media, export_hidden=False), replace(blank, data=states)
            thinker_media.append(media)
        return replace(prompt, media=thinker_media), replace(talker_prompt, media=talker_media)

    def keep(self, media: MultiModalItem, states: Tensor) -> None:
        if media.key not in self._states:
            self._states[media.key] = states
            self._room -= len(states)
        while self._room < 0:
            self._room += len(self._states.popitem(last=False)[1])


class Awaited:
    """The media of one talker's prompt whose states have yet to come. They come in order, and maybe in parts."""

    def __init__(self, talker_prompt: TokenInputs) -> None:
        self._media = deque(media for media in talker_prompt.media if not len(media.data))
        self._parts: list[Tensor] = []

    def add(self, states: Tensor) -> tuple[MultiModalItem, Tensor] | None:
        """The media that these complete, with all its states."""
        self._parts.append(states)
        if sum(map(len, self._parts)) < self._media[0].length:
            return None
        parts, self._parts = self._parts, []
        return self._media.popleft(), torch.cat(parts) if len(parts) > 1 else states
