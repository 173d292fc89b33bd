import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnirt.models.cascade.speech import Sentences, SpeechEdge, without_markup
from omnirt.runtime.messages import ReplacePrompt


def spoken(*pieces):
    edge = SpeechEdge("v")
    return [update.payload["text"] for update in [*(u for piece in pieces for u in edge.write(piece)), *edge.end()]]


@pytest.mark.parametrize(
    "pieces",
    [
        ["Yes.", "It costs 3.50 or 1,200.75 euros."],
        ["Ask Dr. Lee or J. K. Rowling.", "They know, e.g. about owls."],
        ["Once upon a time,", "a fox lived in a wood,", "and it was, all told, happy."],
        ['She said "Stop!"', "Then she left."],
        ["Why?", "So am I.", "Good."],
    ],
)
def test_text_is_cut_at_real_ends_only(pieces):
    assert spoken(" ".join(pieces)) == pieces


def test_first_clause_goes_as_soon_as_the_next_word_begins():
    edge = SpeechEdge("v")
    assert edge.write("Good morning,") == []
    assert [update.payload for update in edge.write(" a")] == [{"voice": "v", "text": "Good morning,", "text_end": 14}]


def test_long_opening_is_cut_between_words_and_later_pieces_grow():
    pieces = spoken("word " * 120)
    assert [len(piece.split()) for piece in pieces] == [9, 36, 49, 26]
    assert pieces[0].endswith("word,")


def test_text_without_spaces_is_cut_too():
    assert spoken("你好。今天天气很好，我们出去吧。") == ["你好。", "今天天气很好，", "我们出去吧。"]
    assert [len(piece) for piece in spoken("a" * 700)] == [300, 300, 100]


def test_lists_break_at_lines_and_wrapped_prose_does_not():
    assert spoken("# Plan\r\n\r\n1. **Buy** milk\n- eggs, if the\nshop has any") == [
        "Plan",
        "1. Buy milk",
        "eggs, if the shop has any",
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("See [the docs](https://example.com/a_b) and `ls`", "See the docs and ls"),
        ("***very*** _much_ so, snake_case 🙂", "very much so, snake case"),
        ("2 * 3 < 7 and C# is -1", "2 × 3 < 7 and C# is -1"),
        ("```python", ""),
        ("x * y and 2**3", "x × y and 2 ^ 3"),
        ('If a<b and c>d <a href="x">stop</a>', "If a<b and c>d stop"),
        ("| a | b |<br>", "a b"),
    ],
)
def test_markup_is_not_read_out(text, expected):
    assert without_markup(text) == expected


@pytest.mark.parametrize(("operator", "read"), [("*", "×"), (">", ">"), ("-", "-"), ("+", "+")])
def test_operator_is_never_left_where_it_looks_like_markup(operator, read):
    for length in range(5, 12):
        assert f"12 {read} 4" in " ".join(spoken(f"{'word ' * length}12 {operator} 4 in your head."))


def test_reasoning_is_not_spoken():
    assert spoken("<think>", "Hmm. Let me see. ", "</think>\n\nIt is four.") == ["It is four."]
    assert spoken("<think>Cut short. Here") == []


def test_reset_forgets_what_was_held_back_and_what_is_queued():
    edge = SpeechEdge("v")
    edge.write("Half a sen")
    assert (edge.reset(), edge.end()) == ([ReplacePrompt()], [])


@given(st.lists(st.sampled_from(["A", "bc", "3", " ", " ", ".", ",", "\n", "。", "long words here"]), max_size=120))
def test_pieces_hold_every_letter_however_the_text_arrives(tokens):
    pieces = spoken(*tokens)
    assert pieces == spoken("".join(tokens))
    assert list(filter(str.isalnum, "".join(pieces))) == list(filter(str.isalnum, "".join(tokens)))


def split(granularity, *pieces):
    sentences = Sentences(granularity)
    return [*(sentence for piece in pieces for sentence in sentences.write(piece)), *sentences.end()]


@pytest.mark.parametrize(
    ("granularity", "expected"),
    [
        ("none", ["Well, ask Dr. Lee, who has *3.50* euros. 你好。Bye"]),
        ("sentence", ["Well, ask Dr. Lee, who has *3.50* euros.", "你好。", "Bye"]),
        ("clause", ["Well, ask Dr. Lee,", "who has *3.50* euros.", "你好。", "Bye"]),
    ],
)
def test_sentences_come_whole_and_as_written(granularity, expected):
    assert split(granularity, " Well, ask Dr. Lee, who has *3.50* euros. 你好。Bye\n") == expected


@given(st.text("Ab3 .,\n。", max_size=120), st.sampled_from(["sentence", "clause"]))
def test_sentences_are_the_same_however_the_text_arrives(text, granularity):
    assert split(granularity, *text) == split(granularity, text)
    assert "".join("".join(split(granularity, text)).split()) == "".join(text.split())
