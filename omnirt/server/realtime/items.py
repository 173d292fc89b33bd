"""A conversation's items: how a client writes them, how they are kept, and what a model is shown of them."""

import asyncio
from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Annotated, Literal
from unicodedata import east_asian_width

import msgspec
from pydantic import BaseModel, Field

from omnirt.errors import InvalidRequestError
from omnirt.protocol.inputs import AudioInput, ChatMessage, ImageInput, ToolCall
from omnirt.server.http.websocket import Json

_LETTERS_PER_MS = 0.015  # in ordinary speech
_LETTERS_PER_SYLLABLE = 3  # which is what a wide character stands for

Id = Annotated[str, Field(min_length=1, max_length=128)]


class Content(BaseModel):
    type: Literal["input_text", "output_text", "text", "input_audio", "output_audio", "audio", "input_image"]
    text: str | None = None
    audio: str | None = None
    transcript: str | None = None
    image_url: str | None = None
    detail: Literal["auto", "low", "high"] | None = None


class NewMessage(BaseModel):
    type: Literal["message"]
    id: Id | None = None
    role: Literal["system", "user", "assistant"]
    content: list[Content] = Field(max_length=64)


class NewCall(BaseModel):
    type: Literal["function_call"]
    id: Id | None = None
    call_id: Id | None = None
    name: Id
    arguments: str


class NewOutput(BaseModel):
    type: Literal["function_call_output"]
    id: Id | None = None
    call_id: Id
    output: str


NewItem = NewMessage | NewCall | NewOutput


@dataclass(slots=True)
class Speech:
    """Where a spoken answer's words lie in its audio."""

    text: str = ""
    duration_ms: float = 0.0
    marks: list[tuple[float, int]] = field(default_factory=list)  # by this many ms, that many characters are said
    acknowledged_ms: int | None = None
    speed: float = 1.0
    whole: bool = False  # the audio has reached the end of the text

    def said_by(self, ms: float) -> str:
        """Whole words. Within a clause, time is shared out by length."""
        marks = self.marks or [(self.duration_ms, self._voiced())]
        end = marks[-1][1] if ms > 0 else 0
        for (began, first), (ended, last) in pairwise([(0.0, 0), *marks]):
            if began <= ms < int(ended):
                end = first + int((last - first) * (ms - began) / (ended - began))
        said = self.text[:end]
        if end < len(self.text) and not self.text[end].isspace() and " " in self.text:
            said = said.rpartition(" ")[0] if said[-1:].strip() else said
        return said.rstrip()

    def _voiced(self) -> int:
        """How many characters the audio holds, where the model does not tell. Its text runs far ahead of its voice."""
        if self.whole:
            return len(self.text)
        letters = accumulate(_LETTERS_PER_SYLLABLE if east_asian_width(each) == "W" else 1 for each in self.text)
        return bisect_right(list(letters), self.duration_ms * self.speed * _LETTERS_PER_MS)


@dataclass(eq=False, slots=True)
class Item:
    shown: Json  # as events carry it, without audio or picture data
    pictures: dict[int, ImageInput] = field(default_factory=dict)  # by their place in the content
    sounds: dict[int, AudioInput] = field(default_factory=dict)  # likewise, for a model that hears them itself
    transcribing: list[asyncio.Task[None]] = field(default_factory=list)  # for a model that reads the transcripts
    untranscribed: set[int] = field(default_factory=set)  # places in the content
    failure: Exception | None = None  # of a transcription
    speech: Speech | None = None
    dropped: bool = False  # a question that the user gave up before any of its answer was heard

    @property
    def id(self) -> str:
        name: str = self.shown["id"]
        return name

    @property
    def role(self) -> str | None:
        return self.shown.get("role")

    @property
    def characters(self) -> int:
        texts = [self.shown.get("arguments", ""), self.shown.get("output", "")]
        return sum(map(len, [*texts, *map(_text_of, self.shown.get("content", []))]))

    @property
    def samples(self) -> int:
        return sum(len(sound.samples) for sound in self.sounds.values())

    def cut(self, ms: float) -> None:
        """Keep of a spoken answer what had been said by then."""
        assert self.speech is not None
        self.shown["content"][0]["transcript"] = self.speech.said_by(ms)

    def parts(self) -> list[str | AudioInput | ImageInput]:
        media: dict[int, AudioInput | ImageInput] = {**self.pictures, **self.sounds}
        found = (media.get(place) or _text_of(part) for place, part in enumerate(self.shown["content"]))
        return [part for part in found if part]


def user_message(item_id: str, content: list[Json]) -> Json:
    shown = {"id": item_id, "object": "realtime.item", "type": "message", "status": "completed"}
    return shown | {"role": "user", "content": content}


def _text_of(part: Json) -> str:
    return part.get("text") or part.get("transcript") or ""


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def _dropped(items: list[Item]) -> set[Item]:
    """Those of the dropped questions that another follows. A late acknowledgement or an edit may have changed that."""
    dropped, followed = set(), False
    for item in reversed(items):
        if item.dropped and followed:
            dropped.add(item)
        elif item.role != "system" and (item.parts() if item.role else item.shown.get("status") != "incomplete"):
            followed = item.role == "user"
    return dropped


def turns_of(items: list[Item]) -> list[ChatMessage]:
    """Messages that say nothing are left out, and neighbours joined: many templates want roles to alternate."""
    turns: list[ChatMessage] = []
    dropped = _dropped(items)
    answered = {item.shown["call_id"] for item in items if item.shown["type"] == "function_call_output"}
    called = {item.shown["call_id"] for item in items if item.shown["type"] == "function_call"}
    for item in items:
        shown = item.shown
        if shown["type"] == "function_call_output":
            if shown["call_id"] not in called:  # Its call was deleted, or has slid out.
                continue
            turn = ChatMessage("tool", [shown["output"]], tool_call_id=shown["call_id"])
        elif shown["type"] == "function_call":
            if shown["status"] != "completed" and not (shown["call_id"] in answered and _is_json(shown["arguments"])):
                called.discard(shown["call_id"])  # It was cut short. If it was whole and the client ran it, it stays.
                continue
            turn = ChatMessage("assistant", [], [ToolCall(shown["call_id"], shown["name"], shown["arguments"])])
        elif item in dropped:  # The next question may be about its pictures.
            turn = ChatMessage("user", [part for part in item.parts() if isinstance(part, ImageInput)])
        else:
            turn = ChatMessage(shown["role"], item.parts())
        if not (turn.parts or turn.tool_calls):
            continue
        if turns and turns[-1].role == turn.role != "tool":
            turns[-1] = ChatMessage(turn.role, turns[-1].parts + turn.parts, [*turns[-1].tool_calls, *turn.tool_calls])
        else:
            turns.append(turn)
    return turns


class History:
    """It is bounded even if no response ever slides it."""

    def __init__(self, most_items: int, most_characters: int, most_pictures: int, most_samples: int) -> None:
        self.items: list[Item] = []
        self.most_samples = most_samples
        self._most_items, self._most_characters, self._most_pictures = most_items, most_characters, most_pictures

    def find(self, item_id: str, param: str = "item_id") -> Item:
        if (item := next((item for item in self.items if item.id == item_id), None)) is None:
            raise InvalidRequestError(f"the conversation has no item {item_id!r}", param, "item_not_found")
        return item

    def before(self, item: Item) -> str | None:
        return next((earlier.id for earlier, later in pairwise(self.items) if later is item), None)

    def check_new(self, item: Item) -> None:
        if any(other.id == item.id for other in self.items):
            raise InvalidRequestError(f"the conversation already has an item {item.id!r}", "item.id", "bad_event")
        if item.characters > self._most_characters:
            cause = f"{item.characters} characters do not fit in the model's context"
            raise InvalidRequestError(cause, "item", "context_length_exceeded")
        if item.samples > self.most_samples:
            cause = "its audio is longer than the model's context or max_audio_seconds allows"
            raise InvalidRequestError(cause, "item", "context_length_exceeded")

    def add(self, item: Item, after: str | None = None) -> None:
        place = 0 if after == "root" else self.items.index(self.find(after, "previous_item_id")) + 1 if after else None
        self.items.insert(len(self.items) if place is None else place, item)
        excess = sum(other.characters for other in self.items) - 2 * self._most_characters
        samples = sum(other.samples for other in self.items)
        while excess > 0 or samples > self.most_samples or len(self.items) > self._most_items:
            oldest = self.items.pop(self.pinned)
            excess, samples = excess - oldest.characters, samples - oldest.samples
        pictures = [(other, place) for other in self.items for place in other.pictures]
        for other, place in pictures[: -self._most_pictures]:
            del other.pictures[place]

    @property
    def pinned(self) -> int:
        """A system message at the very start counts as instructions, and never slides out."""
        return int(bool(self.items) and self.items[0].role == "system")

    def forget(self, items: list[Item]) -> None:
        gone = set(items)
        self.items = [item for item in self.items if item not in gone]
