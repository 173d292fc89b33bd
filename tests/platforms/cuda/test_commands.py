"""`omnirt serve` and `omnirt check` on the device, as processes."""

import pytest

from tests.platforms.device_models import check_command
from tests.serving import PIPER, WHISPER_TINY, Server, audio_part, words


def test_cascade_hears_answers_and_speaks(platform, tiny_model):
    limits = ["--max-num-seqs", 2, "--max-model-len", 128, "--max-num-batched-tokens", 64]
    with Server("--asr", WHISPER_TINY, "--llm", tiny_model, "--tts", PIPER, *limits, device="cuda") as server:
        spoken = server.say("Good morning.")
        assert words(heard := server.hear(spoken).text) == ["good", "morning"]
        options = {"max_tokens": 4, "logprobs": True, "logit_bias": {"67": 100}}
        replies = [
            server.chat(asked, modalities=["text", "audio"], **options) for asked in ([audio_part(spoken)], heard)
        ]
        first, second = ([entry.logprob for entry in reply.choices[0].logprobs.content] for reply in replies)
        assert first == pytest.approx(second, abs=0.1) and replies[0].choices[0].message.audio.data
        server.wait_idle()
        assert "Triton kernels" in server.log and "Traceback" not in server.log


def test_check_runs_a_tiny_model_on_the_stand_in():
    (row,) = check_command("cuda", "end to end")
    assert row.split()[5:7] == ["ok", "1/1"]
