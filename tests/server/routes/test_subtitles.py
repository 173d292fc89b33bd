from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from omnirt.protocol.outputs import Segment, Word
from omnirt.server.routes.subtitles import render, split_into_cues

TEXTS = {
    "english": "Printing, in the only sense with which we are at present concerned, differs from most if not from all "
    "the arts and crafts represented in the Exhibition in being comparatively modern. For although the Chinese took "
    "impressions from wood blocks engraved in relief for centuries, that was not printing.",
    "french": "Il a demandé : « Où est la gare ? » et personne ne savait répondre ! Alors il est parti à pied ; "
    "la route était longue, mais le temps était beau. Qui l'aurait cru ?",
    "chinese": "今天早上我们去了市中心的博物馆，然后在河边的一家餐厅吃了午饭。下午天气变得很冷所以我们决定坐火车回家"
    "而不是继续走路，他说“明天见”。",
    "japanese": "今日は朝から雨が降っていたので、私たちは「コンピューター」の博物館へ行くことにしましたが"
    "ちょっと遠かったのでタクシーに乗りました。",
    "thai": "วันนี้อากาศดีมากเราจึงไปเดินเล่นที่สวนสาธารณะใกล้แม่น้ำและรับประทานอาหารกลางวันที่ร้านเล็กๆแห่งหนึ่งในเมืองเก่า",
    "lao": "ມື້ນີ້ອາກາດດີຫຼາຍພວກເຮົາຈຶ່ງໄປຍ່າງຫຼິ້ນຢູ່ສວນສາທາລະນະໃກ້ແມ່ນ້ຳແລະກິນເຂົ້າທ່ຽງຢູ່ຮ້ານນ້ອຍແຫ່ງໜຶ່ງໃນເມືອງເກົ່າ",
}


def segment(text, start, end, language="english", words=()):
    return Segment(text, start, end, language, 0, [], 0.0, 0.0, 0.0, 0.0, [*words])


def checked_lines(segments):
    shown = list(split_into_cues(segments))
    lines = [line for cue in shown for line in cue.lines]
    assert all(len(cue.lines) <= 2 and 0 < cue.end - cue.start <= 7 + 1e-9 for cue in shown)
    assert all(line and line == line.strip() and len(line) <= 42 for line in lines)
    assert all(one.end <= other.start for one, other in pairwise(shown))
    assert "".join("".join(lines).split()) == "".join("".join(each.text for each in segments).split())
    return lines


@pytest.mark.parametrize("seconds", [5, 27])
@pytest.mark.parametrize("language", TEXTS)
def test_long_segment_becomes_short_cues_that_break_where_a_reader_would(language, seconds):
    lines = checked_lines([segment(TEXTS[language], 0, seconds, language)])
    assert max(map(cell_len, lines)) <= 42
    assert not [line for line in lines if line[0] in "，。、」”ーっょ?!:;»ะาำๆ่้ะາ່້" or line[-1] in "「“«เแโใไເແໂໃໄ"]
    if language in ("english", "french"):
        assert " ".join(lines) == TEXTS[language]
    for word in ("博物馆", "餐厅", "コンピューター", "タクシー", "แม่น้ำ", "อาหาร"):
        assert (word in TEXTS[language]) == any(word in line for line in lines)


def test_cues_take_their_times_from_the_words_and_end_at_a_pause():
    words = [Word("Wait.", 1.0, 1.4), Word("Now", 4.0, 4.3), Word("go.", 4.3, 4.9)]
    shown = [(cue.start, cue.end, cue.lines) for cue in split_into_cues([segment(" Wait. Now go.", 1, 5, words=words)])]
    assert shown == [(1.0, pytest.approx(1.4), ["Wait."]), (4.0, pytest.approx(4.9), ["Now go."])]


def test_cue_ends_with_a_sentence_if_one_ends_nearby():
    text = "The train left the station at noon without us. We had to walk all the way home through the heavy rain."
    assert [" ".join(cue.lines) for cue in split_into_cues([segment(text, 0, 6)])] == [text[:46], text[47:]]


@settings(max_examples=100, deadline=None, database=None, derandomize=True)
@given(
    st.lists(st.sampled_from(["a" * 50, "b", " ", ".", "(", "雪", "\n", "\u0301" * 50, "👩‍👩‍👧"]), max_size=30),
    st.floats(0, 30),
)
def test_any_text_keeps_to_the_bounds(pieces, seconds):
    checked_lines([segment("".join(pieces), 0, seconds), segment(" Next.", seconds, seconds)])


@pytest.mark.parametrize(
    ("text", "vtt", "srt"),
    [
        (" R&D <b>a</b> &lt;", "R&amp;D &lt;b&gt;a&lt;/b&gt; &amp;lt;", "R&D <b>a</b> &lt;"),
        ("a\r\n\r\n00:01.000 ---> b\n", "a 00:01.000 ---&gt; b", "a 00:01.000 -> b"),
        ('It\'s "so"', 'It\'s "so"', 'It\'s "so"'),
    ],
)
def test_subtitle_text_makes_no_tag_and_no_cue(text, vtt, srt):
    segments = [Segment(text, 0.0, 1.0, "english", 0, [], 0.0, 0.0, 0.0, 0.0)]
    assert render(segments, vtt=True) == f"WEBVTT\n\n00:00:00.000 --> 00:00:01.000\n{vtt}\n\n"
    assert render(segments, vtt=False) == f"1\n00:00:00,000 --> 00:00:01,000\n{srt}\n\n"
