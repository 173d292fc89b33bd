import pytest

from omnirt import AsyncOmni, OverloadedError
from omnirt.engine import seats
from omnirt.engine.core import SpeechOptions
from tests.serving import PIPER


@pytest.mark.slow
async def test_workers_costs_keep_a_second_stream_out_until_the_first_has_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(seats, "_BUSIEST", 1e-9)  # Any measured cost is then too much for two.
    (config := tmp_path / "deploy.yaml").write_text("limits: {max_speech_wait_s: 0.001}")
    async with AsyncOmni(tts=PIPER, device="cpu", deploy_config=config) as omni:

        def stream(text):
            return omni._engine.speak(text, SpeechOptions("default"), playback_speed=1)

        first = stream("The river runs past the old mill, and on to the sea. " * 70)
        for _ in range(4):
            await anext(first)
        with pytest.raises(OverloadedError, match="as many listeners as it can"):
            await anext(stream("Hello."))
        await omni.speak("Hello.")
        await first.aclose()
        assert [chunk async for chunk in stream("Hello.")]
