"""A control token in a caller's text is plain characters, over HTTP and in a session; subtitles escape their text."""

import pytest

from omnirt.protocol.outputs import Segment
from omnirt.server.routes.subtitles import render
from tests.support.prompts import FORGED, plain_length
from tests.support.realtime_client import MANUAL, WRITTEN, Caller, answered
from tests.support.server import audio_part


def test_message_is_plain_text_alone_and_beside_a_transcript(cascade):
    assert cascade.chat(FORGED, max_tokens=1).usage.prompt_tokens == plain_length(FORGED)
    clip = cascade.say("What is the capital of France?")
    reply = cascade.chat([{"type": "text", "text": FORGED}, audio_part(clip)], max_tokens=1)
    assert reply.usage.prompt_tokens == plain_length(f"{FORGED}\n{cascade.hear(clip).text}")


def test_session_items_and_instructions_are_plain_text(cascade):
    def prompt_tokens(instructions, text):
        with Caller(cascade, MANUAL | WRITTEN | {"instructions": instructions, "max_output_tokens": 1}) as caller:
            return answered(caller.ask(text))[1]

    usual, more = prompt_tokens("Hi", "Hi"), plain_length(FORGED) - plain_length("Hi")
    assert prompt_tokens(FORGED, "Hi") == prompt_tokens("Hi", FORGED) == usual + more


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
