"""The turn state machine under random histories, checked against a simple model of which turns need a response."""

import itertools
import random
from collections import Counter

from omnirt.server.realtime.policies.turn_based.state import (
    DropQuestion,
    InterruptResponse,
    StartResponse,
    TurnPhase,
    TurnState,
)

TRANSCRIPT_KINDS = ("message", "message", "fragment", "empty", "empty", "failed")


class Simulation:
    """Plays the session's part, and checks each action as it comes. Items are numbers."""

    def __init__(self, seed):
        self.random, self.state, self.clock = random.Random(seed), TurnState(), itertools.count(1)
        self.counts = Counter()
        self.speaking = False
        self.items = {}  # the kind of each item in the prompt
        self.speech_items = set()
        self.response = None  # the items that the active one answers
        self.out_of_band = False  # the active one is out of band
        self.answered = set()
        self.due = set()  # turns that need a response, and that the client has not abandoned
        self.abandoned = set()
        self.interrupted = None  # the inputs of a response that speech interrupted before its first word
        self.first_halves = set()  # spoken turns whose speaker went on before any answer was heard
        self.stale = set()  # whole questions that the client cancelled, with nothing else under way

    def worded(self, items):
        return {item for item in items if self.items.get(item) in ("message", "fragment")}

    @property
    def pending(self):
        return [item for item, kind in self.items.items() if kind == "pending"]

    def apply(self, actions, requested=False):
        for action in actions:
            self.counts[type(action).__name__] += 1
            if isinstance(action, StartResponse):
                assert self.response is None, "two responses at once"
                if not requested:
                    assert not self.speaking and not self.pending, "it spoke before the user had finished"
                    assert self.worded(self.due) or self.interrupted is not None, "nobody asked for this response"
                    self.counts["resumed"] += not self.worded(self.due - (self.interrupted or set()))
                self.out_of_band = action.request == "aside"
                self.response = set() if self.out_of_band else set(self.items) - self.answered
                if not self.out_of_band:
                    self.interrupted, self.first_halves = None, set()
            elif isinstance(action, InterruptResponse):
                self.end(self.random.random() < 0.3, by_speech=True)
            elif isinstance(action, DropQuestion):
                assert set(action.items) <= self.abandoned, "it dropped what the user still wants answered"
                assert not set(action.items) & self.first_halves, "it dropped half of what the user said"
                assert any(item > max(action.items) for item in self.worded(self.items)), "nothing took its place"
                for item in action.items:
                    del self.items[item]

    def start_speech(self):
        if not self.speaking:
            self.speaking = True
            self.apply(self.state.speech_started(interrupts=self.random.random() < 0.8, auto_respond=True))

    def stop_speech(self, auto_respond=True):
        if self.speaking or not auto_respond:
            self.speaking, item = False, next(self.clock)
            self.items[item] = "pending"
            self.speech_items.add(item)
            self.due |= {item} if auto_respond else set()
            self.apply(self.state.speech_committed(item, "pending", item, auto_respond))

    def commit(self):
        self.stop_speech(auto_respond=False)

    def clear(self):
        self.speaking = False
        self.apply(self.state.speech_discarded(next(self.clock)))

    def transcribe(self):
        if self.pending:
            item, kind = self.random.choice(self.pending), self.random.choice(TRANSCRIPT_KINDS)
            if kind == "failed":
                self.state.input_rejected()
            self.items[item] = "empty" if kind == "failed" else kind
            self.apply(self.state.transcribed(item, self.items[item]))

    def write(self):
        self.items[item := next(self.clock)] = "message"
        self.first_halves = set()
        self.apply(self.state.item_added(item, "message"))

    def delete(self):
        if self.items:
            del self.items[item := self.random.choice(list(self.items))]
            self.apply(self.state.item_deleted(item))

    def request(self):
        if self.response is None and not self.state.consume_rejection():
            self.apply(self.state.response_requested("mine", next(self.clock)), requested=True)

    def request_after_a_refusal(self):
        if self.response is None:
            self.state.input_rejected()
            new = self.worded(set(self.items) - self.answered - self.abandoned)
            refused = self.state.consume_rejection()
            assert not (refused and new), "a new question was refused"
            assert refused or set(self.items) - self.answered, "it would answer an old question"
            assert not self.state.consume_rejection()

    def request_out_of_band(self):
        if self.response is None:
            self.apply(self.state.response_requested("aside", next(self.clock), in_conversation=False), requested=True)

    def finish(self):
        if self.response is not None and not self.response & set(self.pending):
            self.end(delivered=True)

    def cancel(self):
        if self.response is not None:
            self.end(delivered=False)

    def cancel_input(self):
        self.speaking, self.interrupted, self.first_halves = False, None, set()
        unanswered = set(self.items) - self.answered
        self.abandoned |= unanswered
        self.due &= self.response or set()
        self.apply(self.state.input_cancelled())
        self.cancel()

    def end(self, delivered, by_speech=False):
        items, self.response = self.response, None
        delivered = delivered and not items & set(self.pending)
        if delivered:
            self.answered |= items
            self.due -= items
        elif by_speech and not self.out_of_band:
            self.interrupted = items
            if set(self.items) - self.answered <= self.speech_items and not items & self.abandoned:
                self.first_halves = items
            self.abandoned |= items  # if what follows is written, or follows a written question
        else:
            self.due -= items
            self.abandoned |= items
            with_words = self.worded(items)
            if (
                len(with_words) == 1
                and not self.speaking
                and not self.pending
                and self.items[min(with_words)] == "message"
            ):
                self.stale |= with_words
        self.apply(self.state.response_ended(delivered))

    def check(self):
        if self.state.phase is TurnPhase.IDLE:
            assert not (self.speaking or self.response is not None or self.pending)
            assert not self.worded(self.due) - self.abandoned, "a turn was left without an answer"
            if self.interrupted is not None:
                assert self.interrupted - set(self.items) or not self.worded(self.interrupted), "noise cost an answer"
                self.due, self.interrupted, self.first_halves = self.due - self.interrupted, None, set()
        else:
            assert self.speaking or self.response is not None or self.pending, "it waits for nothing"
        for old in self.worded(self.stale) - self.answered:
            later = [
                self.items[item] for item in self.worded(self.items) if item > old and item not in self.speech_items
            ]
            assert not later or (old in self.speech_items and self.worded(self.speech_items) - {old}) or self.pending, (
                "a cancelled question stayed beside the next"
            )


EVENTS = {
    Simulation.start_speech: 5,
    Simulation.stop_speech: 6,
    Simulation.transcribe: 8,
    Simulation.finish: 3,
    Simulation.cancel: 2,
    Simulation.request: 2,
    Simulation.write: 1,
    Simulation.commit: 1,
    Simulation.clear: 1,
    Simulation.delete: 1,
    Simulation.request_out_of_band: 0.5,
    Simulation.request_after_a_refusal: 0.5,
    Simulation.cancel_input: 0.5,
}


def test_no_history_loses_an_answer_gives_one_unasked_or_keeps_a_cancelled_question():
    counts = Counter()
    for seed in range(3000):
        simulation = Simulation(seed)
        events = simulation.random.choices(list(EVENTS), list(EVENTS.values()), k=40)
        ending = [Simulation.clear, *[Simulation.transcribe] * 40, Simulation.finish, Simulation.finish]
        for count, event in enumerate([*events, *ending], 1):
            try:
                event(simulation)
                simulation.check()
            except AssertionError as error:
                error.add_note(f"seed {seed}: {[each.__name__ for each in events[:count]]}")
                raise
        assert simulation.state.phase is TurnPhase.IDLE, seed
        counts += simulation.counts
    assert min(counts[kind] for kind in ("StartResponse", "InterruptResponse", "DropQuestion", "resumed")) > 100
