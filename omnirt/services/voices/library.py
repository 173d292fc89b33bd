"""From what a caller names or brings to the voice that a pipeline speaks in."""

import asyncio
import difflib
import hashlib
import logging
import time
import unicodedata
from pathlib import Path

from omnirt.config.schema import Limits
from omnirt.engine.requests.validation import error_param
from omnirt.errors import InvalidRequestError, OmnirtError
from omnirt.media.fetch import UrlPolicy, fetch
from omnirt.pipelines.base import OPENAI_VOICES, Pipeline
from omnirt.protocol.inputs import DEFAULT_VOICE, InlineVoice, ReferenceAudio, SpeechInput
from omnirt.protocol.sampling import SamplingParams
from omnirt.services.storage import default_data_dir
from omnirt.services.voices.recordings import Recordings
from omnirt.services.voices.store import VERSION, DamagedVoice, StoredVoice, VoiceStore, folded

logger = logging.getLogger(__name__)

_LONGEST_NAME = 128


class VoiceLibrary:
    """A name means the model's own voice, else a stored one, else, if it is one of OpenAI's, the default."""

    def __init__(
        self,
        pipeline: Pipeline,
        recordings: Recordings,
        limits: Limits,
        policy: UrlPolicy,
        data_dir: Path | None,
        default: str | None,
    ) -> None:
        self._pipeline, self._recordings, self._limits, self._policy = pipeline, recordings, limits, policy
        self._store = VoiceStore(data_dir or default_data_dir()) if pipeline.reference_sample_rate else None
        self._own = {folded(name): name for name in pipeline.voices()}
        self._changing = asyncio.Lock()  # Waiting for the folder's lock takes a thread.
        self.default = (default if self._store else None) or next(iter(self._own.values()), DEFAULT_VOICE)

    def report(self) -> None:
        """Log what is wrong with the stored voices. It blocks."""
        try:
            if self._store:
                logger.info("Stored voices: %d in %s", len(self.stored()), self._store.folder)
                if self.default != DEFAULT_VOICE:
                    self._find(self.default)
        except OmnirtError as error:
            logger.warning("%s", error)

    def stored(self) -> list[StoredVoice]:
        """It blocks."""
        return self.scan()[0]

    def scan(self) -> tuple[list[StoredVoice], list[DamagedVoice]]:
        """The stored voices that can be used, and the damaged ones. It blocks."""
        voices, damaged = self._store.scan() if self._store else ([], [])
        return [voice for voice in voices if folded(voice.name) not in self._own], damaged

    def names(self, stored: list[StoredVoice]) -> list[str]:
        names, default = [*self._own.values(), *(voice.name for voice in stored)], folded(self.default)
        return sorted(names, key=lambda name: folded(name) != default)

    def has_default(self) -> bool:
        """It blocks."""
        try:
            return "speech" in self._pipeline.tasks and bool(self._find(DEFAULT_VOICE))
        except OmnirtError:
            return False

    async def find(self, name: str) -> str:
        return await asyncio.to_thread(self._find, name) if self._store else self._pipeline.find_voice(name)

    async def resolve(
        self, voice: str | InlineVoice | ReferenceAudio, transcribed: bool = True
    ) -> str | ReferenceAudio:
        """A reference has a transcript if, and only if, it is to be `transcribed` and the pipeline needs one."""
        transcribed = transcribed and self._pipeline.needs_transcript
        if isinstance(voice, ReferenceAudio):
            return voice
        if isinstance(voice, InlineVoice):
            return await self._brought(voice, transcribed)
        name = await self.find(voice)
        if self._store is None or folded(name) in self._own:
            return name
        if (found := await asyncio.to_thread(self._store.read, name)) is None:
            raise InvalidRequestError(f"the voice {name!r} has just been deleted", "voice")
        with error_param("voice"):
            return ReferenceAudio(await self._recordings.samples(found[1]), (transcribed and found[0].ref_text) or None)

    async def add(
        self, name: str, recording: bytes, transcript: str | None, consent: str | None, description: str | None
    ) -> StoredVoice:
        store, name = self.cloning_store("audio_sample"), self._new_name(name)
        if len(recording) > (limit := self._limits.max_voice_bytes):
            cause = f"the file has {len(recording)} bytes, and the limit is {limit} (limits.max_voice_bytes)"
            raise InvalidRequestError(cause, "audio_sample", "too_large")
        reference = await self._brought(InlineVoice(recording, transcript, "audio_sample"), True, storing=True)
        assert reference.transcript is not None
        # What the model would refuse at every use must not replace a voice that works.
        trial, sampling = SpeechInput("Hello", reference), [SamplingParams()] * len(self._pipeline.stages)
        await asyncio.to_thread(self._pipeline.speak, trial, sampling)
        digest, now = (await asyncio.to_thread(hashlib.sha256, recording)).hexdigest(), int(time.time())
        voice = StoredVoice(VERSION, name, now, reference.transcript, len(recording), digest, consent, description)
        async with self._changing:
            with error_param("name"):
                await asyncio.to_thread(store.put, voice, recording, self._limits.max_voices)
        return voice

    async def delete(self, name: str) -> str:
        """It returns the name as it was stored."""
        store = self.cloning_store("voice")
        if folded(name) in self._own:
            raise InvalidRequestError(f"{name!r} is the model's own, and cannot be deleted", "voice")
        async with self._changing:
            voice = await asyncio.to_thread(store.delete, name)
        if voice is None:
            raise InvalidRequestError(f"no stored voice is named {name[:_LONGEST_NAME]!r}", "voice", "not_found")
        return voice.name or name

    def cloning_store(self, param: str) -> VoiceStore:
        if self._store is None:
            cause = "this pipeline cannot clone a voice; use one that it lists, or serve a model that clones voices"
            raise InvalidRequestError(cause, param, "unsupported")
        return self._store

    def _find(self, name: str) -> str:
        if self._store is None:
            return self._pipeline.find_voice(name)
        name = name[: 4 * _LONGEST_NAME]
        wanted = [name, self.default] if folded(name) in OPENAI_VOICES else [name]
        for each in wanted:
            if own := self._own.get(folded(each)):
                return own
            if stored := self._store.find(each):
                return stored.name
        ways_out = "store one with POST /v1/audio/voices, or send ref_audio to /v1/audio/speech"
        if folded(wanted[-1]) == DEFAULT_VOICE:
            cause = f"there is no default voice, which --voice sets; name a stored voice, {ways_out}"
        elif folded(wanted[-1]) == folded(self.default):
            cause = f"the default voice {self.default!r} is not stored; store it with POST /v1/audio/voices"
        else:
            names = {folded(known): known for known in self.names(self.stored())}
            near = difflib.get_close_matches(folded(name), names, n=1)
            cause = f"no voice is named {name[:100]!r}; {f'did you mean {names[near[0]]}?' if near else ways_out}"
        raise InvalidRequestError(cause, "voice")

    async def _brought(self, sample: InlineVoice, transcribed: bool, storing: bool = False) -> ReferenceAudio:
        self.cloning_store(sample.source_param)
        limits = self._limits
        with error_param(sample.transcript_param):
            transcript = self._tidied(sample.transcript or "") if transcribed else None
        with error_param(sample.source_param):
            data, most = sample.source, limits.max_media_bytes
            if isinstance(data, str):
                data = await fetch(data, policy=self._policy, max_bytes=most, timeout_s=limits.fetch_timeout_s)
            elif len(data) > most and not storing:
                cause = f"the file has {len(data)} bytes, and the limit is {most} (limits.max_media_bytes)"
                raise InvalidRequestError(cause, code="too_large")
            samples = await self._recordings.samples(data)
            missing = transcript == "" and self._pipeline.needs_transcript
            if missing and "transcription" in self._pipeline.tasks:
                transcript = await self._recordings.transcript(data)
        if missing and not transcript:
            cause = "give the words of the recording, or serve a model that hears them with --asr"
            if not storing:
                cause += "; none are needed with " + "instructions or " * self._pipeline.takes_instructions
                cause += "x_vector_only_mode: true"
            raise InvalidRequestError(cause, sample.transcript_param, "missing_required_parameter")
        return ReferenceAudio(samples, transcript)

    def _tidied(self, transcript: str) -> str:
        """It is often a text file's content, with its byte order mark and line ends."""
        if len(transcript) > (limit := self._limits.max_speech_characters):
            cause = f"{len(transcript)} characters exceed the limit of {limit}"
            raise InvalidRequestError(cause, code="limit_exceeded")
        return _printable(" ".join(transcript.removeprefix("\ufeff").split()))

    def _new_name(self, name: str) -> str:
        with error_param("name"):
            if not 0 < len(name := name.strip()) <= _LONGEST_NAME:
                raise InvalidRequestError(f"a name has 1 to {_LONGEST_NAME} characters")
            if name in (".", ".."):
                raise InvalidRequestError(f"no URL can end in {name!r}, so it could not be deleted; choose another")
            if folded(name) == DEFAULT_VOICE:
                raise InvalidRequestError(f"{name!r} means the voice that --voice sets; choose another")
            if folded(name) in self._own:
                raise InvalidRequestError(f"{name!r} is a voice of the model itself; choose another")
            return _printable(name)


def _printable(text: str) -> str:
    if odd := next((character for character in text if unicodedata.category(character) in ("Cc", "Cs")), None):
        raise InvalidRequestError(f"it holds the control character U+{ord(odd):04X}; send plain text in UTF-8")
    return text
