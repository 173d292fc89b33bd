"""The voices that a worker has analysed, found by the content of their recordings."""

import threading
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from hashlib import blake2b
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from omnirt.loader.checkpoint import Checkpoint
from omnirt.protocol.stage import Payload

CACHED_VOICES = 64
_ANALYSIS_BYTES, _VOICE_BYTES = 2**28, 2**19  # for the longest recording


@dataclass(frozen=True, eq=False)
class Voice:
    tokens: Tensor  # [tokens] int64
    mel: Tensor  # [2 * tokens, 80]
    speaker: Tensor  # [192]

    def cut(self, token_frames: int) -> "Voice":
        """To the tokens that have all their frames."""
        length = min(len(self.tokens), len(self.mel) // token_frames)
        return Voice(self.tokens[:length], self.mel[: token_frames * length], self.speaker)


def recording(samples: NDArray[np.float32]) -> Payload:
    """What a hop prepares. As bytes, since a session compares its routes, and tensors do not compare."""
    data = samples.astype("<f4").tobytes()
    return {"voice": blake2b(data, digest_size=20).hexdigest(), "samples": data}


def voices_bytes(requests: int) -> int:
    return _ANALYSIS_BYTES + (CACHED_VOICES + requests) * _VOICE_BYTES


def networks_bytes(checkpoint: Checkpoint, published: Mapping[str, int]) -> int:
    """Of the front end's files, or their `published` sizes, so that a plan needs no download."""
    found = {name: checkpoint.find(name, download=False) for name in published}
    return sum(path.stat().st_size if path else published[name] for name, path in found.items())


class Voices:
    """The recent ones, and those that requests hold."""

    def __init__(self, analyse: Callable[[NDArray[np.float32]], Voice]) -> None:
        self._analyse = analyse
        self._known: WeakValueDictionary[str, Voice] = WeakValueDictionary()
        self._recent: deque[Voice] = deque(maxlen=CACHED_VOICES)
        self._listing = threading.Lock()
        self._analysing = threading.Lock()  # One analysis uses every core, and the next may be of the same recording.

    def find(self, key: str) -> Voice | None:
        with self._listing:
            if (voice := self._known.get(key)) is not None:
                if voice in self._recent:
                    self._recent.remove(voice)
                self._recent.append(voice)
            return voice

    def add(self, recording: Payload) -> Voice:
        key = recording["voice"]
        with self._analysing:
            if (voice := self.find(key)) is None:
                voice = self._analyse(np.frombuffer(recording["samples"], "<f4"))
                with self._listing:
                    self._known[key] = voice
                    self._recent.append(voice)
            return voice
