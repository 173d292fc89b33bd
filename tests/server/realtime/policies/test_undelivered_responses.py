"""The prompt after a response that the user got nothing of, or after a rejected input."""

import base64

import pytest

from tests.support.realtime_client import (
    ENDLESS,
    MANUAL,
    TEXT_ONLY,
    RealtimeClient,
    as_chat,
    response_text,
    silence,
    text_and_prompt_tokens,
)

FRANCE, ITALY = "What is the capital of France?", "What is the capital of Italy?"
BRIEF = {"max_output_tokens": 8}
TRANSCRIBED = "conversation.item.input_audio_transcription.completed"
# A response counts as undelivered until it is acknowledged, so no test races its first audio.
ACK_ONLY = {"playback_commit_policy": "ack_only"}
# At a threshold of 0 the detector takes anything for speech, and silence has no words.
ANY_AUDIO = {"type": "server_vad", "threshold": 0, "prefix_padding_ms": 0}
SPEECH_ONLY = {"type": "server_vad", "threshold": 0.5, "prefix_padding_ms": 300}


def cough(client):
    """A turn without a word, which the server's own detector begins and ends."""
    for detection, seconds in ((ANY_AUDIO, 0.2), (SPEECH_ONLY, 0.6)):
        client.send("session.update", session={"turn_detection": detection})
        client.speak(silence(seconds), 48_000)


def commit(client, pcm):
    client.speak(pcm)
    client.send("input_audio_buffer.commit")


def cancelled(client):
    client.connection.response.create(response=ENDLESS)
    client.connection.response.cancel()
    assert client.done()["status"] == "cancelled"


def test_answer_that_two_coughs_cut_off_starts_again_as_it_was_asked_for(server):
    with RealtimeClient(server, ACK_ONLY) as client:
        client.write(FRANCE)
        client.connection.response.create(response=ENDLESS | {"metadata": {"topic": "maps"}})
        cough(client)
        cough(client)
        while len(client.transcripts()) < 2:
            client.until(TRANSCRIBED)
        again = client.until("response.created")["response"]
        words = ""
        while "Paris" not in words and len(words) < 100:
            words += client.until("response.output_audio_transcript.delta")["delta"]
    assert client.transcripts() == ["", ""] and again["metadata"] == {"topic": "maps"}
    assert words.startswith("The capital of France is Paris")


@pytest.mark.parametrize("spoken", [False, True])
def test_question_that_was_cancelled_gives_way_to_the_next_and_its_background_stays(server, voice, spoken):
    fact = "My dog is called Max."
    with RealtimeClient(server, MANUAL | ACK_ONLY) as client:
        client.write(fact)
        for question in (FRANCE, ITALY):
            commit(client, voice(question)) if spoken else client.write(question)
            if question == FRANCE:
                cancelled(client)
        answer = client.ask(**BRIEF | TEXT_ONLY)
    assert text_and_prompt_tokens(answer) == as_chat(server, f"{fact}\n{ITALY}")


def test_question_that_was_cancelled_can_be_asked_for_again(server):
    with RealtimeClient(server, ACK_ONLY) as client:
        client.write(FRANCE)
        cancelled(client)
        assert text_and_prompt_tokens(client.ask(**BRIEF | TEXT_ONLY)) == as_chat(server, FRANCE)


def test_question_gives_way_too_if_its_whole_answer_is_cut_before_the_first_word(server):
    with RealtimeClient(server, BRIEF) as client:
        item = client.ask(FRANCE)["output"][0]
        client.connection.conversation.item.truncate(item_id=item["id"], content_index=0, audio_end_ms=0)
        assert text_and_prompt_tokens(client.ask(ITALY, **TEXT_ONLY)) == as_chat(server, ITALY)


def test_speaker_who_pauses_and_goes_on_has_both_halves_heard(server, voice):
    with RealtimeClient(server, ACK_ONLY | ENDLESS) as client:
        client.speak(voice("Good morning.") + silence(1))
        client.until("response.created")
        client.update(**BRIEF | TEXT_ONLY)
        client.speak(voice(FRANCE) + silence(1))
        first, second = client.done(), client.done()
    assert first["status_details"]["reason"] == "turn_detected" and len(client.transcripts()) == 2
    assert text_and_prompt_tokens(second) == as_chat(server, "\n".join(client.transcripts()))


def test_client_that_detects_turns_itself_loses_no_half_of_a_sentence(server, voice):
    pcm = voice(FRANCE)
    middle = len(pcm) * 13 // 40 * 2
    with RealtimeClient(server, MANUAL | ACK_ONLY) as client:
        commit(client, pcm[:middle] + silence(0.3))
        cancelled(client)
        commit(client, pcm[middle:] + silence(0.3))
        answer = client.ask(**BRIEF | TEXT_ONLY)
    assert all(client.transcripts()) and text_and_prompt_tokens(answer) == as_chat(
        server, "\n".join(client.transcripts())
    )


def test_turn_that_ends_during_an_answer_comes_after_it(server, voice):
    part = {"type": "input_audio", "audio": base64.b64encode(voice(FRANCE)).decode()}
    with RealtimeClient(server, BRIEF | TEXT_ONLY) as client:
        client.connection.conversation.item.create(item={"type": "message", "role": "user", "content": [part]})
        client.connection.response.create()  # It waits for the transcript.
        client.write(ITALY)
        first, second = client.done(), client.ask()
    assert text_and_prompt_tokens(second) == as_chat(server, FRANCE, response_text(first), ITALY)


def message(*content):
    return {"item": {"type": "message", "role": "user", "content": content}}


REFUSED = {
    "image": ("conversation.item.create", message({"type": "input_image", "image_url": "data:,"})),
    "long": ("conversation.item.create", message({"type": "input_text", "text": "word " * 30_000})),
    "unreadable": ("conversation.item.create", message({"type": "input_text", "text": "," * 100_001})),
    "empty commit": ("input_audio_buffer.commit", {}),
}


@pytest.mark.parametrize("refused", REFUSED)
def test_refused_input_starts_no_response_to_the_question_before_it(server, refused):
    kind, fields = REFUSED[refused]
    with RealtimeClient(server, MANUAL | TEXT_ONLY | BRIEF) as client:
        first = client.ask(FRANCE)
        client.send(kind, **fields)
        client.until("error")
        assert client.refusal("response.create")["code"] == "no_new_input"
        assert len(client.of("response.created")) == 1
        client.send(kind, **fields)
        client.until("error")
        assert text_and_prompt_tokens(client.ask(ITALY)) == as_chat(server, FRANCE, response_text(first), ITALY)
