from contextlib import aclosing, closing
from dataclasses import replace

import pytest

from omnirt import AsyncOmni, OverloadedError
from omnirt.engine.outputs import Done
from omnirt.engine.requests import playback_admission
from omnirt.protocol.inputs import ChatMessage, ChatOptions, SpeechOptions
from tests.support.server import PIPER, SMOLLM

TALE = "The river runs past the old mill, and on to the sea. "


@pytest.mark.extended
async def test_measured_cost_keeps_a_second_stream_out_until_the_first_has_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(playback_admission, "_MAX_UTILIZATION", 1e-9)  # Any measured cost is then too much for two.
    (config := tmp_path / "deploy.yaml").write_text("limits: {max_speech_wait_s: 0.001}")
    async with AsyncOmni(tts=PIPER, device="cpu", deploy_config=config) as omni:

        def stream(text):
            return omni._runtime.engine.speak(text, SpeechOptions("default"), streamed=True, playback_speed=1)

        first = stream(TALE * 70)
        for _ in range(4):
            await anext(first)
        with pytest.raises(OverloadedError, match="as many audio streams as it can"):
            await anext(stream("Hello."))
        await omni.speak("Hello.")
        await first.aclose()
        assert [chunk async for chunk in stream("Hello.")]


@pytest.mark.extended
async def test_generated_turn_frees_its_permit_before_it_is_read(monkeypatch):
    monkeypatch.setattr(playback_admission, "_MAX_UTILIZATION", 1e-9)
    async with AsyncOmni(llm=SMOLLM, tts=PIPER, device="cpu") as omni:
        engine = omni._runtime.engine
        async for _ in engine.speak(TALE * 4, SpeechOptions("default"), streamed=True, playback_speed=1):
            pass
        options = ChatOptions({"max_tokens": 24, "temperature": 0}, voice="default")
        messages = [ChatMessage("user", ["Describe a walk in the forest."])]
        stage_requests = await engine.render_chat(replace(await engine.validate_chat(options), messages=messages))
        with closing(engine.open_stream()) as stream:
            for _ in range(2):  # The end of the turn before must not count for the second.
                async with aclosing(stream.run_turn(stage_requests, playback_speed=1)) as answer:
                    await anext(answer)
                    (permit,) = engine._admission.streams._active
                    assert not permit.is_generated()
                    async with engine._admission.streams.admit(1, 60):
                        assert permit.is_generated()
                    assert isinstance([event async for event in answer][-1], Done)
