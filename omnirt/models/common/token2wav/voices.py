"""Reference recordings, the features that are extracted from them, and a worker's cache of those features."""

import threading
from collections import deque
from collections.abc import Callable, Mapping
from hashlib import blake2b
from weakref import WeakValueDictionary

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from torch import Tensor

from omnirt.loader.checkpoint import Checkpoint

CACHED_VOICES = 64
_ENCODING_BYTES, _VOICE_BYTES = 2**28, 2**19  # for the longest recording


class VoiceRecording(Struct, frozen=True):
    """The `prepare` payload of a stage that clones a voice."""

    key: str  # a hash of the samples
    samples: bytes  # float32. A session compares its stage requests, and tensors do not compare.

    @classmethod
    def from_samples(cls, samples: NDArray[np.float32]) -> "VoiceRecording":
        data = samples.astype("<f4").tobytes()
        return cls(blake2b(data, digest_size=20).hexdigest(), data)


class VoiceFeatures(Struct, frozen=True, eq=False, weakref=True):
    """What conditions the flow on a voice."""

    tokens: Tensor  # [tokens] int64
    mel: Tensor  # [2 * tokens, bins]
    speaker: Tensor  # [speaker width]

    def trim(self, frames_per_token: int) -> "VoiceFeatures":
        """Keep only the tokens that have all their frames."""
        length = min(len(self.tokens), len(self.mel) // frames_per_token)
        return VoiceFeatures(self.tokens[:length], self.mel[: frames_per_token * length], self.speaker)


def voice_cache_bytes(requests: int) -> int:
    return _ENCODING_BYTES + (CACHED_VOICES + requests) * _VOICE_BYTES


def voice_encoder_bytes(checkpoint: Checkpoint, published_sizes: Mapping[str, int]) -> int:
    """The size of the voice encoder's files. One that is not downloaded yet counts with its published size."""
    paths = {name: checkpoint.find(name, download=False) for name in published_sizes}
    return sum(path.stat().st_size if path else published_sizes[name] for name, path in paths.items())


class VoiceCache:
    """Features by the key of their recording: the most recently used, and any that a request still holds."""

    def __init__(self, encode: Callable[[NDArray[np.float32]], VoiceFeatures]) -> None:
        self._encode = encode
        self._alive: WeakValueDictionary[str, VoiceFeatures] = WeakValueDictionary()
        self._recent: deque[VoiceFeatures] = deque(maxlen=CACHED_VOICES)
        self._index_lock = threading.Lock()
        self._encode_lock = threading.Lock()  # One encoding uses every core, and the next may be of the same recording.

    def find(self, key: str) -> VoiceFeatures | None:
        with self._index_lock:
            voice = self._alive.get(key)
            if voice is not None:
                if voice in self._recent:
                    self._recent.remove(voice)
                self._recent.append(voice)
            return voice

    def add(self, recording: VoiceRecording) -> VoiceFeatures:
        """Return the recording's features, and encode it first if they are not cached."""
        with self._encode_lock:
            voice = self.find(recording.key)
            if voice is None:
                voice = self._encode(np.frombuffer(recording.samples, "<f4"))
                with self._index_lock:
                    self._alive[recording.key] = voice
                    self._recent.append(voice)
            return voice
