"""Conversation items: truncation, conversion to chat messages, and the history's bounds."""

import numpy as np
import pytest

from omnirt.errors import InvalidRequestError
from omnirt.protocol.inputs import AudioInput
from omnirt.server.realtime.conversation import AudioAlignment, ConversationHistory, ConversationItem, to_chat_messages


@pytest.mark.parametrize(
    ("text", "marks", "ms", "expected"),
    [
        ("One two. Three four five. Six", [(1000, 9), (3000, 26)], 0, ""),
        ("One two. Three four five. Six", [(1000, 9), (3000, 26)], 700, "One"),
        ("One two. Three four five. Six", [(1000, 9), (3000, 26)], 1000, "One two."),
        ("One two. Three four five. Six", [(1000, 9), (3000, 26)], 2300, "One two. Three four"),
        ("One two. Three four five. Six", [(1000, 9), (3000, 26)], 3000, "One two. Three four five."),
        ("One two three four", [], 1500, "One two"),
        ("一二三四五六", [(3000, 6)], 1500, "一二三"),
    ],
)
def test_truncation_keeps_the_whole_words_that_were_played(text, marks, ms, expected):
    assert AudioAlignment(text, 3000, marks).text_played_by(ms) == expected


@pytest.mark.parametrize(
    ("text", "known", "expected"),
    [
        ("word " * 100, {}, "word " * 5 + "word"),
        ("word " * 100, {"speed": 2}, "word " * 11 + "word"),
        ("word " * 100, {"complete": True}, "word " * 49 + "word"),
        ("字" * 100, {}, "字" * 10),
    ],
    ids=["unfinished", "sped up", "complete", "wide"],
)
def test_without_marks_truncation_estimates_how_far_the_audio_got(text, known, expected):
    assert AudioAlignment(text, 4000, **known).text_played_by(2000) == expected


def test_model_sees_no_function_output_without_its_call():
    def call(status, arguments):
        return ConversationItem(
            {"type": "function_call", "call_id": "a", "name": "f", "status": status, "arguments": arguments}
        )

    def roles(*items):
        return [turn.role for turn in to_chat_messages(list(items))]

    output = ConversationItem({"type": "function_call_output", "call_id": "a", "output": "1"})
    assert roles(call("completed", "{}"), output) == roles(call("incomplete", "{}"), output) == ["assistant", "tool"]
    assert roles(output) == roles(call("incomplete", "{}")) == roles(call("incomplete", '{"ci'), output) == []


def test_unanswered_history_holds_a_bounded_amount_of_audio():
    def turn(name, samples):
        wire = {"id": name, "role": "user", "content": [{"type": "input_audio"}]}
        return ConversationItem(wire, audio={0: AudioInput(np.zeros(samples, np.float32))})

    history = ConversationHistory(100, 100, 1, max_samples=10)
    for name in "abcd":
        history.add(turn(name, 4))
    assert [item.id for item in history.items] == ["c", "d"]
    with pytest.raises(InvalidRequestError, match="max_audio_seconds"):
        history.check_new(turn("e", 11))
