"""Resolves a request's voice name or reference audio to what the pipeline takes, and manages the stored voices."""

import asyncio
import difflib
import hashlib
import logging
import time
import unicodedata
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from omnirt.config.schema import Limits
from omnirt.engine.requests.validation import error_param
from omnirt.errors import InvalidRequestError, OmnirtError
from omnirt.media.decoder import MediaDecoder
from omnirt.media.fetch import UrlPolicy, fetch
from omnirt.media.protocol import Samples
from omnirt.pipelines.base import OPENAI_VOICES, Pipeline
from omnirt.protocol.inputs import DEFAULT_VOICE, InlineVoice, ReferenceAudio, SpeechInput
from omnirt.protocol.sampling import SamplingParams
from omnirt.services.storage import default_data_dir, io_errors
from omnirt.services.voices.store import VERSION, DamagedVoice, StoredVoice, VoiceStore, normalize_name

logger = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_NAME_LENGTH = 128
_MAX_CACHED_SAMPLE_BYTES = 128 * 2**20
_MAX_CACHED_TRANSCRIPTS = 1024
_SILENCE = 1e-3  # -60 dB, in the loudest tenth of a second


class ContentCache(Generic[T]):
    """An LRU cache of async results, keyed by the hash of a file's content. Failures are not cached."""

    def __init__(self, compute: Callable[[bytes], Awaitable[T]], capacity: int, size_of: Callable[[T], int]) -> None:
        self._compute, self._free, self._size_of = compute, capacity, size_of
        self._values = OrderedDict[bytes, T]()
        self._locks = WeakValueDictionary[bytes, asyncio.Lock]()

    async def get(self, data: bytes) -> T:
        key = (await asyncio.to_thread(hashlib.sha256, data)).digest()
        # Concurrent callers wait for the first. If it is cancelled, the next one takes over.
        async with self._locks.setdefault(key, asyncio.Lock()):
            if key not in self._values:
                self._values[key] = await self._compute(data)
                self._free -= self._size_of(self._values[key])
            self._values.move_to_end(key)
            while self._free < 0 and len(self._values) > 1:
                self._free += self._size_of(self._values.popitem(last=False)[1])
            return self._values[key]


class VoiceLibrary:
    """A name means a built-in voice of the model, else a stored voice, else the default if it is one of OpenAI's."""

    def __init__(
        self,
        pipeline: Pipeline,
        decoder: MediaDecoder,
        transcribe: Callable[[bytes], Awaitable[str]],
        limits: Limits,
        policy: UrlPolicy,
        data_dir: Path | None,
        default: str | None,
    ) -> None:
        self._pipeline, self._limits, self._policy = pipeline, limits, policy
        self._decoder, self._transcribe = decoder, transcribe
        # Requests share the cached samples, so nobody may write to them.
        self._samples = ContentCache[Samples](self._decode, _MAX_CACHED_SAMPLE_BYTES, lambda samples: samples.nbytes)
        self._transcripts = ContentCache[str](self._transcribe_or_reject, _MAX_CACHED_TRANSCRIPTS, lambda _: 1)
        self._store = VoiceStore(data_dir or default_data_dir()) if pipeline.reference_sample_rate else None
        self._builtin = {normalize_name(name): name for name in pipeline.voices()}
        self._write_lock = asyncio.Lock()  # Only one thread at a time waits for the folder's lock.
        self.default = (default if self._store else None) or next(iter(self._builtin.values()), DEFAULT_VOICE)

    def log_status(self) -> None:
        """Log the number of stored voices, and any problem with them. This blocks."""
        try:
            if self._store:
                logger.info("Stored voices: %d in %s", len(self.stored()), self._store.folder)
                if self.default != DEFAULT_VOICE:
                    self._find(self.default)
        except OmnirtError as error:
            logger.warning("%s", error)

    def stored(self) -> list[StoredVoice]:
        """List the usable stored voices. This blocks."""
        return self.scan()[0]

    def scan(self) -> tuple[list[StoredVoice], list[DamagedVoice]]:
        """List the usable stored voices and the damaged ones. This blocks."""
        voices, damaged = self._store.scan() if self._store else ([], [])
        return [voice for voice in voices if normalize_name(voice.name) not in self._builtin], damaged

    def names(self, stored: list[StoredVoice]) -> list[str]:
        """The names of the built-in voices and of `stored`, with the default first."""
        names, default = [*self._builtin.values(), *(voice.name for voice in stored)], normalize_name(self.default)
        return sorted(names, key=lambda name: normalize_name(name) != default)

    def has_default(self) -> bool:
        """Whether a request may omit its voice. This blocks."""
        try:
            return "speech" in self._pipeline.tasks and bool(self._find(DEFAULT_VOICE))
        except OmnirtError:
            return False

    async def find(self, name: str) -> str:
        return await asyncio.to_thread(self._find, name) if self._store else self._pipeline.find_voice(name)

    async def resolve(
        self, voice: str | InlineVoice | ReferenceAudio, transcribed: bool = True
    ) -> str | ReferenceAudio:
        """Return a built-in name, or reference audio: with a transcript if `transcribed` and the model needs one."""
        transcribed = transcribed and self._pipeline.needs_transcript
        if isinstance(voice, ReferenceAudio):
            return voice
        if isinstance(voice, InlineVoice):
            return await self._load_reference(voice, transcribed)
        name = await self.find(voice)
        if self._store is None or normalize_name(name) in self._builtin:
            return name
        if (found := await asyncio.to_thread(self._store.read, name)) is None:
            raise InvalidRequestError(f"the voice {name!r} has just been deleted", "voice")
        stored, recording = found
        with error_param("voice"):
            return ReferenceAudio(await self._samples.get(recording), (transcribed and stored.ref_text) or None)

    async def add(
        self, name: str, recording: bytes, transcript: str | None, consent: str | None, description: str | None
    ) -> StoredVoice:
        store, name = self.require_store("audio_sample"), self._check_new_name(name)
        if len(recording) > (limit := self._limits.max_voice_bytes):
            cause = f"the file has {len(recording)} bytes, and the limit is {limit} (limits.max_voice_bytes)"
            raise InvalidRequestError(cause, "audio_sample", "too_large")
        reference = await self._load_reference(InlineVoice(recording, transcript, "audio_sample"), True, storing=True)
        assert reference.transcript is not None
        # A voice that the model would reject at every use must not replace one that works.
        dummy_input, sampling = SpeechInput("Hello", reference), [SamplingParams()] * len(self._pipeline.stages)
        await asyncio.to_thread(self._pipeline.speak, dummy_input, sampling)
        digest, now = (await asyncio.to_thread(hashlib.sha256, recording)).hexdigest(), int(time.time())
        voice = StoredVoice(VERSION, name, now, reference.transcript, len(recording), digest, consent, description)
        async with self._write_lock:
            with error_param("name"):
                await asyncio.to_thread(store.put, voice, recording, self._limits.max_voices)
        return voice

    async def delete(self, name: str) -> str:
        """Delete a stored voice, and return its name as it was stored."""
        store = self.require_store("voice")
        if normalize_name(name) in self._builtin:
            raise InvalidRequestError(f"{name!r} is the model's own, and cannot be deleted", "voice")
        async with self._write_lock:
            voice = await asyncio.to_thread(store.delete, name)
        if voice is None:
            raise InvalidRequestError(f"no stored voice is named {name[:_MAX_NAME_LENGTH]!r}", "voice", "not_found")
        return voice.name or name

    def require_store(self, param: str) -> VoiceStore:
        """Return the store, or reject `param` if the pipeline cannot clone voices."""
        if self._store is None:
            cause = "this pipeline cannot clone a voice; use one that it lists, or serve a model that clones voices"
            raise InvalidRequestError(cause, param, "unsupported")
        return self._store

    def _find(self, name: str) -> str:
        if self._store is None:
            return self._pipeline.find_voice(name)
        name = name[: 4 * _MAX_NAME_LENGTH]
        candidates = [name, self.default] if normalize_name(name) in OPENAI_VOICES else [name]
        for candidate in candidates:
            if builtin := self._builtin.get(normalize_name(candidate)):
                return builtin
            if stored := self._store.find(candidate):
                return stored.name
        hint = "store one with POST /v1/audio/voices, or send ref_audio to /v1/audio/speech"
        if normalize_name(candidates[-1]) == DEFAULT_VOICE:
            cause = f"there is no default voice, which --voice sets; name a stored voice, {hint}"
        elif normalize_name(candidates[-1]) == normalize_name(self.default):
            cause = f"the default voice {self.default!r} is not stored; store it with POST /v1/audio/voices"
        else:
            names = {normalize_name(known): known for known in self.names(self.stored())}
            similar = difflib.get_close_matches(normalize_name(name), names, n=1)
            cause = f"no voice is named {name[:100]!r}; {f'did you mean {names[similar[0]]}?' if similar else hint}"
        raise InvalidRequestError(cause, "voice")

    async def _load_reference(self, sample: InlineVoice, transcribed: bool, storing: bool = False) -> ReferenceAudio:
        self.require_store(sample.source_param)
        limits = self._limits
        with error_param(sample.transcript_param):
            transcript = self._clean_transcript(sample.transcript or "") if transcribed else None
        with error_param(sample.source_param):
            data, max_bytes = sample.source, limits.max_media_bytes
            if isinstance(data, str):
                data = await fetch(data, policy=self._policy, max_bytes=max_bytes, timeout_s=limits.fetch_timeout_s)
            elif len(data) > max_bytes and not storing:
                cause = f"the file has {len(data)} bytes, and the limit is {max_bytes} (limits.max_media_bytes)"
                raise InvalidRequestError(cause, code="too_large")
            samples = await self._samples.get(data)
            missing = transcript == "" and self._pipeline.needs_transcript
            if missing and "transcription" in self._pipeline.tasks:
                transcript = await self._transcripts.get(data)
        if missing and not transcript:
            cause = "give the words of the recording, or serve a model that transcribes it with --asr"
            if not storing:
                cause += "; none are needed with " + "instructions or " * self._pipeline.takes_instructions
                cause += "x_vector_only_mode: true"
            raise InvalidRequestError(cause, sample.transcript_param, "missing_required_parameter")
        return ReferenceAudio(samples, transcript)

    async def _decode(self, data: bytes) -> Samples:
        rate, (min_s, max_s) = self._pipeline.reference_sample_rate, self._pipeline.reference_seconds
        with io_errors("the recording cannot be decoded now"):
            samples = await self._decoder.audio(data, sample_rate=rate, max_seconds=max_s)
        if len(samples) < min_s * rate:
            seconds = len(samples) * 100 // rate / 100
            raise InvalidRequestError(f"the recording lasts {seconds:g} s; a voice needs {min_s:g} to {max_s:g} s")
        if await asyncio.to_thread(_loudness, samples, rate) < _SILENCE:
            raise InvalidRequestError("the recording is silent")
        return samples

    async def _transcribe_or_reject(self, data: bytes) -> str:
        if not (text := await self._transcribe(data)):
            raise InvalidRequestError("no speech was recognised in the recording; give its words in ref_text")
        return text

    def _clean_transcript(self, transcript: str) -> str:
        """A transcript is often the content of a text file, with a byte order mark and line ends."""
        if len(transcript) > (limit := self._limits.max_speech_characters):
            cause = f"{len(transcript)} characters exceed the limit of {limit}"
            raise InvalidRequestError(cause, code="limit_exceeded")
        return _check_printable(" ".join(transcript.removeprefix("\ufeff").split()))

    def _check_new_name(self, name: str) -> str:
        with error_param("name"):
            if not 0 < len(name := name.strip()) <= _MAX_NAME_LENGTH:
                raise InvalidRequestError(f"a name has 1 to {_MAX_NAME_LENGTH} characters")
            if name in (".", ".."):
                raise InvalidRequestError(f"no URL can end in {name!r}, so it could not be deleted; choose another")
            if normalize_name(name) == DEFAULT_VOICE:
                raise InvalidRequestError(f"{name!r} means the voice that --voice sets; choose another")
            if normalize_name(name) in self._builtin:
                raise InvalidRequestError(f"{name!r} is a voice of the model itself; choose another")
            return _check_printable(name)


def _check_printable(text: str) -> str:
    if control := next((character for character in text if unicodedata.category(character) in ("Cc", "Cs")), None):
        raise InvalidRequestError(f"it holds the control character U+{ord(control):04X}; send plain text in UTF-8")
    return text


def _loudness(samples: Samples, rate: int) -> float:
    return max(float(window.std()) for window in np.array_split(samples, 1 + 10 * len(samples) // rate))
