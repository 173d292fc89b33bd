"""Code2wav's voices: the checkpoint's own recordings, the prompt that is cut from one, and the prefilled prompts."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakValueDictionary

import torch

from omnirt.errors import ConfigError, EngineError, InvalidRequestError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.media.audio import decode_audio
from omnirt.media.protocol import DecodeAudio
from omnirt.models.common.token2wav.voices import VoiceFeatures
from omnirt.models.minicpm_o.code2wav.config import CODE_FRAMES, SAMPLE_RATE, VOICE_CODES, VOICE_FILES, FlowConfig
from omnirt.models.minicpm_o.code2wav.flow import FlowCache
from omnirt.pipelines.base import Pipeline
from omnirt.pipelines.tts import VoiceNames
from omnirt.protocol.inputs import ReferenceAudio

_AUDIBLE_RANGE = 3.5  # below the loudest band of any frame, in the mel's natural logarithms: 30 dB


class BuiltinVoices(VoiceNames):
    """The recordings that come with the checkpoint."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(VOICE_FILES)
        self._checkpoint = checkpoint
        self._decoded: dict[str, ReferenceAudio] = {}

    def set_default(self, name: str) -> None:
        with suppress(InvalidRequestError):  # Any other name is a stored voice's, which the engine resolves.
            self.default = self.find(name.strip())

    def reference(self, voice: str | ReferenceAudio) -> ReferenceAudio:
        """The recording of a named voice, at `SAMPLE_RATE`. A caller's recording is returned as it is."""
        if not isinstance(voice, str):
            return voice
        name = self.find(voice)
        if name not in self._decoded:
            path = self._checkpoint.file(VOICE_FILES[name])
            min_s, max_s = Pipeline.reference_seconds
            try:
                samples = decode_audio(path.read_bytes(), DecodeAudio(sample_rate=SAMPLE_RATE, max_seconds=max_s))
            except InvalidRequestError as error:
                raise ConfigError(f"the voice {path} cannot be used: {error}") from error
            if len(samples) < min_s * SAMPLE_RATE:
                raise ConfigError(f"the voice {path} cannot be used: it lasts less than {min_s:g} s")
            self._decoded[name] = ReferenceAudio(samples)
        return self._decoded[name]


def cut_prompt(voice: VoiceFeatures, config: FlowConfig) -> VoiceFeatures:
    """The part of a voice that the flow continues: at most `VOICE_CODES`, after any leading silence.

    Each code gets two frames. The speaker embedding remains that of the whole recording.
    """
    codes = voice.tokens
    # On a device, an index out of range would end the process, and with it every request.
    if codes.min() < 0 or codes.max() >= config.vocab_size or len(voice.speaker) != config.spk_embed_dim:
        raise EngineError("the speech tokenizer or the speaker encoder does not belong to this flow")
    mel = voice.mel[torch.arange(CODE_FRAMES * len(codes)).clamp(max=len(voice.mel) - 1)]
    onset = int((mel.amax(1) >= mel.max() - _AUDIBLE_RANGE).nonzero()[0]) // CODE_FRAMES
    start = max(0, min(onset, len(codes) - VOICE_CODES))
    end = start + VOICE_CODES
    return VoiceFeatures(codes[start:end], mel[CODE_FRAMES * start : CODE_FRAMES * end].clone(), voice.speaker)


class VoicePromptCache:
    """Prefilled voices: all that turns are using, and the most recently used others, up to `capacity` in all."""

    def __init__(self, prefill: Callable[[str], FlowCache], capacity: int) -> None:
        self._prefill, self._capacity = prefill, capacity
        self._alive = WeakValueDictionary[str, FlowCache]()
        self._recent = OrderedDict[str, FlowCache]()

    def get(self, key: str) -> FlowCache:
        cache = self._alive.get(key)
        if cache is None:
            while len(self._alive) >= self._capacity and self._recent:
                self._recent.popitem(last=False)
            cache = self._alive[key] = self._prefill(key)
        self._recent[key] = cache
        self._recent.move_to_end(key)
        return cache
