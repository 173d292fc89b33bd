from contextlib import aclosing, closing

import pytest

from omnirt import AsyncOmni, OverloadedError
from omnirt.engine.engine import ChatOptions, SpeechOptions
from omnirt.engine.outputs import Done
from omnirt.engine.requests import stream_admission
from omnirt.engine.requests.stream import RequestStream
from omnirt.protocol.inputs import ChatMessage
from tests.support.server import PIPER, SMOLLM

TALE = "The river runs past the old mill, and on to the sea. "


@pytest.mark.slow
async def test_workers_costs_keep_a_second_stream_out_until_the_first_has_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(stream_admission, "_BUSIEST", 1e-9)  # Any measured cost is then too much for two.
    (config := tmp_path / "deploy.yaml").write_text("limits: {max_speech_wait_s: 0.001}")
    async with AsyncOmni(tts=PIPER, device="cpu", deploy_config=config) as omni:

        def stream(text):
            return omni._engine.speak(text, SpeechOptions("default"), streamed=True, playback_speed=1)

        first = stream(TALE * 70)
        for _ in range(4):
            await anext(first)
        with pytest.raises(OverloadedError, match="as many listeners as it can"):
            await anext(stream("Hello."))
        await omni.speak("Hello.")
        await first.aclose()
        assert [chunk async for chunk in stream("Hello.")]


@pytest.mark.slow
async def test_sessions_answer_that_is_made_frees_its_permit_though_nobody_reads_it(monkeypatch):
    monkeypatch.setattr(stream_admission, "_BUSIEST", 1e-9)
    async with AsyncOmni(llm=SMOLLM, tts=PIPER, device="cpu") as omni:
        engine = omni._engine
        async for _ in engine.speak(TALE * 4, SpeechOptions("default"), streamed=True, playback_speed=1):
            pass
        options = ChatOptions({"max_tokens": 24, "temperature": 0}, voice="default")
        stage_requests = await engine.plan_chat([ChatMessage("user", ["Describe a walk in the forest."])], options)
        with closing(RequestStream(engine.requests)) as channel:
            for _ in range(2):  # The end of the turn before must not count for the second.
                async with aclosing(channel.answer(stage_requests, playback_speed=1)) as answer:
                    await anext(answer)
                    (permit,) = engine.admission.streams._taken
                    assert not permit.made()
                    async with engine.admission.streams.admit(1, 60):
                        assert permit.made()
                    assert isinstance([event async for event in answer][-1], Done)
