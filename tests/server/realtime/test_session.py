"""Races and odd input, on an engine that is never started: recognition and answers are scripted."""

import asyncio
import base64
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from omnirt.config.loader import load_deployment
from omnirt.engine.engine import Engine
from omnirt.engine.outputs import Done
from omnirt.engine.requests.stream import RequestStream
from omnirt.errors import UnavailableError
from omnirt.media.fetch import UrlPolicy
from omnirt.media.vad import VAD_FRAME_SAMPLES, Vad, VadModel
from omnirt.pipelines.builder import ModelSources
from omnirt.platforms.discovery import load_platform
from omnirt.protocol.outputs import AudioChunk, Usage
from omnirt.server.http.inbox import InboxSpace
from omnirt.server.realtime import context, transcription
from omnirt.server.realtime.connection import RealtimeEndpoint
from omnirt.server.realtime.handlers import DUPLEX
from omnirt.server.realtime.policies.turn_based.policy import TurnBasedPolicy
from omnirt.server.realtime.session import Session
from omnirt.services.runtime import Runtime

SPEECH, SILENCE = b"\x00\x10" * VAD_FRAME_SAMPLES * 4, bytes(2 * VAD_FRAME_SAMPLES * 20)


@pytest.fixture(scope="module")
def engine(tiny_model):
    engine = Runtime(
        ModelSources(str(tiny_model)), load_deployment(), load_platform("cpu"), policy=UrlPolicy(False, None)
    ).engine
    engine.info = replace(engine.info, inputs={"text", "audio"}, tasks={"chat": 0, "transcription": 0})
    engine.validate_transcription = lambda params: None
    return engine


class ScriptedSession:
    """A transcript or an answer comes only when `settle` lets it."""

    def __init__(self, engine):
        self.session, self.released = Session(engine, VadModel(), DUPLEX, TurnBasedPolicy), asyncio.Event()
        self.transcript, self.languages = "Hello", []

    async def send(self, kind, **fields):
        await self.session.receive(json.dumps({"type": kind, **fields}))

    async def speak(self, pcm):
        await self.send("input_audio_buffer.append", audio=base64.b64encode(pcm).decode())

    async def settle(self):
        self.released.set()
        while tasks := [task for task in self.session.context.tasks if not task.done()]:
            await asyncio.wait(tasks)

    def sent(self, kind):
        return [event for event in map(json.loads, self.session.events.drain()) if event["type"] == kind]


@pytest.fixture
async def scripted(engine, monkeypatch):
    async def transcribe(sound, options, sampling, live):
        await scripted.released.wait()
        scripted.languages.append(options.language)
        if isinstance(scripted.transcript, Exception):
            raise scripted.transcript
        yield scripted.transcript

    async def answer(*arguments):
        await scripted.released.wait()
        yield Done("stop", Usage(), {}, 0)

    monkeypatch.setattr(engine, "transcribe", transcribe)
    monkeypatch.setattr(
        transcription, "to_transcript", lambda events: SimpleNamespace(text=events[0], language="german")
    )
    monkeypatch.setattr(RequestStream, "run_turn", answer)
    monkeypatch.setattr(Vad, "speech", lambda self, frame: float(frame.any()))
    scripted = ScriptedSession(engine)
    await scripted.session.configure({"turn_detection": {"type": "server_vad"}})
    yield scripted
    scripted.session.close()


async def test_event_of_very_many_values_is_refused_before_they_are_looked_at(scripted):
    await scripted.send("session.heartbeat", padding=[[]] * 60_000)
    await scripted.send("session.update", session={"tools": [1] * 600})
    errors = [(event["error"]["code"], event["error"]["param"]) for event in scripted.sent("error")]
    assert errors == [("event_too_large", None), ("invalid_session_config", "session.tools")]


@pytest.mark.parametrize(
    ("kind", "responses"),
    [("session.heartbeat", 1), ("response.create", 1), ("input.cancel", 0), ("conversation.item.delete", 0)],
)
async def test_turn_that_is_resolved_before_its_transcript_starts_no_further_response(scripted, kind, responses):
    await scripted.speak(SPEECH + SILENCE)
    (turn,) = scripted.sent("input_audio_buffer.committed")
    await scripted.send(kind, item_id=turn["item_id"])
    await scripted.settle()
    assert [event["response"]["status"] for event in scripted.sent("response.done")] == ["completed"] * responses


async def test_refused_response_leaves_appended_text_uncommitted(scripted):
    await scripted.send("response.create")
    await scripted.send("input.text.append", text="Hel")
    await scripted.send("response.create")
    assert not scripted.sent("conversation.item.added")


async def test_text_committed_during_speech_leaves_the_speech_its_item_id(scripted):
    await scripted.speak(SPEECH)
    (started,) = scripted.sent("input_audio_buffer.speech_started")
    await scripted.send("input.text.append", text="Hello")
    await scripted.send("response.create")
    await scripted.speak(SILENCE)
    assert [event["item_id"] for event in scripted.sent("input_audio_buffer.committed")] == [started["item_id"]]


async def test_late_cancel_is_refused_in_the_words_that_livekit_ignores(scripted):
    await scripted.send("response.cancel")
    assert scripted.sent("error")[0]["error"]["message"].startswith("Cancellation failed")


async def test_client_that_leaves_while_it_is_throttled_frees_its_slot(engine, monkeypatch):
    throttled, messages = asyncio.Event(), [{"type": "websocket.receive", "text": "{}"}]

    async def hold(self, seconds):
        throttled.set()
        await asyncio.Future()

    async def receive():
        if messages:
            return messages.pop()
        await throttled.wait()
        return {"type": "websocket.disconnect", "code": 1000}

    async def ignore(argument):
        pass

    monkeypatch.setattr(context.RateLimiter, "charge_audio", hold)
    monkeypatch.setattr(Engine, "problem", None)
    scope = {"subprotocols": [], "state": {"context": SimpleNamespace()}}
    request = {"scope": scope, "query_params": {}, "url": SimpleNamespace(path="/v1/realtime")}
    socket = SimpleNamespace(receive=receive, accept=ignore, send_text=ignore, close=ignore, **request)
    realtime = RealtimeEndpoint(engine, InboxSpace(0))
    await asyncio.wait_for(realtime.serve(socket), 60)
    assert throttled.is_set() and realtime.sessions.usage()["active"] == 0


async def test_out_of_band_response_does_not_truncate_the_conversation(scripted):
    for text in ("word " * 100, "Hello"):
        item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}
        await scripted.send("conversation.item.create", item=item)
    narrow = {"token_limits": {"post_instructions": 50}}
    await scripted.send("response.create", response={"conversation": "none", "truncation": narrow})
    await scripted.settle()
    assert scripted.sent("response.done")[0]["response"]["status"] == "completed"
    assert len(scripted.session.context.history.items) == 2


async def test_cough_is_answered_only_if_it_cut_off_an_answer_before_its_first_word(scripted):
    scripted.transcript = ""
    await scripted.send("response.create")
    for _ in range(2):
        await scripted.speak(SPEECH + SILENCE)
        await scripted.settle()
    assert [event["response"]["status"] for event in scripted.sent("response.done")] == ["cancelled", "completed"]


async def test_short_turn_is_transcribed_in_the_language_of_the_last_long_one(scripted):
    for speech in (SPEECH, SPEECH * 20, SPEECH, SPEECH * 20):
        await scripted.speak(speech + SILENCE)
        await scripted.settle()
    assert scripted.languages == [None, None, "german", None]


@pytest.mark.parametrize("late", [False, True])
async def test_turn_whose_transcript_failed_is_not_answered_with_the_question_before_it(scripted, late):
    scripted.transcript = UnavailableError("the worker was lost")
    await scripted.session.configure({"turn_detection": None})
    await scripted.speak(SPEECH)
    await scripted.send("input_audio_buffer.commit")
    if late:
        await scripted.send("response.create")
        await scripted.settle()
        assert (
            scripted.sent("response.done")[0]["response"]["status_details"]["error"]["message"] == "the worker was lost"
        )
    else:
        await scripted.settle()
        await scripted.send("response.create")
        assert scripted.sent("error")[0]["error"]["code"] == "no_new_input"


async def test_session_is_idle_only_between_turns(scripted):
    idle = [scripted.session.idle]
    for pcm in (SILENCE, SPEECH, SILENCE):
        await scripted.speak(pcm)
        idle.append(scripted.session.idle)
    await scripted.settle()
    idle.append(scripted.session.idle)
    scripted.released.clear()
    await scripted.send("response.create")
    scripted.session.policy.responses.active.add_output(AudioChunk(torch.zeros(24_000 * 100), 24_000))
    idle.append(scripted.session.idle)
    scripted.session.events.drain()
    await scripted.settle()
    idle.append(scripted.session.idle)  # Its 100 seconds are still being played.
    scripted.session.policy.responses.last.stop_playback()
    assert [*idle, scripted.session.idle] == [True, True, False, False, True, False, False, True]
