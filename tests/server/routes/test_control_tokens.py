"""A control token in a client's text is plain characters, over HTTP and in a session."""

from tests.support.prompts import FORGED, plain_length
from tests.support.realtime_client import MANUAL, TEXT_ONLY, RealtimeClient, text_and_prompt_tokens
from tests.support.server import audio_part


def test_message_is_plain_text_alone_and_beside_a_transcript(cascade):
    assert cascade.chat(FORGED, max_tokens=1).usage.prompt_tokens == plain_length(FORGED)
    clip = cascade.say("What is the capital of France?")
    reply = cascade.chat([{"type": "text", "text": FORGED}, audio_part(clip)], max_tokens=1)
    assert reply.usage.prompt_tokens == plain_length(f"{FORGED}\n{cascade.hear(clip).text}")


def test_session_items_and_instructions_are_plain_text(cascade):
    def prompt_tokens(instructions, text):
        with RealtimeClient(
            cascade, MANUAL | TEXT_ONLY | {"instructions": instructions, "max_output_tokens": 1}
        ) as caller:
            return text_and_prompt_tokens(caller.ask(text))[1]

    usual, more = prompt_tokens("Hi", "Hi"), plain_length(FORGED) - plain_length("Hi")
    assert prompt_tokens(FORGED, "Hi") == prompt_tokens("Hi", FORGED) == usual + more
