"""The part of a recording that the flow continues, and the voices that it has been primed with."""

from collections import OrderedDict
from collections.abc import Callable
from weakref import WeakValueDictionary

import torch

from omnirt.errors import EngineError
from omnirt.models.common.token2wav.voices import Voice
from omnirt.models.minicpm_o.code2wav_config import CODE_FRAMES, VOICE_CODES, FlowConfig
from omnirt.models.minicpm_o.flow import Past

_AUDIBLE = 3.5  # below the loudest band of any frame, in the mel's natural logarithms: 30 dB


def prompt_of(voice: Voice, config: FlowConfig) -> Voice:
    """Two frames for each code. A long recording is cut after its leading silence; the speaker is that of all of it."""
    codes = voice.tokens
    # On a device, an index out of range would end the process, and with it every request.
    if codes.min() < 0 or codes.max() >= config.vocab_size or len(voice.speaker) != config.spk_embed_dim:
        raise EngineError("the speech tokenizer or the speaker encoder does not belong to this flow")
    mel = voice.mel[torch.arange(CODE_FRAMES * len(codes)).clamp(max=len(voice.mel) - 1)]
    onset = int((mel.amax(1) >= mel.max() - _AUDIBLE).nonzero()[0]) // CODE_FRAMES
    start = max(0, min(onset, len(codes) - VOICE_CODES))
    end = start + VOICE_CODES
    return Voice(codes[start:end], mel[CODE_FRAMES * start : CODE_FRAMES * end].clone(), voice.speaker)


class PrimedVoices:
    """Those that turns hold, and as many recent ones as then make `room`."""

    def __init__(self, prime: Callable[[str], Past], room: int) -> None:
        self._prime, self._room = prime, room
        self._alive = WeakValueDictionary[str, Past]()
        self._recent = OrderedDict[str, Past]()

    def __len__(self) -> int:
        return len(self._alive)

    def get(self, key: str) -> Past:
        if (primed := self._alive.get(key)) is None:
            while len(self._alive) >= self._room and self._recent:
                self._recent.popitem(last=False)
            primed = self._alive[key] = self._prime(key)
        self._recent[key] = primed
        self._recent.move_to_end(key)
        return primed
