"""Barge-in: no stale audio, one `response.done`, the new speech answered, and the item truncated to what was played."""

from tests.support.realtime_client import (
    ENDLESS,
    STORY,
    TEXT_ONLY,
    RealtimeClient,
    as_chat,
    response_text,
    silence,
    start_endless_response,
    text_and_prompt_tokens,
)
from tests.support.server import wait_until, wav, words

ITALY = "What is the capital of Italy?"


def test_speech_interrupts_and_gets_its_own_answer(server, voice):
    with RealtimeClient(server, {"max_output_tokens": 8}) as client:
        start_endless_response(client)
        client.speak(voice(ITALY) + silence(1))
        old, new = client.done(), client.done()
        retained = response_text(client.retrieve(old["output"][0]["id"]))
    assert (old["status"], old["status_details"]["reason"], old["output"][0]["status"]) == (
        ("cancelled", "turn_detected", "incomplete")
    )
    after = client.events[client.events.index(client.of("input_audio_buffer.speech_started")[0]) :]
    assert not [event for event in after if event.get("response_id") == old["id"] and "delta" in event]
    assert [event["response"]["id"] for event in client.of("response.done")] == [old["id"], new["id"]]
    assert client.transcripts() == [ITALY]
    history = [STORY, retained, ITALY] if retained else [ITALY]
    assert text_and_prompt_tokens(new) == as_chat(server, *history)
    assert client.sound(new) == server.say(response_text(new), response_format="pcm")
    generated = "".join(event["delta"] for event in client.of("response.output_audio_transcript.delta", old))
    assert generated.startswith(retained) and len(retained) < len(generated) and retained == response_text(old)


def test_cancel_stops_every_stage_and_the_next_response_may_follow_at_once(server):
    with RealtimeClient(server) as client:
        start_endless_response(client)
        assert client.refusal("response.create")["code"] == "conversation_already_has_active_response"
        for _ in range(3):
            client.connection.response.cancel()
            client.connection.response.create(response=ENDLESS)
        client.connection.response.cancel()
        ends = [client.done()["status_details"]["reason"] for _ in range(4)]
        assert (
            ends == ["client_cancelled"] * 4
            and client.refusal("response.cancel")["code"] == "response_cancel_not_active"
        )
        wait_until(lambda: not server.metric("kv_blocks_used"), "the blocks to be freed")
        assert server.metric("num_requests_running") == 1  # The route is still open: its prompt was replaced.
        answer = client.ask(ITALY, **ENDLESS | {"max_output_tokens": 7})
    assert "".join(
        event["delta"] for event in client.of("response.output_audio_transcript.delta", answer)
    ) == response_text(answer)
    assert answer["usage"]["output_tokens"] == 7
    assert client.sound(answer) == server.say(response_text(answer), response_format="pcm")


def test_truncate_keeps_the_words_that_were_played_and_the_model_sees_only_those(server):
    with RealtimeClient(server) as client:
        response = client.ask(STORY, max_output_tokens=45)
        item, pcm = response["output"][0], client.sound(response)
        target = {"item_id": item["id"], "content_index": 0}
        assert "lasts" in client.refusal("conversation.item.truncate", audio_end_ms=len(pcm), **target)["message"]
        client.connection.conversation.item.truncate(audio_end_ms=len(pcm) // 96, **target)
        retained = response_text(client.retrieve(item["id"]))
        following = client.ask("Go on.", max_output_tokens=1, **TEXT_ONLY)
    transcript = server.hear(wav(pcm[: len(pcm) // 4 * 2])).text
    assert response_text(item).startswith(retained) and abs(len(words(retained)) - len(words(transcript))) <= 2
    assert following["usage"]["input_tokens"] == as_chat(server, STORY, retained, "Go on.", max_tokens=1)[1]


def test_without_interruption_the_new_turn_is_answered_after_the_old(server, voice):
    detection = {"type": "server_vad", "interrupt_response": False}
    with RealtimeClient(server, {"audio": {"input": {"turn_detection": detection}}, "max_output_tokens": 2}) as client:
        start_endless_response(client)
        client.speak(voice(ITALY) + silence(1))
        client.until("conversation.item.input_audio_transcription.completed")
        client.send("output_audio_buffer.clear")
        old, new = client.done(), client.done()
    assert (old["status_details"]["reason"], new["usage"]["output_tokens"]) == ("client_cancelled", 2)
    assert client.of("output_audio_buffer.cleared", old)
