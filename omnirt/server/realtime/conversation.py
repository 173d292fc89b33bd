"""The conversation: its items, and their conversion to the chat messages of a prompt."""

import asyncio
from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Self
from unicodedata import east_asian_width

import msgspec

from omnirt.engine.engine import Engine
from omnirt.errors import InvalidRequestError
from omnirt.protocol.inputs import AudioInput, ChatMessage, ImageInput, ToolCall
from omnirt.server.http.websocket import Json

_CHARACTERS_PER_TOKEN = 16  # more than any ordinary text has
_SECONDS_PER_TOKEN = 0.16  # twice what a model that takes audio needs
_CONTEXT_WITHOUT_CHAT_MODEL = 1024
_LETTERS_PER_MS = 0.015  # in ordinary speech
_LETTERS_PER_SYLLABLE = 3  # A wide (CJK) character is one syllable.


@dataclass(slots=True)
class AudioAlignment:
    """Aligns an assistant item's transcript with its audio, so that truncation can keep the words that were played."""

    text: str = ""
    duration_ms: float = 0.0
    marks: list[tuple[float, int]] = field(default_factory=list)  # (ms of audio, characters spoken by then)
    acknowledged_ms: int | None = None  # the playback position, once it is known
    speed: float = 1.0
    complete: bool = False  # The audio has reached the end of the text.

    def text_played_by(self, ms: float) -> str:
        """Return the whole words in the first `ms` of audio. Between two marks, characters take equal time."""
        marks = self.marks or [(self.duration_ms, self._estimate_characters())]
        end = marks[-1][1] if ms > 0 else 0
        for (start_ms, first), (end_ms, last) in pairwise([(0.0, 0), *marks]):
            if start_ms <= ms < int(end_ms):
                end = first + int((last - first) * (ms - start_ms) / (end_ms - start_ms))
        played = self.text[:end]
        if end < len(self.text) and not self.text[end].isspace() and " " in self.text:
            played = played.rpartition(" ")[0] if played[-1:].strip() else played
        return played.rstrip()

    def _estimate_characters(self) -> int:
        """Estimate how many characters the audio covers, for a model without marks, whose text runs far ahead."""
        if self.complete:
            return len(self.text)
        letters = accumulate(_LETTERS_PER_SYLLABLE if east_asian_width(char) == "W" else 1 for char in self.text)
        return bisect_right(list(letters), self.duration_ms * self.speed * _LETTERS_PER_MS)


@dataclass(eq=False, slots=True)
class ConversationItem:
    """A message, function call or function output, with the media and state that events do not carry."""

    wire: Json  # the item as events carry it, without audio or image data
    images: dict[int, ImageInput] = field(default_factory=dict)  # by content index
    audio: dict[int, AudioInput] = field(default_factory=dict)  # by content index, for a model that takes audio
    transcription_tasks: list[asyncio.Task[None]] = field(default_factory=list)  # tasks that a cascade waits for
    untranscribed: set[int] = field(default_factory=set)  # content indices
    transcription_error: Exception | None = None
    alignment: AudioAlignment | None = None  # of an assistant item with audio
    dropped: bool = False  # The user moved on from this question before any of its answer was played.

    @property
    def id(self) -> str:
        return str(self.wire["id"])

    @property
    def role(self) -> str | None:
        return self.wire.get("role")

    @property
    def characters(self) -> int:
        texts = [self.wire.get("arguments", ""), self.wire.get("output", "")]
        return sum(map(len, [*texts, *map(_text_of, self.wire.get("content", []))]))

    @property
    def samples(self) -> int:
        return sum(len(audio.samples) for audio in self.audio.values())

    def truncate(self, ms: float) -> None:
        """Truncate the transcript to the words in the first `ms` of audio."""
        assert self.alignment is not None
        self.wire["content"][0]["transcript"] = self.alignment.text_played_by(ms)

    def parts(self) -> list[str | AudioInput | ImageInput]:
        media: dict[int, AudioInput | ImageInput] = {**self.images, **self.audio}
        parts = (media.get(index) or _text_of(part) for index, part in enumerate(self.wire["content"]))
        return [part for part in parts if part]


def user_message(item_id: str, content: list[Json]) -> ConversationItem:
    wire = {"id": item_id, "object": "realtime.item", "type": "message", "status": "completed"}
    return ConversationItem(wire | {"role": "user", "content": content})


def _text_of(part: Json) -> str:
    return part.get("text") or part.get("transcript") or ""


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def _superseded_questions(items: list[ConversationItem]) -> set[ConversationItem]:
    """The dropped questions that another question still follows. A late ack or an edit may have changed that."""
    dropped, followed = set(), False
    for item in reversed(items):
        if item.dropped and followed:
            dropped.add(item)
        elif item.role != "system" and (item.parts() if item.role else item.wire.get("status") != "incomplete"):
            followed = item.role == "user"
    return dropped


def to_chat_messages(items: list[ConversationItem]) -> list[ChatMessage]:
    """Skip empty messages and join neighbours of one role, since many templates need roles to alternate."""
    messages: list[ChatMessage] = []
    dropped = _superseded_questions(items)
    output_ids = {item.wire["call_id"] for item in items if item.wire["type"] == "function_call_output"}
    call_ids = {item.wire["call_id"] for item in items if item.wire["type"] == "function_call"}
    for item in items:
        wire = item.wire
        if wire["type"] == "function_call_output":
            if wire["call_id"] not in call_ids:  # Its function call was deleted or truncated.
                continue
            message = ChatMessage("tool", [wire["output"]], tool_call_id=wire["call_id"])
        elif wire["type"] == "function_call":
            # An interrupted function call stays only if its arguments are complete and the client has run it.
            if wire["status"] != "completed" and not (wire["call_id"] in output_ids and _is_json(wire["arguments"])):
                call_ids.discard(wire["call_id"])
                continue
            message = ChatMessage("assistant", [], [ToolCall(wire["call_id"], wire["name"], wire["arguments"])])
        elif item in dropped:  # The next question may be about its images.
            message = ChatMessage("user", [part for part in item.parts() if isinstance(part, ImageInput)])
        else:
            message = ChatMessage(wire["role"], item.parts())
        if not (message.parts or message.tool_calls):
            continue
        if messages and messages[-1].role == message.role != "tool":
            last = messages[-1]
            messages[-1] = ChatMessage(last.role, last.parts + message.parts, [*last.tool_calls, *message.tool_calls])
        else:
            messages.append(message)
    return messages


class ConversationHistory:
    """The items in order. `add` evicts the oldest, so it is bounded even if no response ever truncates it."""

    def __init__(self, max_items: int, max_characters: int, max_images: int, max_samples: int) -> None:
        self.items: list[ConversationItem] = []
        self.max_samples = max_samples
        self._max_items, self._max_characters, self._max_images = max_items, max_characters, max_images

    @classmethod
    def for_engine(cls, engine: Engine) -> Self:
        stage, limits = engine.info.tasks.get("chat"), engine.limits
        tokens = _CONTEXT_WITHOUT_CHAT_MODEL if stage is None else engine.info.stages[stage].max_model_len
        samples = int(engine.info.input_sample_rate * min(_SECONDS_PER_TOKEN * tokens, limits.max_audio_seconds))
        return cls(min(tokens // 2, 4096), _CHARACTERS_PER_TOKEN * tokens, limits.max_media_items, samples)

    def find(self, item_id: str, param: str = "item_id", code: str = "item_not_found") -> ConversationItem:
        if (item := next((item for item in self.items if item.id == item_id), None)) is None:
            raise InvalidRequestError(f"the conversation has no item {item_id!r}", param, code)
        return item

    def previous_id(self, item: ConversationItem) -> str | None:
        return next((earlier.id for earlier, later in pairwise(self.items) if later is item), None)

    def check_new(self, item: ConversationItem) -> None:
        if any(other.id == item.id for other in self.items):
            raise InvalidRequestError(f"the conversation already has an item {item.id!r}", "item.id", "bad_event")
        if item.characters > self._max_characters:
            cause = f"{item.characters} characters do not fit in the model's context"
            raise InvalidRequestError(cause, "item", "context_length_exceeded")
        if item.samples > self.max_samples:
            cause = "its audio is longer than the model's context or max_audio_seconds allows"
            raise InvalidRequestError(cause, "item", "context_length_exceeded")

    def add(self, item: ConversationItem, after: str | None = None) -> None:
        if after == "root":
            self.items.insert(0, item)
        elif after:
            self.items.insert(self.items.index(self.find(after, "previous_item_id")) + 1, item)
        else:
            self.items.append(item)
        excess = sum(other.characters for other in self.items) - 2 * self._max_characters
        samples = sum(other.samples for other in self.items)
        while excess > 0 or samples > self.max_samples or len(self.items) > self._max_items:
            oldest = self.items.pop(self.num_pinned)
            excess, samples = excess - oldest.characters, samples - oldest.samples
        images = [(other, index) for other in self.items for index in other.images]
        for other, index in images[: -self._max_images]:
            del other.images[index]

    @property
    def num_pinned(self) -> int:
        """1 if the first item is a system message, which counts as instructions and is never evicted; else 0."""
        return int(bool(self.items) and self.items[0].role == "system")

    def remove(self, items: list[ConversationItem]) -> None:
        removed = set(items)
        self.items = [item for item in self.items if item not in removed]
