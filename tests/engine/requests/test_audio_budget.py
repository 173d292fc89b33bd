import numpy as np
import pytest

from omnirt import AsyncOmni, OverloadedError, Sampling
from tests.support.server import audio_part, wav


@pytest.mark.extended
async def test_recordings_beyond_the_budget_are_refused_until_others_end(tiny_model, tmp_path):
    (config := tmp_path / "deploy.yaml").write_text("limits: {max_queued_audio_seconds: 3}")
    clip = wav(np.zeros(2 * 24000))
    async with AsyncOmni(asr="openai/whisper-tiny", llm=tiny_model, device="cpu", deploy_config=config) as omni:
        holder = omni.chat_stream([{"role": "user", "content": [audio_part(clip)]}], sampling=Sampling(ignore_eos=True))
        await anext(holder)
        with pytest.raises(OverloadedError, match="holds 2 s of audio, of 3 s"):
            await omni.transcribe(clip)
        await holder.aclose()
        assert (await omni.transcribe(clip)).duration == 2
