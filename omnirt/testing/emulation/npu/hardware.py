"""The emulated cards: which are visible, and what their memory holds."""

import os
import re
import threading
import weakref
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

import torch

from omnirt.testing.emulation.npu.limits import require
from omnirt.testing.emulation.registration import card_count


@dataclass(slots=True)
class Card:
    """What each card is."""

    name: str = "Ascend910B4 (emulated)"
    memory: int = 4 * 2**30


card = Card()


class Memory:
    """Counts one card's live storages."""

    def __init__(self) -> None:
        self.used = self.peak = 0
        self._live: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self._lock = threading.RLock()  # A storage may be collected while it is held.

    def require_room(self, size: int) -> None:
        if size > (free := card.memory - self.used):
            raise torch.OutOfMemoryError(f"NPU out of memory. Tried to allocate {size} bytes with {free} free")

    def add(self, storage: torch.UntypedStorage) -> None:
        key, size = id(storage), storage.nbytes()
        with self._lock:
            if key not in self._live:
                self.require_room(size)
                self._live[key] = weakref.ref(storage, partial(self._remove, key, size))
                self.used += size
                self.peak = max(self.peak, self.used)

    def _remove(self, key: int, size: int, _: object) -> None:
        with self._lock:
            del self._live[key]
            self.used -= size


memories: defaultdict[int, Memory] = defaultdict(Memory)
_thread = threading.local()

Device = torch.device | str | int | None


def device_count() -> int:
    """The list of visible cards ends at its first stray character or unknown card, and is void unless it ascends."""
    if (visible := os.environ.get("ASCEND_RT_VISIBLE_DEVICES")) is None:
        return card_count()
    listed = map(int, takewhile(bool, re.split(r"[^0-9,]", visible)[0].split(",")))
    ids = list(takewhile(lambda number: number < card_count(), listed))
    return len(ids) if ids == sorted(set(ids)) else 0


def current_device() -> int:
    return getattr(_thread, "index", 0)


def set_device(device: Device) -> None:
    _thread.index = index_of(device)


def index_of(device: Device) -> int:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    index = current_device() if index is None else index
    require(0 <= index < device_count(), f"there is no npu:{index}; see ASCEND_RT_VISIBLE_DEVICES")
    return index
