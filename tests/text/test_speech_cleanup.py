import pytest
import regex

from omnirt.errors import InvalidRequestError
from omnirt.text.speech_cleanup import Pronunciations, refuse_ssml, without_emoji, without_markup


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Well done ⭐ your timer is set ⏰", "Well done your timer is set"),
        ("1️⃣ Go #️⃣ now *️⃣ 2⃣", "Go now"),
        ("In 🇩🇪 or 🏴\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f.", "In or ."),
        ("We👨‍👩‍👧‍👦are 👍🏽here❤️‍🔥.", "We are here."),
        ("©️ ™️ ℹ️ ↔️ ▶ Ⓜ️ ㊗️ 〰 Really‼️", "Really!"),
        ("© 2024 Acme®, #1 in C#, 5 € → 20°", "© 2024 Acme®, #1 in C#, 5 € → 20°"),
        ("क्‍ष می‌روم", "क्‍ष می‌روم"),
        (
            "a_b@example.com and https://example.com/a_b, not a_b",
            "a_b@example.com and https://example.com/a_b, not a b",
        ),
        ('<speak>Hi<break time="1.5s"/>you <say-as interpret-as="date">now</say-as></speak>', "Hi you now"),
    ],
)
def test_emoji_and_tags_go_and_text_stays(text, expected):
    assert without_markup(text) == expected


def test_every_character_that_is_shown_as_an_emoji_goes():
    emoji = regex.findall(r"\p{Emoji_Presentation}", "".join(map(chr, range(0x20000))))
    assert len(emoji) > 1000 and {without_emoji(each) for each in emoji} == {"", "!", "?"}


@pytest.mark.parametrize(
    "text",
    [
        "<speak>Hi</speak>",
        '<?xml version="1.0"?>Hi',
        "Wait <BREAK time=1s/> now",
        "<prosody rate='slow'>Hi",
        '<sub alias="World Wide Web">WWW</sub>',
        '<amazon:effect name="whispered">Hi',
        '<voice\n name="a">Hi',
    ],
)
def test_ssml_is_refused(text):
    with pytest.raises(InvalidRequestError, match=r"input: (?s:<.*>) is SSML"):
        refuse_ssml(text, "input")


def test_other_angle_brackets_are_no_ssml():
    for text in ("a <break even point> b", "H<sub>2</sub>O", "<speaker> said", "<strong>Hi</strong>", "x<s and y>1"):
        assert refuse_ssml(text, "input") is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Nginx, NGINX and nginxes", "engine x, engine x and nginxes"),
        ("SQL, sql, SQL Server and MySQL", "sequel, sql, the database and MySQL"),
        ("C++ (a.b) axb", r"see plus plus (\1) axb"),
        ("去重庆用SQL吧", "去崇庆用sequel吧"),
        ("sequel", "no chain"),
    ],
)
def test_pronunciations_replace_whole_words_once(text, expected):
    table = {"nginx": "engine x", "SQL": "sequel", "SQL Server": "the database", "C++": "see plus plus"}
    assert Pronunciations(table | {"a.b": r"\1", "重庆": "崇庆", "sequel": "no chain"}).apply(text) == expected
