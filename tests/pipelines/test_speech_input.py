import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnirt.pipelines.speech_input import SpeechInputProcessor
from omnirt.protocol.stage import ReplacePrompt
from omnirt.text.normalizer import load_normalizer
from omnirt.text.speech_cleanup import NO_PRONUNCIATIONS, Pronunciations, without_markup


def cut_pieces(*pieces, language="en", pronunciations=NO_PRONUNCIATIONS):
    processor = SpeechInputProcessor({}, pronunciations, language)
    return [
        update.payload["text"]
        for update in [*(u for piece in pieces for u in processor.write(piece)), *processor.end()]
    ]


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
    assert cut_pieces(" ".join(pieces)) == pieces


def test_first_clause_goes_as_soon_as_the_next_word_begins():
    processor = SpeechInputProcessor({"voice": "v"})
    assert processor.write("Good morning,") == []
    assert [update.payload for update in processor.write(" a")] == [
        {"voice": "v", "text": "Good morning,", "text_end": 14}
    ]


def test_long_opening_is_cut_between_words_and_later_pieces_grow():
    pieces = cut_pieces("word " * 120)
    assert [len(piece.split()) for piece in pieces] == [9, 36, 49, 26]
    assert pieces[0].endswith("word,")


def test_text_without_spaces_is_cut_too():
    assert cut_pieces("你好。今天天气很好，我们出去吧。") == ["你好。", "今天天气很好，", "我们出去吧。"]
    assert [len(piece) for piece in cut_pieces("a" * 700)] == [300, 300, 100]


def test_lists_break_at_lines_and_wrapped_prose_does_not():
    assert cut_pieces("# Plan\r\n\r\n1. **Buy** milk\n- eggs, if the\nshop has any") == [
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
        assert f"12 {read} 4" in " ".join(cut_pieces(f"{'word ' * length}12 {operator} 4 in your head."))


@pytest.mark.parametrize(
    ("language", "expression"),
    [
        *(
            ("en", expression)
            for expression in [
                "$3.2 million dollars",
                "555 213 8947",
                "+44 20 7946 0958",
                "Henry VIII",
                "Monday, January 5, 2024",
                "Sat, Jan. 6",
                "5 fl oz",
                "the 5th of May, 1999",
                "9 a.m. - 5 p.m.",
                "1 1/2 tsp",
                "60 km/h",
                "42 N. Oak St., Austin, TX 78701",
                "a $5 bill",
                "10 – 20",
                "World War II",
                "Dr. J. K. Lee",
                "No. 12",
                "2 + 2 = 4",
                '<break time="1s" strength="weak" />',
                "between 5-10 kg",
            ]
        ),
        ("de", "am 3. Mai um 14:30 Uhr"),
        ("de", "3,2 Mio. €"),
        ("fr", "1 234,56 € à 14 h 30"),
        ("ru", "3 мая 2024 года"),
    ],
)
def test_no_cut_changes_how_an_expression_is_read(language, expression):
    def read(text):
        return load_normalizer(language)(text).replace(",", "").split()

    for length in range(1, 50):
        text = f"{('so and ' * 9)[:length].strip()} {expression} and so on and so on"
        pieces = cut_pieces(*text, language=language)
        assert [word for piece in pieces for word in read(piece)] == read(without_markup(text)), pieces
    assert len(pieces) > 1


def test_phrase_with_a_pronunciation_is_not_cut():
    table = Pronunciations({"mise en place": "meez on plahss"})
    for length in range(5, 12):
        assert any(
            "mise en place" in piece
            for piece in cut_pieces("word " * length + "mise en place now", pronunciations=table)
        )


def test_run_of_numbers_is_cut_between_two_of_them():
    assert {word for piece in cut_pieces("1234567 " * 90) for word in piece.split()} == {"1234567"}


def test_reset_drops_buffered_text_and_queued_pieces():
    processor = SpeechInputProcessor({"voice": "v"})
    processor.write("Half a sen")
    assert (processor.reset(), processor.end()) == ([ReplacePrompt()], [])


@given(st.lists(st.sampled_from([*"A3  .,\n。I", "bc", "The", "a.m. ", "Mai", "TX", "long words here"]), max_size=120))
def test_pieces_hold_every_letter_however_the_text_arrives(tokens):
    pieces = cut_pieces(*tokens)
    assert pieces == cut_pieces("".join(tokens)) == cut_pieces(*"".join(tokens))
    assert list(filter(str.isalnum, "".join(pieces))) == list(filter(str.isalnum, "".join(tokens)))
