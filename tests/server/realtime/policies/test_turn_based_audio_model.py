"""Turn-based sessions with a model that takes audio directly: a tiny Qwen3-Omni."""

import asyncio
import base64
import json

import numpy as np
import pytest
import soxr

from omnirt.config.loader import load_deployment
from omnirt.media.fetch import UrlPolicy
from omnirt.media.vad import VadModel
from omnirt.pipelines.builder import ModelSources
from omnirt.platforms.discovery import load_platform
from omnirt.protocol.inputs import AudioInput
from omnirt.server.realtime.handlers import GA
from omnirt.server.realtime.policies.turn_based.policy import TurnBasedPolicy
from omnirt.server.realtime.session import Session
from omnirt.services.runtime import Runtime
from tests.support.realtime_client import (
    GREEDY,
    MANUAL,
    STORY,
    TEXT_ONLY,
    RealtimeClient,
    response_text,
    silence,
    start_endless_response,
    text_and_prompt_tokens,
    wait_for_sessions,
)
from tests.support.server import Server, audio_part, wait_until, wav

RATE = 16000  # the model's own, so that a chat can be given the very same samples
INSTRUCTED = {"instructions": "Be brief."}  # Without instructions, audio and text responses have different prompts.
VAD_TURNS = {"max_output_tokens": 3} | INSTRUCTED
MANUAL_TURNS = VAD_TURNS | MANUAL


@pytest.fixture
def server(omni):
    yield omni
    wait_for_sessions(omni)


def noise(seconds, seed=0):
    return np.random.default_rng(seed).integers(-8000, 8000, int(seconds * RATE), dtype="<i2").tobytes()


def as_chat(server, *turns):
    """A chat's text and prompt tokens after these turns, the user's first. Bytes are a WAV; a tuple is parts."""

    def part(each):
        return {"type": "text", "text": each} if isinstance(each, str) else audio_part(each)

    contents = [list(map(part, turn if isinstance(turn, tuple) else [turn])) for turn in turns]
    messages = [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]
    messages.insert(0, {"role": "system", "content": INSTRUCTED["instructions"]})
    reply = server.client.chat.completions.create(model="any", messages=messages, max_tokens=3, **GREEDY)
    return reply.choices[0].message.content.strip(), reply.usage.prompt_tokens


def test_turn_that_fills_the_talkers_context_ends_once_and_the_session_goes_on(tiny_qwen3_omni):
    with (
        Server(tiny_qwen3_omni, "--stage-overrides", '{"1": {"max_model_len": 128}}') as server,
        RealtimeClient(server, INSTRUCTED) as client,
    ):
        for turn in range(1, 4):
            response = client.ask("Go on.", ignore_eos=True, max_output_tokens=2000)
            assert response["status"] == "incomplete" and client.sound(response)
            assert server.metric("requests_success_total") == turn
            for item in client.of("conversation.item.done")[-2:]:
                client.connection.conversation.item.delete(item_id=item["item"]["id"])


def commit(client, pcm):
    client.speak(pcm, sample_rate_hz=RATE)
    client.connection.input_audio_buffer.commit()
    return client.until("conversation.item.done")["item"]


def test_committed_speech_reaches_the_model_and_stays_in_the_history_as_audio(server):
    with RealtimeClient(server, MANUAL_TURNS) as client:
        item = commit(client, noise(1))
        first = client.ask()
        part = {"type": "input_audio", "audio": base64.b64encode(noise(1, 1)).decode(), "transcript": "unread"}
        client.connection.conversation.item.create(item={"type": "message", "role": "user", "content": [part]})
        second = client.ask(**TEXT_ONLY)
    assert item["content"] == [{"type": "input_audio", "transcript": None}]
    assert (
        text_and_prompt_tokens(first) == as_chat(server, wav(noise(1), RATE)) != as_chat(server, wav(noise(1, 1), RATE))
    )
    assert text_and_prompt_tokens(second) == as_chat(
        server, wav(noise(1), RATE), response_text(first), wav(noise(1, 1))
    )
    assert np.frombuffer(client.sound(first), "<i2").std() > 1000
    assert [timing["stage"] for timing in first["timings"]] == ["thinker", "talker"]
    assert "audio_tokens" not in first["usage"]["input_token_details"]
    assert not [event for event in client.events if "transcription" in event["type"]]


def test_speech_interrupts_cuts_the_history_to_about_what_was_played_and_is_answered(server, voice):
    question = soxr.resample(np.frombuffer(voice("What is the capital of Italy?"), "<i2"), 24000, RATE).tobytes()
    with RealtimeClient(server, VAD_TURNS) as client:
        item_id = start_endless_response(client)["item_id"]
        while len(client.of("response.output_audio.delta")) < 8:
            client.until("response.output_audio.delta")
        client.speak(question + silence(1, RATE), sample_rate_hz=RATE)
        old, new = client.done(), client.done()
        played_s = len(client.sound(old)) / 48000
        client.connection.conversation.item.truncate(item_id=item_id, content_index=0, audio_end_ms=2000)
        retained = response_text(client.retrieve(item_id))
    generated = "".join(event["delta"] for event in client.of("response.output_audio_transcript.delta", old))
    assert old["status_details"]["reason"] == "turn_detected" and len(response_text(old)) <= 15 * played_s < len(
        generated
    )
    assert generated.startswith(retained) and 20 <= len(retained) <= 30
    (started,), (stopped,) = (client.of(f"input_audio_buffer.speech_{phase}") for phase in ("started", "stopped"))
    audio_input = wav(
        (question + silence(1, RATE))[32 * started["audio_start_ms"] : 32 * stopped["audio_end_ms"]], RATE
    )
    history = [STORY, response_text(old), audio_input] if response_text(old) else [audio_input]
    assert text_and_prompt_tokens(new) == as_chat(server, *history) and client.sound(new)


def test_old_audio_is_truncated_from_the_context_window(server):
    window = {"truncation": {"type": "retention_ratio", "token_limits": {"post_instructions": 200}}}
    with RealtimeClient(server, MANUAL_TURNS | TEXT_ONLY | window) as client:
        items, responses = zip(*((commit(client, noise(4, seed)), client.ask()) for seed in range(5)), strict=True)
        assert "no item" in client.refusal("conversation.item.retrieve", item_id=items[0]["id"])["message"]
    sizes = [response["usage"]["input_tokens"] for response in responses]
    assert 52 < sizes[0] < sizes[1] and max(sizes) < 220


def test_one_sample_of_audio_is_answered(server):
    with RealtimeClient(server, MANUAL_TURNS | TEXT_ONLY) as client:
        commit(client, bytes(2))
        assert client.ask()["usage"]["output_tokens"] == 3


def test_session_of_transcripts_alone_is_refused_and_the_session_goes_on(server):
    with RealtimeClient(server, intent="transcription") as client:
        assert "makes no transcripts" in client.created["error"]["message"]
    with RealtimeClient(server, TEXT_ONLY | VAD_TURNS) as client:
        audio_input = client.created["session"]["audio"]["input"]
        assert audio_input["transcription"] is None and audio_input["turn_detection"]["type"] == "server_vad"
        error = client.refusal("session.update", session={"type": "transcription"})
        assert error["param"] == "session.type" and "makes no transcripts" in error["message"]
        assert text_and_prompt_tokens(client.ask("Hello")) == as_chat(server, "Hello")


@pytest.mark.parametrize("model", ["omni", "minicpm"])
def test_first_spoken_answer_finds_the_prompt_of_its_voice_in_the_cache(request, model):
    server, tool = request.getfixturevalue(model), {"type": "function", "name": f"unused_by_{model}"}
    with RealtimeClient(server) as client:
        steps = server.metric("stage_gen_time_s_count", stage="0")
        client.update(tools=[tool], tool_choice="none", max_output_tokens=1)
        wait_until(lambda: server.metric("stage_gen_time_s_count", stage="0") > steps, "the prefill")
        wait_until(lambda: not server.metric("stage_running_requests"), "the prefill's end")
        usage = client.ask("Hi")["usage"]
    assert usage["input_tokens"] - usage["input_token_details"]["cached_tokens"] < 64
    wait_for_sessions(server)


@pytest.mark.slow
async def test_a_turn_renders_once_with_the_same_sounds_and_no_turn_outgrows_the_history(tiny_qwen3_omni, tmp_path):
    (path := tmp_path / "deploy.yaml").write_text("limits: {max_audio_seconds: 5}")
    sources, policy = ModelSources(str(tiny_qwen3_omni)), UrlPolicy(False, None)
    engine = Runtime(sources, load_deployment(path), load_platform("cpu"), policy=policy).engine
    await engine.start()
    session, chat, rendered = Session(engine, VadModel(None), GA, TurnBasedPolicy), engine._pipeline.chat, []

    def record_audio(chat_input, sampling):
        rendered.append([part for turn in chat_input.messages for part in turn.parts if isinstance(part, AudioInput)])
        return chat(chat_input, sampling)

    async def send(kind, until=None, **fields):
        await session.receive(json.dumps({"type": kind, **fields}))
        while until and (event := json.loads(await session.events.get()))["type"] != until:
            assert event["type"] != "error", event
        return event if until else None

    try:
        await send("session.update", "session.updated", session=MANUAL_TURNS | TEXT_ONLY | {"sample_rate_hz": RATE})
        await asyncio.wait([session.policy.responses._task])  # It prefills the new instructions.
        engine._pipeline.chat = record_audio
        for seed in range(4):
            await send("input_audio_buffer.append", audio=base64.b64encode(noise(2, seed)).decode())
            await send("input_audio_buffer.commit")
            await send("response.create", "response.done")
        refusal = await send("input_audio_buffer.append", "error", audio=base64.b64encode(noise(6)).decode())
    finally:
        session.close()
        await engine.aclose()
    assert list(map(len, rendered)) == [1, 2, 2, 2] and rendered[0][0] is rendered[1][0]
    assert refusal["error"]["code"] == "input_backpressure"
