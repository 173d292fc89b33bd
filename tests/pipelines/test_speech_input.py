import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnirt.pipelines.speech_input import SentenceSplitter, SpeechInputProcessor
from omnirt.protocol.stage import ReplacePrompt
from omnirt.text.markup import without_markup
from omnirt.text.normalizer import load_normalizer
from omnirt.text.pronunciations import NO_PRONUNCIATIONS, Pronunciations


def spoken(*pieces, language="en", pronunciations=NO_PRONUNCIATIONS):
    edge = SpeechInputProcessor({}, pronunciations, language)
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
    edge = SpeechInputProcessor({"voice": "v"})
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
        pieces = spoken(*text, language=language)
        assert [word for piece in pieces for word in read(piece)] == read(without_markup(text)), pieces
    assert len(pieces) > 1


def test_phrase_with_a_pronunciation_is_not_cut():
    table = Pronunciations({"mise en place": "meez on plahss"})
    for length in range(5, 12):
        assert any(
            "mise en place" in piece for piece in spoken("word " * length + "mise en place now", pronunciations=table)
        )


def test_run_of_numbers_is_cut_between_two_of_them():
    assert {word for piece in spoken("1234567 " * 90) for word in piece.split()} == {"1234567"}


def test_reset_forgets_what_was_held_back_and_what_is_queued():
    edge = SpeechInputProcessor({"voice": "v"})
    edge.write("Half a sen")
    assert (edge.reset(), edge.end()) == ([ReplacePrompt()], [])


@given(st.lists(st.sampled_from([*"A3  .,\n。I", "bc", "The", "a.m. ", "Mai", "TX", "long words here"]), max_size=120))
def test_pieces_hold_every_letter_however_the_text_arrives(tokens):
    pieces = spoken(*tokens)
    assert pieces == spoken("".join(tokens)) == spoken(*"".join(tokens))
    assert list(filter(str.isalnum, "".join(pieces))) == list(filter(str.isalnum, "".join(tokens)))


def split(granularity, *pieces, language=None):
    sentences = SentenceSplitter(granularity, language)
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


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("en", "We meet on Jan. 5 in room No. 12 at 7:45 a.m. Eastern time.|Nobody is late."),
        ("en", "Prof. A. B. Lee of Acme Inc. Europe joined the U.S. Army.|See Fig. 3 and pp. 10-12.|Bye."),
        ("en", "We left at 5 p.m.|Then it rained on Main St.|It was 42.|Bob said no.|Call me.|Ann is ok.|Go."),
        ("en", "I. M. Pei met John I. Smith.|So did I.|Take plan B.|Run 5 km.|Stop.|Hmm.|Bob can't.|Ann can."),
        ("en", "Done!🎉|Next one.|⭐ Last."),
        ("de", "Am 2. Advent kommt Dr. Müller, z. B. mit Nr. 5 bzw. Abs. 3.|Er zahlt ca. 3 Mio. Euro."),
        ("de", "Montag, 3. Oktober ist frei.|Es sind 42.|Niemand zählt.|Der 1. FC Köln spielt am 3.5. Fußball."),
        ("fr", "M. Dupont et Mme. Roy habitent av. Foch depuis le 5 janv. 2020.|Ça va.|É. Zola aussi."),
        ("es", "La Sra. García vive en EE. UU. con el Dr. Ruiz.|Muy bien.|Vamos a la pág. 5."),
        ("it", "Il dott. Rossi e la Sig.ra Bianchi sono qui.|Va bene."),
        ("pt", "O Sr. Silva mora na Av. Paulista.|Assim é.|Fim."),
        ("nl", "Dhr. Jansen woont o.a. Amsterdam.|Goed."),
        ("sv", "Se t.ex. Stockholm kl. 14.|Det går."),
        ("pl", "Prof. Nowak mieszka przy ul. Długiej.|Dobrze."),
        ("cs", "Přijď 5. 1. 2024 na nám. Míru.|Děkuji."),
        ("tr", "Doç. Dr. Kaya şu 2. Dünya Savaşı kitabını yazdı.|Tamam."),
        ("ru", "А. С. Пушкин жил в г. Москве на ул. Арбат.|Это я.|Да."),
        ("el", "Ο κ. Παπάς ήρθε.|Ναι."),
        ("hi", "डॉ. शर्मा और ए. पी. जे. कलाम आए।|ठीक है।"),
        ("ar", "وصل د. أحمد اليوم.|هل هو هنا؟|نعم."),
        ("hy", "Բարև։|Լավ եմ։"),
        ("ko", "네.|알겠습니다."),
    ],
)
def test_abbreviations_initials_dates_and_ordinals_end_no_sentence(language, text):
    for known in (language, None):
        assert split("sentence", *text.replace("|", " "), language=known) == text.split("|")


@given(st.text("AIb3 .,\n。，", max_size=120), st.sampled_from(["sentence", "clause"]))
def test_sentences_are_the_same_however_the_text_arrives(text, granularity):
    assert split(granularity, *text) == split(granularity, text)
    assert "".join("".join(split(granularity, text)).split()) == "".join(text.split())
