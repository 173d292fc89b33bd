import base64
import io
import json
import os
import wave
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from tests.support.cosyvoice3_cloning import recording
from tests.support.realtime_client import RealtimeClient, response_text
from tests.support.server import PIPER, WHISPER, Server, wav, word_errors

TOKEN = 960  # samples
MODES = [{"ref_text": "What I said."}, {"instructions": "Be slow."}, {"x_vector_only_mode": True}]
LONG = " ".join(f"This is the sentence that has the number {n}." for n in range(7))  # two to a piece


def cloning(number, mode=0, seconds=1.0, **more):
    audio = base64.b64encode(wav(recording(number, seconds))).decode()
    return {"ref_audio": f"data:audio/wav;base64,{audio}", "seed": 1, **MODES[mode], **more}


def speak(server, text, extra, voice="default"):
    """The samples, and the response's headers."""
    reply = server.client.audio.speech.with_raw_response.create(
        model="any", input=text, voice=voice, response_format="wav", extra_body=extra
    )
    with wave.open(io.BytesIO(reply.content)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768, reply.headers


def stream(server, text, extra):
    body = {"input": text, "response_format": "pcm", "stream_format": "sse", **extra}
    with server.http.stream("POST", "/v1/audio/speech", json=body) as reply:
        yield from (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {"))


def same(one, other):
    return len(one) == len(other) and np.abs(one - other).max() < 1e-3


def test_each_mode_and_each_voice_sounds_its_own(cosy):
    requests = [cloning(0, 0), cloning(0, 1), cloning(0, 2), cloning(1, 2)]
    results = [speak(cosy, "Hi there.", extra) for extra in requests]
    for n, (samples, headers) in enumerate(results):
        assert len(samples) == TOKEN * (int(headers["X-VLLM-OMNI-output-tokens"]) - 1) and samples.std() > 0.01
        assert not any(same(samples, other) for other, _ in results[:n])
    assert len(results[2][0]) == len(results[3][0])  # The talker said the same, so the difference comes from the flow.


def test_long_text_is_streamed_whole_and_a_cut_is_reported(cosy):
    *deltas, done = stream(cosy, LONG, extra := cloning(0, max_new_tokens=10))
    streamed = np.frombuffer(b"".join(base64.b64decode(delta["audio"]) for delta in deltas), "<i2") / 32768
    assert (len(streamed), done["usage"]["output_tokens"], done["finish_reason"]) == (40 * TOKEN, 40, "length")
    assert len(deltas) >= 4 and same(streamed, speak(cosy, LONG, extra)[0])


def test_bad_request_is_refused_and_the_next_is_served(cosy):
    with pytest.raises(openai.BadRequestError, match=r"/v1/audio/voices.*ref_audio|ref_audio.*/v1/audio/voices"):
        speak(cosy, "Hi.", {}, voice="nobody")
    assert len(speak(cosy, "Slowly<|endofprompt|>Hi.", cloning(0))[0]) > 0
    assert len(speak(cosy, "...", cloning(0))[0]) == 0 < len(speak(cosy, "Hi.", cloning(0))[0])


def test_recordings_of_any_length_share_a_batch_and_one_too_long_fails_alone(cosy):
    requests = [cloning(4, seconds=seconds) for seconds in (60, 1, 8)]
    with ThreadPoolExecutor(3) as pool:
        too_long, *results = [pool.submit(speak, cosy, "Hi.", extra) for extra in requests]
    assert too_long.exception().param == "ref_audio"
    for result, extra in zip(results, requests[1:], strict=True):
        assert same(result.result()[0], speak(cosy, "Hi.", extra)[0])


@pytest.fixture
def stored(cosy):
    form = {"name": "chatting", "consent": "given", "ref_text": "What I said."}
    cosy.http.post("/v1/audio/voices", data=form, files={"audio_sample": wav(recording(3))}).raise_for_status()
    yield "chatting"
    cosy.http.delete("/v1/audio/voices/chatting").raise_for_status()


def test_each_turn_of_a_session_is_spoken_as_its_text_alone_is(cosy, stored):
    with RealtimeClient(cosy, {"audio": {"output": {"voice": stored}}}) as caller:
        for text in ("Hello", "And then?"):
            response = caller.ask(text, max_output_tokens=12)
            samples = np.frombuffer(caller.sound(response), "<i2") / 32768
            assert len(samples) and same(samples, speak(cosy, response_text(response), {"seed": 1}, stored)[0])


def test_chat_speaks_in_a_stored_voice(cosy, stored):
    only_a = {"logit_bias": {str(3 + ord("a") - ord("!")): 100}, "max_tokens": 4}
    reply = cosy.chat("Hello", modalities=["text", "audio"], audio={"voice": stored, "format": "pcm16"}, **only_a)
    audio = reply.choices[0].message.audio
    samples = np.frombuffer(base64.b64decode(audio.data), "<i2") / 32768
    assert audio.transcript == "aaaa" and same(samples, speak(cosy, "aaaa", cloning(3))[0])


@pytest.mark.parametrize("count", [24, pytest.param(360, marks=[pytest.mark.slow, pytest.mark.timeout(1200)])])
def test_no_caller_gets_anothers_voice_under_load_with_aborts(cosy, count):
    def run(number):
        extra = cloning(100 + number, number % 3, 1 + number % 4 / 4, seed=number // 6)
        return speak(cosy, ("Hi.", "Oh no.")[number % 2], extra)[0]

    def run_after_an_abort(number):
        if number % 8 == 3:
            events = stream(cosy, LONG, cloning(1000 + number))
            assert next(events)["type"] == "speech.audio.delta"
            events.close()
        return run(number)

    aborted = cosy.metric("requests_failed_total", reason="aborted")
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(run_after_an_abort, range(count)))
    cosy.wait_idle()
    assert cosy.metric("requests_failed_total", reason="aborted") > aborted
    for number, samples in enumerate(together):
        assert same(samples, run(number)), number
        assert not any(same(samples, other) for other in together[:number])


@pytest.mark.extended
def test_checkpoint_is_served_alone_with_no_flags_and_over_two_processes(tiny_cosyvoice3):
    results = []
    for flags in ([], ["--stage-overrides", '{"1": {"devices": "1"}}']):
        with Server(tiny_cosyvoice3, *flags) as server:
            results.append(speak(server, "Hi there.", cloning(0, seconds=30))[0])
            with pytest.raises(openai.BadRequestError, match="ref_text"):
                speak(server, "Hi.", cloning(0, ref_text=None))
    assert len(results[0]) == len(results[1]) > 0 and np.corrcoef(results)[0, 1] > 0.99


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_real_weights_speak_what_whisper_hears():
    if not (folder := os.environ.get("OMNIRT_TEST_COSYVOICE3")):
        pytest.skip("OMNIRT_TEST_COSYVOICE3 names no checkpoint folder")
    text = "The weather is fine today, so we will walk down to the river and have our lunch there."
    with Server("--tts", PIPER) as piper:
        sample = piper.say(transcript := "This is a short recording of my voice, made in a quiet room.")
    reference = {"ref_audio": f"data:audio/wav;base64,{base64.b64encode(sample).decode()}", "seed": 1}
    with Server("--asr", WHISPER, "--tts", folder, device="auto") as server:
        for mode in ({"ref_text": transcript}, {"instructions": "Please speak calmly."}, {"x_vector_only_mode": True}):
            samples, headers = speak(server, text, reference | mode)
            assert headers["X-Omnirt-Finish-Reason"] == "stop"
            assert word_errors(text, server.hear(wav(samples), language="en").text) < 0.2, mode
