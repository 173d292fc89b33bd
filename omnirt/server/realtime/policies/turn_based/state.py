"""The state machine of a turn-based session. Events go in and actions come out; it does no I/O and reads no clock.

    IDLE -> LISTENING -> TRANSCRIBING -> RESPONDING -> IDLE

The user and the model may overlap, so each has its own state, and `TurnPhase` is derived from both.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, Literal, TypeVar

ItemT = TypeVar("ItemT", bound=Hashable)
RequestT = TypeVar("RequestT")

InputKind = Literal[
    "pending",  # waiting for its transcript
    "empty",  # noise, or a failed transcript
    "background",  # an image, or a function's output
    "fragment",  # words that begin or end in the middle of a sentence
    "message",
]


class TurnPhase(Enum):
    IDLE = auto()
    LISTENING = auto()
    TRANSCRIBING = auto()
    RESPONDING = auto()


@dataclass(frozen=True, slots=True)
class StartResponse(Generic[ItemT, RequestT]):
    inputs: tuple[ItemT, ...]  # the items that no earlier response was started for
    turn_ended_at: float
    request: RequestT | None  # the client's, if it requested this response or the one that this restarts


@dataclass(frozen=True, slots=True)
class InterruptResponse:
    """Cancel the active response. The caller must then report `response_ended`."""


@dataclass(frozen=True, slots=True)
class DropQuestion(Generic[ItemT]):
    """Leave an abandoned question out of the prompt. The model would otherwise answer it instead of the next one."""

    items: tuple[ItemT, ...]


@dataclass(frozen=True, slots=True)
class AwaitSpeech:
    """Nothing is left to answer, so the idle timeout starts."""


Actions = list[StartResponse[ItemT, RequestT] | InterruptResponse | DropQuestion[ItemT] | AwaitSpeech]


@dataclass(eq=False, slots=True)
class _Cancellation:
    """Groups the inputs of a response that ended before any of it reached the user."""

    during_speech: bool  # The user may only have paused.


@dataclass(slots=True)
class _Input:
    kind: InputKind
    auto_respond: bool = False  # It starts a response without `response.create`.
    due_since: float | None = None  # None once that response has started
    is_speech: bool = False
    cancellation: _Cancellation | None = None

    @property
    def has_words(self) -> bool:
        return self.kind in ("fragment", "message")


@dataclass(slots=True)
class _ResponseState(Generic[ItemT, RequestT]):
    inputs: list[ItemT]
    request: RequestT | None
    in_conversation: bool = True
    restarts: bool = False  # Speech is interrupting it. It restarts if that was only noise.


class TurnState(Generic[ItemT, RequestT]):
    def __init__(self) -> None:
        self._speaking = False
        self._silent_since = 0.0
        self._inputs: dict[ItemT, _Input] = {}  # unanswered, oldest first
        self._answered: dict[ItemT, _Input] = {}  # by the last response
        self._rejected = False  # The client's latest input was rejected.
        self._active: _ResponseState[ItemT, RequestT] | None = None
        self._suspended: _ResponseState[ItemT, RequestT] | None = None  # interrupted by speech before its first word

    @property
    def phase(self) -> TurnPhase:
        if self._speaking:
            return TurnPhase.LISTENING
        if self._active:
            return TurnPhase.RESPONDING
        transcribing = any(entry.kind == "pending" for entry in self._inputs.values())
        return TurnPhase.TRANSCRIBING if transcribing else TurnPhase.IDLE

    @property
    def unanswered(self) -> list[ItemT]:
        return list(self._inputs)

    def speech_started(self, interrupts: bool, auto_respond: bool) -> Actions[ItemT, RequestT]:
        """Without `auto_respond`, only the client starts responses, so an interrupted one never restarts."""
        self._speaking = True
        if self._active and interrupts:
            self._active.restarts = auto_respond and self._active.in_conversation
            return [InterruptResponse()]
        return []

    def speech_discarded(self, at: float) -> Actions[ItemT, RequestT]:
        if not self._speaking:
            return []
        self._speaking, self._silent_since = False, at
        return self._advance()

    def speech_committed(self, item: ItemT, kind: InputKind, at: float, auto_respond: bool) -> Actions[ItemT, RequestT]:
        self._speaking, self._silent_since, self._rejected = False, at, False
        self._inputs[item] = _Input(kind, auto_respond, due_since=at if auto_respond else None, is_speech=True)
        return self._drop_superseded() + self._advance()

    def item_added(self, item: ItemT, kind: InputKind | None) -> Actions[ItemT, RequestT]:
        """This starts no response. `kind` is None for an item that needs no answer, such as a system message."""
        self._rejected = False
        if kind is not None:
            self._inputs[item] = _Input(kind)
        return self._drop_superseded()

    def transcribed(self, item: ItemT, kind: InputKind) -> Actions[ItemT, RequestT]:
        if item not in self._inputs:
            return []
        self._inputs[item].kind = kind
        return self._drop_superseded() + self._advance()

    def item_deleted(self, item: ItemT) -> Actions[ItemT, RequestT]:
        self._answered.pop(item, None)
        return self._drop_superseded() + self._advance() if self._inputs.pop(item, None) else []

    def input_cancelled(self) -> Actions[ItemT, RequestT]:
        """No input so far will start a response by itself."""
        self._speaking, self._suspended = False, None
        self._cancel([item for item, entry in self._inputs.items() if entry.due_since is not None])
        return self._drop_superseded() + self._advance()

    def input_rejected(self) -> None:
        self._rejected = True

    def consume_rejection(self) -> bool:
        """Whether a response would answer an old question, because the new one was rejected.

        It returns True only once, since a client that knows of the rejection may want exactly that.
        """
        rejected, self._rejected = self._rejected, False
        return rejected and all(entry.kind == "empty" or entry.cancellation for entry in self._inputs.values())

    def response_requested(
        self, request: RequestT, at: float, in_conversation: bool = True, reads_conversation: bool = True
    ) -> Actions[ItemT, RequestT]:
        """No response may be active. The new one waits for pending transcripts, and answers those turns too."""
        assert self._active is None
        if not in_conversation:
            self._active = _ResponseState([], request, in_conversation=False)
            return [StartResponse((), at, request)]
        return [self._start(list(self._inputs) if reads_conversation else [], request, at)]

    def response_ended(self, delivered: bool) -> Actions[ItemT, RequestT]:
        """`delivered` is False if the user got none of the response, which leaves its inputs unanswered."""
        response, self._active = self._active, None
        assert response is not None
        inputs = [item for item in response.inputs if item in self._inputs]
        if not delivered:
            self._cancel(inputs)
            if response.restarts:
                self._suspended = response
        elif response.in_conversation:
            self._answered = {item: self._inputs.pop(item) for item in inputs}
        return self._drop_superseded() + self._advance()

    def response_undelivered(self) -> Actions[ItemT, RequestT]:
        """The last response had finished, but the client has truncated it before its first word."""
        answered, self._answered = self._answered, {}
        self._inputs = answered | self._inputs
        self._cancel(list(answered))
        return self._drop_superseded()

    def _cancel(self, items: list[ItemT]) -> None:
        cancellation = _Cancellation(self._speaking)
        for item in items:
            entry = self._inputs[item]
            entry.due_since = None
            entry.cancellation = entry.cancellation or cancellation
            entry.cancellation.during_speech |= self._speaking

    def _drop_superseded(self) -> Actions[ItemT, RequestT]:
        """Drop the cancelled questions that a new one follows. Until then the client may request them again."""
        actions: Actions[ItemT, RequestT] = []
        for cancellation in dict.fromkeys(filter(None, [entry.cancellation for entry in self._inputs.values()])):
            inputs = list(self._inputs.values())
            old = {item: entry for item, entry in self._inputs.items() if entry.cancellation is cancellation}
            end = max(index for index, entry in enumerate(inputs) if entry.cancellation is cancellation)
            new = next((entry for entry in inputs[end + 1 :] if entry.has_words), None)
            if new is None or any(entry.kind == "pending" for entry in old.values()):
                continue
            if not (worded := [item for item, entry in old.items() if entry.has_words]):
                continue
            last = old[worded[-1]]
            if last.is_speech and new.is_speech and (cancellation.during_speech or "fragment" in (last.kind, new.kind)):
                for entry in old.values():  # The user only paused, so both are one turn.
                    entry.cancellation = new.cancellation
                continue
            # Earlier messages are background to the question, unless they are its first part.
            first_parts = [item for item in worded[:-1] if old[item].auto_respond or old[item].kind == "fragment"]
            actions.append(DropQuestion((*first_parts, worded[-1])))
            for item in old:
                del self._inputs[item]
        return actions

    def _advance(self) -> Actions[ItemT, RequestT]:
        """Once the user has finished and the model is free, start the response that is due."""
        if self.phase is not TurnPhase.IDLE:
            return []
        self._inputs = {item: entry for item, entry in self._inputs.items() if entry.kind != "empty"}
        for cancellation in filter(None, [entry.cancellation for entry in self._inputs.values()]):
            cancellation.during_speech = False  # That speech is over, and had no words.
        if due := [entry.due_since for entry in self._inputs.values() if entry.due_since is not None]:
            return [self._start(list(self._inputs), None, max(due))]
        suspended, self._suspended = self._suspended, None
        if suspended and (not suspended.inputs or any(item in self._inputs for item in suspended.inputs)):
            return [self._start(list(self._inputs), suspended.request, self._silent_since)]
        return [AwaitSpeech()] if all(entry.cancellation for entry in self._inputs.values()) else []

    def _start(self, inputs: list[ItemT], request: RequestT | None, at: float) -> StartResponse[ItemT, RequestT]:
        self._active = _ResponseState(inputs, request)
        self._suspended, self._answered, self._rejected = None, {}, False
        for item in inputs:
            self._inputs[item].due_since = None
        return StartResponse(tuple(item for item in inputs if not self._inputs[item].cancellation), at, request)
