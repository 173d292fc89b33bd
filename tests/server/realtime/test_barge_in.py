"""Interruptions: no old audio, one terminal event, the new speech kept, and history cut to what was played."""

import pytest

from omnirt.server.realtime.items import Speech
from tests.support.realtime_client import ENDLESS, STORY, WRITTEN, Caller, answered, as_chat, said, silence, talking
from tests.support.server import wait_until, wav, words

ITALY = "What is the capital of Italy?"


def test_speech_interrupts_and_gets_its_own_answer(server, voice):
    with Caller(server, {"max_output_tokens": 8}) as caller:
        talking(caller)
        caller.speak(voice(ITALY) + silence(1))
        old, new = caller.done(), caller.done()
        kept = said(caller.retrieve(old["output"][0]["id"]))
    assert (old["status"], old["status_details"]["reason"], old["output"][0]["status"]) == (
        ("cancelled", "turn_detected", "incomplete")
    )
    after = caller.events[caller.events.index(caller.of("input_audio_buffer.speech_started")[0]) :]
    assert not [event for event in after if event.get("response_id") == old["id"] and "delta" in event]
    assert [event["response"]["id"] for event in caller.of("response.done")] == [old["id"], new["id"]]
    assert caller.transcripts() == [ITALY]
    history = [STORY, kept, ITALY] if kept else [ITALY]
    assert answered(new) == as_chat(server, *history)
    assert caller.sound(new) == server.say(said(new), response_format="pcm")
    written = "".join(event["delta"] for event in caller.of("response.output_audio_transcript.delta", old))
    assert written.startswith(kept) and len(kept) < len(written) and kept == said(old)


def test_cancel_stops_every_stage_and_the_next_response_may_follow_at_once(server):
    with Caller(server) as caller:
        talking(caller)
        assert caller.refusal("response.create")["code"] == "conversation_already_has_active_response"
        for _ in range(3):
            caller.connection.response.cancel()
            caller.connection.response.create(response=ENDLESS)
        caller.connection.response.cancel()
        ends = [caller.done()["status_details"]["reason"] for _ in range(4)]
        assert (
            ends == ["client_cancelled"] * 4
            and caller.refusal("response.cancel")["code"] == "response_cancel_not_active"
        )
        wait_until(lambda: not server.metric("kv_blocks_used"), "the blocks to be freed")
        assert server.metric("num_requests_running") == 1  # The route is still open: its prompt was replaced.
        answer = caller.ask(ITALY, **ENDLESS | {"max_output_tokens": 7})
    assert "".join(event["delta"] for event in caller.of("response.output_audio_transcript.delta", answer)) == said(
        answer
    )
    assert answer["usage"]["output_tokens"] == 7
    assert caller.sound(answer) == server.say(said(answer), response_format="pcm")


def test_truncate_keeps_the_words_that_were_played_and_the_model_sees_only_those(server):
    with Caller(server) as caller:
        response = caller.ask(STORY, max_output_tokens=45)
        item, pcm = response["output"][0], caller.sound(response)
        cut = {"item_id": item["id"], "content_index": 0}
        assert "lasts" in caller.refusal("conversation.item.truncate", audio_end_ms=len(pcm), **cut)["message"]
        caller.connection.conversation.item.truncate(audio_end_ms=len(pcm) // 96, **cut)
        kept = said(caller.retrieve(item["id"]))
        following = caller.ask("Go on.", max_output_tokens=1, **WRITTEN)
    heard = server.hear(wav(pcm[: len(pcm) // 4 * 2])).text
    assert said(item).startswith(kept) and abs(len(words(kept)) - len(words(heard))) <= 2
    assert following["usage"]["input_tokens"] == as_chat(server, STORY, kept, "Go on.", max_tokens=1)[1]


def test_without_interruption_the_new_turn_is_answered_after_the_old(server, voice):
    detection = {"type": "server_vad", "interrupt_response": False}
    with Caller(server, {"audio": {"input": {"turn_detection": detection}}, "max_output_tokens": 2}) as caller:
        talking(caller)
        caller.speak(voice(ITALY) + silence(1))
        caller.until("conversation.item.input_audio_transcription.completed")
        caller.send("output_audio_buffer.clear")
        old, new = caller.done(), caller.done()
    assert (old["status_details"]["reason"], new["usage"]["output_tokens"]) == ("client_cancelled", 2)
    assert caller.of("output_audio_buffer.cleared", old)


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
def test_words_said_by_a_moment(text, marks, ms, expected):
    assert Speech(text, 3000, marks).said_by(ms) == expected


@pytest.mark.parametrize(
    ("text", "known", "expected"),
    [
        ("word " * 100, {}, "word " * 5 + "word"),
        ("word " * 100, {"speed": 2}, "word " * 11 + "word"),
        ("word " * 100, {"whole": True}, "word " * 49 + "word"),
        ("字" * 100, {}, "字" * 10),
    ],
    ids=["unfinished", "sped up", "whole", "wide"],
)
def test_without_marks_text_that_ran_ahead_of_the_voice_is_not_taken_for_said(text, known, expected):
    assert Speech(text, 4000, **known).said_by(2000) == expected
