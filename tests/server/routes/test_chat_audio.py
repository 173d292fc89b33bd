"""The main job: a spoken question in, text and speech out, through the official client."""

import base64
import io
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest

from tests.support.paths import ROOT
from tests.support.server import JOHN, LINDA, audio_part, url_part, wav, word_errors, words
from tests.support.speech import pitch

SPOKEN = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "pcm16"}}
STORY = "Describe a walk in the forest in three short sentences."


def streamed(server, content, **options):
    """The text, the PCM, and the modality of each chunk that held either."""
    text, data, order = "", "", []
    for chunk in server.chat(content, stream=True, **{**SPOKEN, **options}):
        delta = chunk.choices[0].delta.model_dump()
        text, data = text + (delta["content"] or ""), data + ((delta.get("audio") or {}).get("data") or "")
        if delta["content"] or (delta.get("audio") or {}).get("data"):
            order.append(chunk.modality)
    return text, base64.b64decode(data, validate=True), order


def test_spoken_question_gets_its_answer_in_text_and_speech(cascade):
    text, pcm, _ = streamed(cascade, [audio_part(cascade.say("What is the capital of France?"))])
    assert text == "The capital of France is Paris."
    assert words(cascade.hear(wav(pcm)).text) == words(text)


def test_speech_starts_while_the_text_is_written_and_reaches_its_last_word(cascade):
    text, pcm, order = streamed(cascade, STORY, max_tokens=200, seed=1)
    assert order[order.index("audio") :].count("text") > 10
    heard = cascade.hear(wav(pcm)).text
    assert word_errors(text, heard) <= 0.1 and words(heard)[-1] == words(text)[-1]


def test_reply_cut_by_its_limit_is_spoken_to_its_last_word_and_says_so(cascade):
    choice = cascade.chat("What is the capital of France?", max_tokens=4, seed=1, **SPOKEN).choices[0]
    assert (choice.finish_reason, choice.message.content) == ("length", "The capital of France")
    assert words(cascade.hear(wav(base64.b64decode(choice.message.audio.data))).text) == words("The capital of France")


@pytest.mark.slow
def test_sixteen_callers_in_two_voices_each_get_their_own(cascade):
    countries = "France Germany Italy Spain Japan China Russia Egypt Canada Greece Ireland England Portugal".split()  # noqa: SIM905
    callers = [(country, (JOHN, LINDA)[n % 2]) for n, country in enumerate([*countries, "Poland", "Norway", "Austria"])]
    questions = {country: cascade.say(f"What is the capital of {country}?") for country, _ in callers}

    def call(caller):
        country, voice = caller
        options = {"audio": {"voice": voice, "format": "pcm16"}, "seed": 5, "max_tokens": 12}
        return streamed(cascade, [audio_part(questions[country])], **options)

    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(call, callers))
    assert len({text for text, _, _ in replies}) == 16
    for (country, voice), (text, pcm, _) in zip(callers, replies, strict=True):
        assert text == cascade.chat([audio_part(questions[country])], max_tokens=12).choices[0].message.content
        assert pcm == cascade.say(text, voice, "pcm", seed=5)
        assert (pitch(pcm) > 160) == (voice == LINDA)


def test_whole_reply_holds_text_transcript_and_a_file(cascade):
    reply = cascade.chat(
        "What is the capital of Italy?", modalities=["text", "audio"], audio={"voice": LINDA, "format": "mp3"}
    )
    (choice,) = reply.choices
    assert choice.message.content == choice.message.audio.transcript == "The capital of Italy is Rome."
    with av.open(io.BytesIO(base64.b64decode(choice.message.audio.data))) as file:
        assert file.format.name == "mp3"
        assert sum(frame.samples for frame in file.decode()) == pytest.approx(
            choice.audio_metadata["frame_count"], abs=2
        )


def test_audio_alone_returns_no_text_and_true_counts_for_each_stage(cascade):
    reply = cascade.chat([audio_part(cascade.say("What is the capital of France?"))], modalities=["audio"], seed=1)
    assert reply.choices[0].message.content is None
    assert "Paris" in cascade.hear(base64.b64decode(reply.choices[0].message.audio.data)).text
    asr, llm, tts = (stage["usage"] for stage in reply.metrics["stages"])
    assert (asr["generated_tokens"], llm["generated_tokens"]) == (8, reply.usage.completion_tokens)
    assert set(tts.values()) == {0}


def test_clients_accumulator_rebuilds_the_whole_reply(cascade):
    request = {"model": "any", "messages": [{"role": "user", "content": "Say hello."}], "seed": 3, **SPOKEN}
    request |= {"max_tokens": 24, "temperature": 0}
    with cascade.client.chat.completions.stream(**request) as stream:
        list(stream)
        message = stream.current_completion_snapshot.choices[0].message
    whole = cascade.client.chat.completions.create(**request).choices[0].message
    assert (message.role, message.content, message.audio.transcript) == ("assistant", whole.content, whole.content)
    assert message.audio.id.count("audio_") == 1 and message.audio.expires_at == pytest.approx(
        whole.audio.expires_at, rel=0.1
    )
    ours, theirs = (np.frombuffer(base64.b64decode(m.audio.data), "<i2") for m in (message, whole))
    np.testing.assert_allclose(ours, theirs, atol=2)


def test_without_audio_voice_each_chunk_is_a_file_in_content(cascade):
    chunks = list(
        cascade.chat(
            STORY, stream=True, max_tokens=30, modalities=["text", "audio"], extra_body={"speaker": LINDA.lower()}
        )
    )
    files = [base64.b64decode(chunk.choices[0].delta.content) for chunk in chunks if chunk.modality == "audio"]
    assert len(files) > 1 and all(file.startswith(b"RIFF") and pitch(file[44:]) > 160 for file in files)
    assert [chunk.choices[0].finish_reason for chunk in chunks if chunk.choices[0].finish_reason] == ["length"]


def test_every_spoken_turn_takes_its_own_place_in_the_conversation(cascade):
    def ask(first, second):
        messages = [
            {"role": "user", "content": [first]},
            {"role": "assistant", "content": None, "audio": {"id": "audio_1", "transcript": "Hello!"}},
            {"role": "user", "content": [{"type": "text", "text": "Be brief."}, second]},
        ]
        reply = cascade.client.chat.completions.create(model="any", messages=messages, temperature=0, max_tokens=16)
        return reply.choices[0].message.content, reply.usage.prompt_tokens

    lines = ["My dog is called Max.", "What is the name of my dog?"]
    spoken = ask(audio_part(cascade.say(lines[0])), url_part("audio", cascade.say(lines[1], response_format="opus")))
    assert spoken == ask(*({"type": "text", "text": line} for line in lines))


def test_disconnect_stops_every_stage(cascade):
    before = cascade.metric("speech_stream_aborted_total")
    with cascade.chat(STORY, stream=True, extra_body={"ignore_eos": True}, **SPOKEN) as stream:
        next(chunk for chunk in stream if chunk.modality == "audio")
        assert cascade.metric("kv_blocks_used") > 0 and cascade.metric("num_requests_running") == 1
    cascade.wait_idle()
    assert cascade.metric("speech_stream_aborted_total") == before + 1


def test_readmes_example_prints_and_saves_the_answer(cascade, tmp_path):
    (tmp_path / "question").write_bytes(cascade.say("What is the capital of France?", response_format="aac"))
    command = [sys.executable, ROOT / "examples/ask_aloud.py", "question"]
    printed = subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"OPENAI_BASE_URL": f"{cascade.url}/v1"})
    assert printed.endswith(b"\nThe spoken answer is in answer.wav\n") and len(printed.split()) > 6
    assert cascade.hear((tmp_path / "answer.wav").read_bytes()).text
