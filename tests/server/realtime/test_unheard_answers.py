"""What the model is asked after an answer of which nothing was heard, or an input that was refused."""

import base64

import pytest

from tests.support.realtime_client import ENDLESS, MANUAL, WRITTEN, Caller, answered, as_chat, said, silence

FRANCE, ITALY = "What is the capital of France?", "What is the capital of Italy?"
BRIEF = {"max_output_tokens": 8}
TRANSCRIBED = "conversation.item.input_audio_transcription.completed"
# The answer counts as unheard until it is acknowledged, so no test races its first sound.
UNHEARD = {"playback_commit_policy": "ack_only"}
# At a threshold of 0 the detector takes anything for speech, and silence has no words.
ANY_SOUND = {"type": "server_vad", "threshold": 0, "prefix_padding_ms": 0}
SPEECH_ONLY = {"type": "server_vad", "threshold": 0.5, "prefix_padding_ms": 300}


def cough(caller):
    """A turn without a word, which the server's own detector begins and ends."""
    for detection, seconds in ((ANY_SOUND, 0.2), (SPEECH_ONLY, 0.6)):
        caller.send("session.update", session={"turn_detection": detection})
        caller.speak(silence(seconds), 48_000)


def commit(caller, pcm):
    caller.speak(pcm)
    caller.send("input_audio_buffer.commit")


def cancelled(caller):
    caller.connection.response.create(response=ENDLESS)
    caller.connection.response.cancel()
    assert caller.done()["status"] == "cancelled"


def test_answer_that_two_coughs_cut_off_starts_again_as_it_was_asked_for(server):
    with Caller(server, UNHEARD) as caller:
        caller.write(FRANCE)
        caller.connection.response.create(response=ENDLESS | {"metadata": {"topic": "maps"}})
        cough(caller)
        cough(caller)
        while len(caller.transcripts()) < 2:
            caller.until(TRANSCRIBED)
        again = caller.until("response.created")["response"]
        words = ""
        while "Paris" not in words and len(words) < 100:
            words += caller.until("response.output_audio_transcript.delta")["delta"]
    assert caller.transcripts() == ["", ""] and again["metadata"] == {"topic": "maps"}
    assert words.startswith("The capital of France is Paris")


@pytest.mark.parametrize("spoken", [False, True])
def test_question_that_was_cancelled_gives_way_to_the_next_and_its_background_stays(server, voice, spoken):
    fact = "My dog is called Max."
    with Caller(server, MANUAL | UNHEARD) as caller:
        caller.write(fact)
        for question in (FRANCE, ITALY):
            commit(caller, voice(question)) if spoken else caller.write(question)
            if question == FRANCE:
                cancelled(caller)
        answer = caller.ask(**BRIEF | WRITTEN)
    assert answered(answer) == as_chat(server, f"{fact}\n{ITALY}")


def test_question_that_was_cancelled_can_be_asked_for_again(server):
    with Caller(server, UNHEARD) as caller:
        caller.write(FRANCE)
        cancelled(caller)
        assert answered(caller.ask(**BRIEF | WRITTEN)) == as_chat(server, FRANCE)


def test_question_gives_way_too_if_its_whole_answer_is_cut_before_the_first_word(server):
    with Caller(server, BRIEF) as caller:
        item = caller.ask(FRANCE)["output"][0]
        caller.connection.conversation.item.truncate(item_id=item["id"], content_index=0, audio_end_ms=0)
        assert answered(caller.ask(ITALY, **WRITTEN)) == as_chat(server, ITALY)


def test_speaker_who_pauses_and_goes_on_has_both_halves_heard(server, voice):
    with Caller(server, UNHEARD | ENDLESS) as caller:
        caller.speak(voice("Good morning.") + silence(1))
        caller.until("response.created")
        caller.update(**BRIEF | WRITTEN)
        caller.speak(voice(FRANCE) + silence(1))
        first, second = caller.done(), caller.done()
    assert first["status_details"]["reason"] == "turn_detected" and len(caller.transcripts()) == 2
    assert answered(second) == as_chat(server, "\n".join(caller.transcripts()))


def test_client_that_detects_turns_itself_loses_no_half_of_a_sentence(server, voice):
    pcm = voice(FRANCE)
    middle = len(pcm) * 13 // 40 * 2
    with Caller(server, MANUAL | UNHEARD) as caller:
        commit(caller, pcm[:middle] + silence(0.3))
        cancelled(caller)
        commit(caller, pcm[middle:] + silence(0.3))
        answer = caller.ask(**BRIEF | WRITTEN)
    assert all(caller.transcripts()) and answered(answer) == as_chat(server, "\n".join(caller.transcripts()))


def test_turn_that_ends_during_an_answer_comes_after_it(server, voice):
    part = {"type": "input_audio", "audio": base64.b64encode(voice(FRANCE)).decode()}
    with Caller(server, BRIEF | WRITTEN) as caller:
        caller.connection.conversation.item.create(item={"type": "message", "role": "user", "content": [part]})
        caller.connection.response.create()  # It waits for the transcript.
        caller.write(ITALY)
        first, second = caller.done(), caller.ask()
    assert answered(second) == as_chat(server, FRANCE, said(first), ITALY)


def message(*content):
    return {"item": {"type": "message", "role": "user", "content": content}}


REFUSED = {
    "picture": ("conversation.item.create", message({"type": "input_image", "image_url": "data:,"})),
    "long": ("conversation.item.create", message({"type": "input_text", "text": "word " * 30_000})),
    "unreadable": ("conversation.item.create", message({"type": "input_text", "text": "," * 100_001})),
    "empty commit": ("input_audio_buffer.commit", {}),
}


@pytest.mark.parametrize("refused", REFUSED)
def test_refused_input_starts_no_response_to_the_question_before_it(server, refused):
    kind, fields = REFUSED[refused]
    with Caller(server, MANUAL | WRITTEN | BRIEF) as caller:
        first = caller.ask(FRANCE)
        caller.send(kind, **fields)
        caller.until("error")
        assert caller.refusal("response.create")["code"] == "no_new_input"
        assert len(caller.of("response.created")) == 1
        caller.send(kind, **fields)
        caller.until("error")
        assert answered(caller.ask(ITALY)) == as_chat(server, FRANCE, said(first), ITALY)
