"""Sessions with a model that takes speech as sound: a tiny Qwen3-Omni."""

import asyncio
import base64
import json

import numpy as np
import pytest
import soxr

from omnirt.config.loader import load_deployment
from omnirt.errors import InvalidRequestError
from omnirt.media.fetch import UrlPolicy
from omnirt.media.vad import VadModel
from omnirt.pipelines.builder import ModelSources
from omnirt.platforms.discovery import load_platform
from omnirt.protocol.inputs import AudioInput
from omnirt.server.realtime.dialect import GA
from omnirt.server.realtime.items import History, Item
from omnirt.server.realtime.session import Session
from omnirt.server.realtime.turn_based import TurnBasedPolicy
from omnirt.services.runtime import Runtime
from tests.support.realtime_client import (
    MANUAL,
    STEADY,
    STORY,
    WRITTEN,
    Caller,
    answered,
    said,
    silence,
    talking,
    wait_for_sessions,
)
from tests.support.server import Server, audio_part, wait_until, wav

RATE = 16000  # the model's own, so that a chat can be given the very same samples
INSTRUCTED = {"instructions": "Be brief."}  # Else a spoken answer has another prompt than a written one.
BY_VAD = {"max_output_tokens": 3} | INSTRUCTED
BY_HAND = BY_VAD | MANUAL


@pytest.fixture
def server(omni):
    yield omni
    wait_for_sessions(omni)


def noise(seconds, seed=0):
    return np.random.default_rng(seed).integers(-8000, 8000, int(seconds * RATE), dtype="<i2").tobytes()


def as_chat(server, *turns):
    """What `answered` should give after these turns, the user's first. Bytes are a WAV file, and a tuple is parts."""

    def part(each):
        return {"type": "text", "text": each} if isinstance(each, str) else audio_part(each)

    contents = [list(map(part, turn if isinstance(turn, tuple) else [turn])) for turn in turns]
    messages = [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]
    messages.insert(0, {"role": "system", "content": INSTRUCTED["instructions"]})
    reply = server.client.chat.completions.create(model="any", messages=messages, max_tokens=3, **STEADY)
    return reply.choices[0].message.content.strip(), reply.usage.prompt_tokens


def test_turn_that_fills_the_talkers_context_ends_once_and_the_session_goes_on(tiny_qwen3_omni):
    with (
        Server(tiny_qwen3_omni, "--stage-overrides", '{"1": {"max_model_len": 128}}') as server,
        Caller(server, INSTRUCTED) as caller,
    ):
        for turn in range(1, 4):
            response = caller.ask("Go on.", ignore_eos=True, max_output_tokens=2000)
            assert response["status"] == "incomplete" and caller.sound(response)
            assert server.metric("requests_success_total") == turn
            for item in caller.of("conversation.item.done")[-2:]:
                caller.connection.conversation.item.delete(item_id=item["item"]["id"])


def commit(caller, pcm):
    caller.speak(pcm, sample_rate_hz=RATE)
    caller.connection.input_audio_buffer.commit()
    return caller.until("conversation.item.done")["item"]


def test_committed_speech_is_heard_and_stays_in_the_history_as_sound(server):
    with Caller(server, BY_HAND) as caller:
        item = commit(caller, noise(1))
        first = caller.ask()
        part = {"type": "input_audio", "audio": base64.b64encode(noise(1, 1)).decode(), "transcript": "unread"}
        caller.connection.conversation.item.create(item={"type": "message", "role": "user", "content": [part]})
        second = caller.ask(**WRITTEN)
    assert item["content"] == [{"type": "input_audio", "transcript": None}]
    assert answered(first) == as_chat(server, wav(noise(1), RATE)) != as_chat(server, wav(noise(1, 1), RATE))
    assert answered(second) == as_chat(server, wav(noise(1), RATE), said(first), wav(noise(1, 1)))
    assert np.frombuffer(caller.sound(first), "<i2").std() > 1000
    assert [timing["stage"] for timing in first["timings"]] == ["thinker", "talker"]
    assert "audio_tokens" not in first["usage"]["input_token_details"]
    assert not [event for event in caller.events if "transcription" in event["type"]]


def test_speech_interrupts_cuts_the_history_to_about_what_was_played_and_is_answered(server, voice):
    question = soxr.resample(np.frombuffer(voice("What is the capital of Italy?"), "<i2"), 24000, RATE).tobytes()
    with Caller(server, BY_VAD) as caller:
        item_id = talking(caller)["item_id"]
        while len(caller.of("response.output_audio.delta")) < 8:
            caller.until("response.output_audio.delta")
        caller.speak(question + silence(1, RATE), sample_rate_hz=RATE)
        old, new = caller.done(), caller.done()
        played_s = len(caller.sound(old)) / 48000
        caller.connection.conversation.item.truncate(item_id=item_id, content_index=0, audio_end_ms=2000)
        kept = said(caller.retrieve(item_id))
    written = "".join(event["delta"] for event in caller.of("response.output_audio_transcript.delta", old))
    assert old["status_details"]["reason"] == "turn_detected" and len(said(old)) <= 15 * played_s < len(written)
    assert written.startswith(kept) and 20 <= len(kept) <= 30
    (started,), (stopped,) = (caller.of(f"input_audio_buffer.speech_{edge}") for edge in ("started", "stopped"))
    heard = wav((question + silence(1, RATE))[32 * started["audio_start_ms"] : 32 * stopped["audio_end_ms"]], RATE)
    history = [STORY, said(old), heard] if said(old) else [heard]
    assert answered(new) == as_chat(server, *history) and caller.sound(new)


def test_old_sound_slides_out_of_the_window(server):
    window = {"truncation": {"type": "retention_ratio", "token_limits": {"post_instructions": 200}}}
    with Caller(server, BY_HAND | WRITTEN | window) as caller:
        items, responses = zip(*((commit(caller, noise(4, seed)), caller.ask()) for seed in range(5)), strict=True)
        assert "no item" in caller.refusal("conversation.item.retrieve", item_id=items[0]["id"])["message"]
    sizes = [response["usage"]["input_tokens"] for response in responses]
    assert 52 < sizes[0] < sizes[1] and max(sizes) < 220


def test_the_shortest_sound_is_answered(server):
    with Caller(server, BY_HAND | WRITTEN) as caller:
        commit(caller, bytes(2))
        assert caller.ask()["usage"]["output_tokens"] == 3


def test_session_of_transcripts_alone_is_refused_and_the_session_goes_on(server):
    with Caller(server, intent="transcription") as caller:
        assert "makes no transcripts" in caller.created["error"]["message"]
    with Caller(server, WRITTEN | BY_VAD) as caller:
        heard = caller.created["session"]["audio"]["input"]
        assert heard["transcription"] is None and heard["turn_detection"]["type"] == "server_vad"
        error = caller.refusal("session.update", session={"type": "transcription"})
        assert error["param"] == "session.type" and "makes no transcripts" in error["message"]
        assert answered(caller.ask("Hello")) == as_chat(server, "Hello")


@pytest.mark.parametrize("model", ["omni", "minicpm"])
def test_first_spoken_answer_finds_the_prompt_of_its_voice_in_the_cache(request, model):
    server, tool = request.getfixturevalue(model), {"type": "function", "name": f"unused_by_{model}"}
    with Caller(server) as caller:
        steps = server.metric("stage_gen_time_s_count", stage="0")
        caller.update(tools=[tool], tool_choice="none", max_output_tokens=1)
        wait_until(lambda: server.metric("stage_gen_time_s_count", stage="0") > steps, "the prefill")
        wait_until(lambda: not server.metric("stage_running_requests"), "the prefill's end")
        usage = caller.ask("Hi")["usage"]
    assert usage["input_tokens"] - usage["input_token_details"]["cached_tokens"] < 64
    wait_for_sessions(server)


def test_a_history_that_nobody_answers_holds_a_bounded_amount_of_sound():
    def turn(name, samples):
        shown = {"id": name, "role": "user", "content": [{"type": "input_audio"}]}
        return Item(shown, sounds={0: AudioInput(np.zeros(samples, np.float32))})

    history = History(100, 100, 1, most_samples=10)
    for name in "abcd":
        history.add(turn(name, 4))
    assert [item.id for item in history.items] == ["c", "d"]
    with pytest.raises(InvalidRequestError, match="max_audio_seconds"):
        history.check_new(turn("e", 11))


@pytest.mark.slow
async def test_a_turn_renders_once_with_the_same_sounds_and_no_turn_outgrows_the_history(tiny_qwen3_omni, tmp_path):
    (path := tmp_path / "deploy.yaml").write_text("limits: {max_audio_seconds: 5}")
    sources, policy = ModelSources(str(tiny_qwen3_omni)), UrlPolicy(False, None)
    engine = Runtime(sources, load_deployment(path), load_platform("cpu"), policy=policy).engine
    await engine.start()
    session, chat, rendered = Session(engine, VadModel(None), GA, TurnBasedPolicy), engine._pipeline.chat, []

    def noting(asked, sampling):
        rendered.append([part for turn in asked.messages for part in turn.parts if isinstance(part, AudioInput)])
        return chat(asked, sampling)

    async def send(kind, until=None, **fields):
        await session.receive(json.dumps({"type": kind, **fields}))
        while until and (event := json.loads(await session.outbox.next()))["type"] != until:
            assert event["type"] != "error", event
        return event if until else None

    try:
        await send("session.update", "session.updated", session=BY_HAND | WRITTEN | {"sample_rate_hz": RATE})
        await asyncio.wait([session.turns.responses._task])  # It prefills the new instructions.
        engine._pipeline.chat = noting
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
