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
from omnirt.server.realtime import throttle, transcription
from omnirt.server.realtime.duplex import DUPLEX
from omnirt.server.realtime.items import Item, turns_of
from omnirt.server.realtime.route import Realtime
from omnirt.server.realtime.session import Session
from omnirt.server.realtime.turn_based import TurnBasedPolicy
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


class Rig:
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
        while tasks := [task for task in self.session.call.tasks if not task.done()]:
            await asyncio.wait(tasks)

    def sent(self, kind):
        return [event for event in map(json.loads, self.session.outbox.rest()) if event["type"] == kind]


@pytest.fixture
async def rig(engine, monkeypatch):
    async def transcribe(sound, options, sampling, live):
        await rig.released.wait()
        rig.languages.append(options.language)
        if isinstance(rig.transcript, Exception):
            raise rig.transcript
        yield rig.transcript

    async def answer(*arguments):
        await rig.released.wait()
        yield Done("stop", Usage(), {}, 0)

    monkeypatch.setattr(engine, "transcribe", transcribe)
    monkeypatch.setattr(
        transcription, "to_transcript", lambda events: SimpleNamespace(text=events[0], language="german")
    )
    monkeypatch.setattr(RequestStream, "run_turn", answer)
    monkeypatch.setattr(Vad, "speech", lambda self, frame: float(frame.any()))
    rig = Rig(engine)
    await rig.session.configure({"turn_detection": {"type": "server_vad"}})
    yield rig
    rig.session.close()


async def test_event_of_very_many_values_is_refused_before_they_are_looked_at(rig):
    await rig.send("session.heartbeat", padding=[[]] * 60_000)
    await rig.send("session.update", session={"tools": [1] * 600})
    errors = [(event["error"]["code"], event["error"]["param"]) for event in rig.sent("error")]
    assert errors == [("event_too_large", None), ("invalid_session_config", "session.tools")]


@pytest.mark.parametrize(
    ("kind", "responses"),
    [("session.heartbeat", 1), ("response.create", 1), ("input.cancel", 0), ("conversation.item.delete", 0)],
)
async def test_turn_that_is_dealt_with_before_its_transcript_comes_asks_for_no_more(rig, kind, responses):
    await rig.speak(SPEECH + SILENCE)
    (turn,) = rig.sent("input_audio_buffer.committed")
    await rig.send(kind, item_id=turn["item_id"])
    await rig.settle()
    assert [event["response"]["status"] for event in rig.sent("response.done")] == ["completed"] * responses


async def test_refused_response_leaves_appended_text_uncommitted(rig):
    await rig.send("response.create")
    await rig.send("input.text.append", text="Hel")
    await rig.send("response.create")
    assert not rig.sent("conversation.item.added")


async def test_text_committed_during_speech_leaves_the_speech_its_item_id(rig):
    await rig.speak(SPEECH)
    (started,) = rig.sent("input_audio_buffer.speech_started")
    await rig.send("input.text.append", text="Hello")
    await rig.send("response.create")
    await rig.speak(SILENCE)
    assert [event["item_id"] for event in rig.sent("input_audio_buffer.committed")] == [started["item_id"]]


def test_model_sees_no_function_output_without_its_call():
    def call(status, arguments):
        return Item({"type": "function_call", "call_id": "a", "name": "f", "status": status, "arguments": arguments})

    def roles(*items):
        return [turn.role for turn in turns_of(list(items))]

    output = Item({"type": "function_call_output", "call_id": "a", "output": "1"})
    assert roles(call("completed", "{}"), output) == roles(call("incomplete", "{}"), output) == ["assistant", "tool"]
    assert roles(output) == roles(call("incomplete", "{}")) == roles(call("incomplete", '{"ci'), output) == []


async def test_late_cancel_is_refused_in_the_words_that_livekit_ignores(rig):
    await rig.send("response.cancel")
    assert rig.sent("error")[0]["error"]["message"].startswith("Cancellation failed")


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

    monkeypatch.setattr(throttle.Throttle, "audio", hold)
    monkeypatch.setattr(Engine, "problem", None)
    scope = {"subprotocols": [], "state": {"exchange": SimpleNamespace()}}
    request = {"scope": scope, "query_params": {}, "url": SimpleNamespace(path="/v1/realtime")}
    socket = SimpleNamespace(receive=receive, accept=ignore, send_text=ignore, close=ignore, **request)
    realtime = Realtime(engine, InboxSpace(0))
    await asyncio.wait_for(realtime.serve(socket), 60)
    assert throttled.is_set() and realtime.registry.usage()["active"] == 0


async def test_response_out_of_band_slides_nothing_out_of_the_conversation(rig):
    for text in ("word " * 100, "Hello"):
        item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}
        await rig.send("conversation.item.create", item=item)
    narrow = {"token_limits": {"post_instructions": 50}}
    await rig.send("response.create", response={"conversation": "none", "truncation": narrow})
    await rig.settle()
    assert rig.sent("response.done")[0]["response"]["status"] == "completed"
    assert len(rig.session.call.history.items) == 2


async def test_cough_is_answered_only_if_it_cut_off_an_answer_before_its_first_word(rig):
    rig.transcript = ""
    await rig.send("response.create")
    for _ in range(2):
        await rig.speak(SPEECH + SILENCE)
        await rig.settle()
    assert [event["response"]["status"] for event in rig.sent("response.done")] == ["cancelled", "completed"]


async def test_brief_turn_is_heard_in_the_language_of_the_last_long_one(rig):
    for speech in (SPEECH, SPEECH * 20, SPEECH, SPEECH * 20):
        await rig.speak(speech + SILENCE)
        await rig.settle()
    assert rig.languages == [None, None, "german", None]


@pytest.mark.parametrize("late", [False, True])
async def test_turn_whose_transcript_failed_is_not_answered_with_the_question_before_it(rig, late):
    rig.transcript = UnavailableError("the worker was lost")
    await rig.session.configure({"turn_detection": None})
    await rig.speak(SPEECH)
    await rig.send("input_audio_buffer.commit")
    if late:
        await rig.send("response.create")
        await rig.settle()
        assert rig.sent("response.done")[0]["response"]["status_details"]["error"]["message"] == "the worker was lost"
    else:
        await rig.settle()
        await rig.send("response.create")
        assert rig.sent("error")[0]["error"]["code"] == "no_new_input"


async def test_session_is_idle_only_between_turns(rig):
    idle = [rig.session.idle]
    for pcm in (SILENCE, SPEECH, SILENCE):
        await rig.speak(pcm)
        idle.append(rig.session.idle)
    await rig.settle()
    idle.append(rig.session.idle)
    rig.released.clear()
    await rig.send("response.create")
    rig.session.turns.responses.active.take(AudioChunk(torch.zeros(24_000 * 100), 24_000))
    idle.append(rig.session.idle)
    rig.session.outbox.rest()
    await rig.settle()
    idle.append(rig.session.idle)  # Its 100 seconds are still being played.
    rig.session.turns.responses.last.silence()
    assert [*idle, rig.session.idle] == [True, True, False, False, True, False, False, True]
