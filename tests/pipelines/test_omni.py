"""A speech recognition model beside an omni model."""

import numpy as np
import pytest

from omnirt.engine.planning.deployment import resolve_deployment
from omnirt.engine.planning.memory import make_plan
from omnirt.errors import ConfigError
from omnirt.pipelines.builder import ModelSources, build_pipeline
from omnirt.protocol.inputs import AudioInput, ChatInput, ChatMessage, TranscriptionParams
from omnirt.protocol.sampling import SamplingParams
from tests.support.server import WHISPER_TINY


@pytest.mark.parametrize(("model", "sessions"), [("tiny_qwen3_omni", 8), ("tiny_minicpm_o", 4)])
def test_asr_is_the_last_stage_of_the_bundled_deployment_and_no_chat_uses_it(request, model, sessions):
    deployment, sources = resolve_deployment(
        str(request.getfixturevalue(model)), None, "cpu", {"cascade": {"asr": WHISPER_TINY}}
    )
    plan = make_plan(pipeline := build_pipeline(sources), deployment, None)
    assert [stage.name for stage in plan.stages] == ["thinker", "talker", "code2wav", "asr"]
    assert plan.sessions.count == sessions and deployment.limits.max_video_frames == 64
    audio, sampling = AudioInput(np.ones(16000, np.float32)), [SamplingParams(seed=stage) for stage in range(4)]
    (stage_request,) = pipeline.transcribe(audio, TranscriptionParams(), sampling)
    assert (stage_request.stage, stage_request.sampling.seed) == (3, 3)
    stage_requests = pipeline.chat(ChatInput([ChatMessage("user", [audio])], pipeline.voices()[0]), sampling)
    assert [stage_request.stage for stage_request in stage_requests] == [0, 1, 2]


def test_omni_model_is_refused_beside_any_other_model(tiny_qwen3_omni, tiny_model):
    omni, other = str(tiny_qwen3_omni), str(tiny_model)
    with pytest.raises(ConfigError, match="this is not a speech recognition model; try openai/whisper-base"):
        build_pipeline(ModelSources(omni, asr=other))
    for sources in (ModelSources(omni, llm=other), ModelSources(asr=omni), ModelSources(asr=WHISPER_TINY, llm=omni)):
        with pytest.raises(ConfigError, match="is a whole pipeline; name it alone, or with --asr"):
            build_pipeline(sources)
