"""Faults that recur in speech servers, and that no test of a single route would show."""

import base64
import io
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from types import SimpleNamespace
from unittest.mock import MagicMock

import av
import httpx
import numpy as np
import openai
import psutil
import pytest
import torch
from starlette.routing import Route

from omnirt.config.loader import load_deployment
from omnirt.engine.observability.trace import Trace
from omnirt.errors import EngineError
from omnirt.protocol.outputs import AudioChunk
from omnirt.server.options import ServerOptions
from omnirt.server.routes.audio_output import AudioOutput, AudioStream
from omnirt.server.routes.speech import create_speech
from tests.support.realtime_client import STORY, RealtimeClient, response_text, start_endless_response
from tests.support.server import JOHN, LINDA, audio_part, wait_until, wav

QUESTION = "What is the capital of France?"
ANSWER = "The capital of France is Paris."
CHAT = "/v1/chat/completions"
ASR, LLM, TTS = "012"
TONE = AudioChunk(torch.full((24000,), 0.1), 24000)


def with_audio(audio_format="pcm16"):
    return {"modalities": ["text", "audio"], "audio": {"voice": JOHN, "format": audio_format}}


def schema(definition):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": definition}}


def audio_of(chunk):
    return base64.b64decode((chunk.choices[0].delta.model_dump().get("audio") or {}).get("data") or "")


def steps(server, stage):
    return server.metric("stage_gen_time_s_count", stage=stage)


def post_unread(server, route, **content):
    """The socket of a request that has been sent."""
    request = httpx.Request("POST", server.url + route, **content)
    head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    connection = socket.create_connection(("127.0.0.1", request.url.port), timeout=60)
    connection.sendall(f"POST {route} HTTP/1.1\r\n{head}\r\n".encode() + request.read())
    return connection


def test_start_up_shows_each_stage_loaded_before_it_says_ready(cascade):
    before_ready = cascade.log.partition("Ready at")[0]
    assert all(f"Loaded {stage} " in before_ready for stage in ("asr", "llm", "tts"))


def test_request_that_fails_inside_a_stage_spares_the_stream_in_its_batch(cascade):
    with cascade.chat(QUESTION, stream=True, extra_body={"ignore_eos": True}) as stream:
        with pytest.raises(openai.BadRequestError, match="cannot be met"):
            cascade.chat("Hello", response_format=schema({"$ref": "#"}))
        assert cascade.chat(QUESTION).choices[0].message.content == ANSWER
        assert cascade.metric("stage_running_requests", stage=LLM) == 1
        assert "".join(next(stream).choices[0].delta.content or "" for _ in range(8)) == ANSWER


@pytest.mark.parametrize("stage", [ASR, TTS], ids=["transcription", "speech"])
def test_disconnect_during_a_whole_reply_stops_its_work(cascade, stage):
    """Either would take over a hundred steps."""
    if stage == ASR:
        recording = wav(cascade.say(QUESTION, response_format="pcm") * 40)
        request = {"route": "/v1/audio/transcriptions", "files": {"file": recording}}
    else:
        request = {"route": "/v1/audio/speech", "json": {"input": f"{ANSWER} " * 128, "response_format": "wav"}}
    cascade.wait_idle()
    before, aborted = steps(cascade, stage), cascade.metric("requests_failed_total", reason="aborted")
    with post_unread(cascade, **request):
        wait_until(lambda: steps(cascade, stage) > before, "its first step")
    wait_until(lambda: cascade.metric("requests_failed_total", reason="aborted") == aborted + 1, "the abort", 60)
    stopped = steps(cascade, stage)
    cascade.wait_idle()
    assert steps(cascade, stage) - stopped < 40


def test_batch_work_beyond_its_share_of_the_queue_is_refused_and_an_admitted_stream_plays_on(cascade, cascade_config):
    limit, received, enough = load_deployment(cascade_config).limits.max_queued_requests, [], threading.Event()
    limit -= limit // 8
    endless = {"messages": [{"role": "user", "content": "Hello"}], "ignore_eos": True, "max_tokens": 4000}

    def listen(stream):
        while not enough.is_set():
            received.append(len(audio_of(next(stream))))

    def admitted():
        return cascade.metric("num_requests_running") + cascade.metric("num_requests_waiting")

    cascade.wait_idle()
    with ExitStack() as held:
        stream = held.enter_context(cascade.chat(STORY, stream=True, extra_body={"ignore_eos": True}, **with_audio()))
        listening = held.enter_context(ThreadPoolExecutor(1)).submit(listen, stream)
        held.callback(enough.set)
        wait_until(lambda: any(received), "the first audio")
        for _ in range(limit - 1):
            held.enter_context(post_unread(cascade, CHAT, json=endless))
        wait_until(lambda: admitted() == limit, "a full queue")
        for route, body in ((CHAT, endless), ("/v1/audio/speech", {"input": f"{ANSWER} " * 20})):
            refusal = cascade.http.post(route, json=body)
            assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
        assert cascade.chat(QUESTION, max_tokens=16).choices[0].message.content == ANSWER
        assert cascade.http.get("/health").status_code == 200
        spoken, played = steps(cascade, TTS), sum(received)
        wait_until(lambda: listening.done() or (steps(cascade, TTS) > spoken and sum(received) > played), "more audio")
        assert admitted() == limit
    listening.result()
    cascade.wait_idle()
    assert cascade.chat(QUESTION).choices[0].message.content == ANSWER


def test_decoder_that_is_stuck_holds_up_only_its_own_upload(cascade):
    silence = wav(np.zeros(2400))
    cascade.hear(silence)  # So that a decoder is running.
    decoders = [p for p in psutil.Process(cascade.process.pid).children() if "omnirt.media.child" in p.cmdline()]
    with ThreadPoolExecutor(1) as pool, ExitStack() as stuck:
        for decoder in decoders:
            decoder.suspend()
            stuck.callback(decoder.resume)
        upload = pool.submit(cascade.hear, silence)
        assert cascade.chat(QUESTION, **with_audio()).choices[0].message.content == ANSWER
        assert cascade.http.get("/health").status_code == 200 and not upload.done()
    assert upload.result().text == ""


async def test_audio_is_encoded_off_the_event_loop(monkeypatch):
    threads = []
    for name in ("AudioStreamEncoder.push", "encode_audio"):
        monkeypatch.setattr(
            f"omnirt.server.routes.audio_output.{name}", lambda *_, **__: threads.append(threading.get_ident()) or b""
        )
    await AudioStream(AudioOutput("mp3")).push(TONE)
    await AudioOutput("mp3").encode([TONE])
    assert len(threads) == 2 and threading.get_ident() not in threads


@pytest.mark.parametrize("form", ["sse", "audio"])
async def test_speech_that_fails_after_its_first_audio_does_not_end_like_a_whole_one(form):
    async def speak(*_, **__):
        yield TONE
        raise EngineError("the voice broke")

    async def receive():
        return {"type": "http.request", "body": json.dumps({"input": "Hello", "stream_format": form}).encode()}

    async def send(message):
        sent.append(message)

    engine = SimpleNamespace(speak=speak, info=MagicMock(speaks_in_tokens=False))
    sent, route = [], Route("/", partial(create_speech, engine, ServerOptions()), methods=["POST"])
    with suppress(EngineError):
        await route({"type": "http", "method": "POST", "path": "/", "headers": []}, receive, send)
    assert sent[0]["status"] == 200
    if form == "audio":
        assert sent[-1]["more_body"]
    else:
        *deltas, last = (json.loads(message["body"].removeprefix(b"data: ")) for message in sent[1:-1])
        assert {delta["type"] for delta in deltas} == {"speech.audio.delta"}
        assert (last["type"], last["error"]["message"]) == ("speech.audio.error", "the voice broke")


def test_next_session_gets_no_audio_of_one_that_disconnected_in_mid_response(cascade):
    with RealtimeClient(cascade, {"audio": {"output": {"voice": LINDA}}}) as first:
        start_endless_response(first)
    with RealtimeClient(cascade) as second:
        answer = second.ask(QUESTION)
    assert response_text(answer) == ANSWER
    assert {event["response_id"] for event in second.of("response.output_audio.delta")} == {answer["id"]}
    assert second.sound(answer) == cascade.say(ANSWER, response_format="pcm")


def test_spoken_message_longer_than_a_window_reaches_the_model_whole(cascade):
    lines = ["My dog is called Max.", "What is the name of my dog?"]
    first, last = (cascade.say(line, response_format="pcm") for line in lines)
    spoken, written = (
        cascade.chat(content, max_tokens=1).usage.prompt_tokens
        for content in ([audio_part(wav(first + bytes(31 * 48000) + last))], " ".join(lines))
    )
    assert spoken == written


def test_clause_too_long_for_one_pass_is_neither_cut_nor_drawn_out(cascade):
    # Each is over a hundred phonemes, and the input processor keeps all four in one clause.
    one, four = (len(cascade.say(" ".join(["7777777"] * count), response_format="pcm")) for count in (1, 4))
    assert 3.3 < four / one < 4.7


@pytest.mark.parametrize(("audio_format", "padding"), [("wav", 0), ("mp3", 2304)])
def test_chat_stream_of_several_clauses_has_one_header_and_one_encoder(cascade, audio_format, padding):
    line = schema({"const": "Hello. Come in. Sit."})
    chunks = list(cascade.chat("Hello", stream=True, response_format=line, **with_audio(audio_format)))
    pcm = cascade.say("".join(chunk.choices[0].delta.content or "" for chunk in chunks), response_format="pcm")
    with av.open(io.BytesIO(b"".join(map(audio_of, chunks)))) as file:
        assert file.format.name == audio_format
        assert 0 <= sum(frame.samples for frame in file.decode()) - len(pcm) // 2 <= padding


def test_markup_that_is_split_over_tokens_is_returned_but_not_spoken(cascade):
    written = "It is **about** `3.14` now"
    message = cascade.chat("Hello", response_format=schema({"const": written}), **with_audio()).choices[0].message
    assert message.content == message.audio.transcript == f'"{written}"'
    assert base64.b64decode(message.audio.data) == cascade.say('"It is about 3.14 now"', response_format="pcm")


def test_silence_is_empty_in_every_form_of_transcript(cascade):
    hear = partial(cascade.hear, wav(np.zeros(24000)))
    verbose = hear(response_format="verbose_json", timestamp_granularities=["word"])
    assert (verbose.text, verbose.segments, verbose.words) == ("", [], [])
    assert [hear(response_format=form) for form in ("text", "srt", "vtt")] == ["\n", "", "WEBVTT\n\n"]
    assert [(event.type, event.text) for event in hear(stream=True)] == [("transcript.text.done", "")]


def test_underrun_is_the_time_for_which_a_client_had_nothing_to_play(monkeypatch):
    trace, clock = Trace("speech", playback_speed=2), SimpleNamespace()
    monkeypatch.setattr("omnirt.engine.observability.trace.time", clock)
    for arrival in (10, 10.5, 13, 14.25):  # Each lasts a second at that speed.
        clock.monotonic = partial(float, arrival)
        trace.record_audio(2)
    assert trace.underrun_s == 1.25


def test_underrun_is_exported_for_streams_alone(cascade):
    names = ("audio_underrun_s_count", "audio_continuity_ok_total", "speech_stream_completed_total")
    before = np.array([*map(cascade.metric, names)])
    cascade.say("Hello")
    cascade.say("Hello", stream_format="audio")
    assert list([*map(cascade.metric, names)] - before) == [1, 1, 1]
