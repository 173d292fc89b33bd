"""The seam for natively duplex models, with a scripted one: a real worker whose tiny model answers each loud unit."""

import base64
import json

import numpy as np
import pytest

from omnirt.config.loader import load_deployment
from omnirt.engine.core import Engine
from omnirt.media.fetch import UrlPolicy
from omnirt.media.vad import VadModel
from omnirt.models.base import Duplex, Hop
from omnirt.models.registry import Sources
from omnirt.platforms.discovery import load_platform
from omnirt.runtime.messages import Append, ReplacePrompt, Rows, SamplingParams
from omnirt.server.realtime.native import NativeSession

LETTER = 67


class Parrot(Duplex):
    unit_s = 0.1

    def __init__(self, instructions, voice, sampling):
        self.route = [Hop(0, SamplingParams(max_tokens=2, logit_bias={LETTER: 100.0}), emits=True)]

    def unit(self, sound, pictures):
        assert len(sound.samples) == 1600
        return Append(Rows([LETTER] * bool(sound.samples.any())))

    def interrupt(self):
        return ReplacePrompt()


@pytest.fixture
async def session(tiny_model):
    engine = Engine(Sources(str(tiny_model)), load_deployment(), load_platform("cpu"), policy=UrlPolicy(False, None))
    engine.pipeline.duplex, engine.pipeline.inputs = Parrot, {"audio"}
    await engine.start()
    yield (session := NativeSession(engine, VadModel()))
    session.close()
    await engine.aclose()


async def test_model_speaks_and_listens_by_its_own_decision_and_can_be_cut_off(session):
    async def send(kind, **fields):
        await session.receive(json.dumps({"type": kind, **fields}))

    async def hear(units):
        levels = np.repeat(np.array([1000 * (unit == "#") for unit in units], "<i2"), 1600)
        await send("input_audio_buffer.append", audio=base64.b64encode(levels.tobytes()).decode())

    async def until(kind):
        events = [json.loads(await session.outbox.next())]
        while events[-1]["type"] != kind:
            events.append(json.loads(await session.outbox.next()))
        return events

    await hear(".######.")
    listened, *_, done = await until("response.done")
    assert (listened["type"], done["response"]["output"][0]["content"][0]["text"]) == ("response.listen", "a" * 12)
    await hear("#")
    await until("response.output_text.delta")
    await hear("###")
    await send("barge_in")
    assert (await until("response.done"))[-1]["response"]["status"] == "cancelled"
    await hear("#.")
    assert (await until("response.done"))[-1]["response"]["output"][0]["content"][0]["text"] == "aa"
    await send("session.update", session={"instructions": "Change."})
    assert (await until("error"))[-1]["error"]["code"] == "session_update_unsupported"
