"""A speech recognition model beside a model that is a whole pipeline."""

import numpy as np
import pytest

from omnirt.engine.planning.deployment import resolve_deployment
from omnirt.engine.planning.memory import make_plan
from omnirt.errors import ConfigError
from omnirt.pipelines.registry import Sources, open_pipeline
from omnirt.protocol.inputs import AudioInput, ChatInput, ChatMessage, TranscriptionParams
from omnirt.protocol.stage import SamplingParams
from tests.support.server import WHISPER_TINY


@pytest.mark.parametrize(("model", "sessions"), [("tiny_qwen3_omni", 8), ("tiny_minicpm_o", 4)])
def test_asr_is_the_last_stage_of_the_bundled_deployment_and_on_no_chats_route(request, model, sessions):
    deployment, sources = resolve_deployment(
        str(request.getfixturevalue(model)), None, "cpu", {"cascade": {"asr": WHISPER_TINY}}
    )
    plan = make_plan(pipeline := open_pipeline(sources), deployment, None)
    assert [stage.name for stage in plan.stages] == ["thinker", "talker", "code2wav", "asr"]
    assert plan.sessions.count == sessions and deployment.limits.max_video_frames == 64
    sound, sampling = AudioInput(np.ones(16000, np.float32)), [SamplingParams(seed=stage) for stage in range(4)]
    (hop,) = pipeline.transcribe(sound, TranscriptionParams(), sampling)
    assert (hop.stage, hop.sampling.seed) == (3, 3)
    route = pipeline.chat(ChatInput([ChatMessage("user", [sound])], pipeline.voices()[0]), sampling)
    assert [hop.stage for hop in route] == [0, 1, 2]


def test_no_other_model_may_stand_beside_it(tiny_qwen3_omni, tiny_model):
    omni, other = str(tiny_qwen3_omni), str(tiny_model)
    with pytest.raises(ConfigError, match="this is no Whisper model"):
        open_pipeline(Sources(omni, asr=other))
    for sources in (Sources(omni, llm=other), Sources(asr=omni), Sources(asr=WHISPER_TINY, llm=omni)):
        with pytest.raises(ConfigError, match="is a whole pipeline; name it alone, or with --asr"):
            open_pipeline(sources)
