import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnirt.text.segmenter import SentenceSplitter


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
