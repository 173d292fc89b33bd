"""Turns a client's events into what is to be spoken, in order."""

from collections import deque
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

from omnirt.engine.engine import Engine
from omnirt.engine.requests.validation import validate
from omnirt.errors import InvalidRequestError
from omnirt.protocol.inputs import ReferenceAudio, SpeechOptions
from omnirt.server.http.bodies import abridged
from omnirt.server.http.websocket import Json
from omnirt.server.routes.audio_output import AudioOutput
from omnirt.server.routes.speech import SpeechFields
from omnirt.text.segmenter import Granularity, SentenceSplitter
from omnirt.text.speech_cleanup import has_ssml, without_markup

_MOST_RECORDINGS = 8  # that waiting sentences hold


class _Config(SpeechFields):
    type: str
    stream_audio: bool = False
    split_granularity: Granularity = "none"
    word_timestamps: Literal[False] | None = None


class _Text(BaseModel):
    text: str


@dataclass(frozen=True, slots=True)
class Delivery:
    options: SpeechOptions
    output: AudioOutput
    streamed: bool
    ignored: list[str]


@dataclass(frozen=True, slots=True)
class Sentence:
    text: str
    delivery: Delivery


class EndOfUtterance:
    text = " "  # It counts as a character, so that ends cannot pile up without limit.


class Script:
    def __init__(self, engine: Engine, most_characters: int) -> None:
        self.closed = False
        self._engine = engine
        self._most_characters = most_characters
        self._delivery: Delivery | None = None
        self._sentences = SentenceSplitter("none")
        self._in_utterance = False
        self._cues: deque[Sentence | EndOfUtterance] = deque()
        self._characters = 0

    @property
    def idle(self) -> bool:
        return not (self._in_utterance or self._cues)

    async def apply(self, event: Json) -> None:
        """An event that is refused changes nothing."""
        if self.closed:
            raise InvalidRequestError("no event may follow session.close", code="bad_event")
        match event["type"]:
            case "session.config":
                await self._configure(validate(_Config, event))
            case "input.text":
                self._write(validate(_Text, event).text)
            case "input.done":
                self._end()
            case "session.close":
                self.closed = True
            case other:
                known = "session.config, input.text, input.done and session.close"
                raise InvalidRequestError(f"{other[:100]!r} is not one of {known}", "type", "unknown_event")

    def take(self) -> Sentence | EndOfUtterance | None:
        while self._cues:
            cue = self._cues.popleft()
            self._characters -= len(cue.text)
            # SSML goes on, to be refused.
            if isinstance(cue, EndOfUtterance) or has_ssml(cue.text) or any(map(str.isalnum, without_markup(cue.text))):
                return cue
        return None

    async def _configure(self, config: _Config) -> None:
        if self._in_utterance:
            raise InvalidRequestError("an utterance is in progress; send input.done first", code="bad_event")
        options, output = config.options(), config.output("pcm" if config.stream_audio else "wav")
        if not isinstance(options.voice, str):
            waiting = (cue.delivery.options.voice for cue in self._cues if isinstance(cue, Sentence))
            if len({id(voice) for voice in waiting if isinstance(voice, ReferenceAudio)}) >= _MOST_RECORDINGS:
                cause = f"text in {_MOST_RECORDINGS} cloned voices may wait to be spoken; wait for audio"
                raise InvalidRequestError(cause, code="input_backpressure")
        options, ignored = await self._engine.validate_speech(options), config.without_effect(self._engine.info)
        language = await self._engine.voice_language(options.voice) if isinstance(options.voice, str) else None
        self._delivery = Delivery(options, output, config.stream_audio, abridged(ignored))
        self._sentences = SentenceSplitter(config.split_granularity, language)

    def _write(self, text: str) -> None:
        delivery = self._admit(len(self._sentences.buffer) + len(text))
        self._in_utterance |= bool(text)
        self._add(*(Sentence(piece, delivery) for piece in self._sentences.write(text)))

    def _end(self) -> None:
        delivery = self._admit(0)
        self._in_utterance = False
        self._add(*(Sentence(piece, delivery) for piece in self._sentences.end()), EndOfUtterance())

    def _admit(self, characters: int) -> Delivery:
        if self._delivery is None:
            raise InvalidRequestError("send a valid session.config first", code="bad_event")
        if self._characters + characters > self._most_characters:
            cause = f"at most {self._most_characters} characters may wait to be spoken; send less, or wait for audio"
            raise InvalidRequestError(cause, code="input_backpressure")
        return self._delivery

    def _add(self, *cues: Sentence | EndOfUtterance) -> None:
        self._cues += cues
        self._characters += sum(len(cue.text) for cue in cues)
