"""A config.json to which a user has added YaRN, in the form that Qwen's model cards give."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from omnirt.config.loader import load_deployment
from omnirt.engine.planning.memory import make_plan
from omnirt.errors import ConfigError
from omnirt.models.causal_lm.tiny import write_decoder
from omnirt.pipelines.builder import ModelSources, build_pipeline
from omnirt.platforms.discovery import load_platform
from omnirt.protocol.stage import Append, EndInput, TokenInputs
from omnirt.testing.driver import StageDriver

CPU = load_platform("cpu")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def scaled(folder, scaling, family="qwen3", stated=160):
    path = write_decoder(folder, family, max_position_embeddings=stated) / "config.json"
    config = json.loads(path.read_text())
    del config["rope_parameters"]
    path.write_text(json.dumps(config | {"rope_theta": 1e6, "rope_scaling": scaling}))
    return build_pipeline(ModelSources(str(folder)))


@pytest.mark.parametrize(("family", "key"), [("qwen2", "type"), ("qwen3", "rope_type"), ("qwen3_moe", "rope_type")])
def test_whole_longer_context_is_planned_and_its_tokens_equal_transformers(tmp_path, family, key):
    pipeline = scaled(tmp_path, {key if name == "rope_type" else name: value for name, value in YARN.items()}, family)
    scheduler_config = make_plan(pipeline, load_deployment(), CPU).stages[0].scheduler_config
    assert scheduler_config.max_model_len == 512
    prompt = torch.randint(3, 259, (490,), generator=torch.Generator().manual_seed(0)).tolist()
    stage = StageDriver(pipeline.stages[0].load(CPU, torch.float32), CPU, scheduler_config, torch.float32)
    stage.submit("it", Append(TokenInputs(prompt)), EndInput(), max_tokens=20, ignore_eos=True)
    stage.drain()

    def greedy(**changes):
        model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32, **changes)
        return model(torch.tensor([prompt + stage.tokens("it")[:-1]])).logits[0, -20:].argmax(1).tolist()

    assert stage.tokens("it") == greedy() != greedy(rope_parameters={"rope_type": "default", "rope_theta": 1e6})


@pytest.mark.parametrize(
    ("scaling", "stated", "context"),
    [
        (YARN | {"original_max_position_embeddings": 32768}, 40960, 131072),
        (YARN | {"original_max_position_embeddings": 32768}, 131072, 131072),
        (YARN | {"factor": 1.0}, 160, 160),
        (YARN | {"factor": None}, 1024, 1024),
        ({"rope_type": "yarn", "factor": 2}, 160, 320),
        (None, 160, 160),
    ],
)
def test_context_is_the_scaled_one_or_the_stated_one_if_that_is_longer(tmp_path, scaling, stated, context):
    assert scaled(tmp_path, scaling, stated=stated).stages[0].max_context == context


@pytest.mark.parametrize("factor", ["4", 0.5, float("inf")])
def test_factor_that_scales_nothing_is_named(tmp_path, factor):
    with pytest.raises(ConfigError, match=r"YaRN's factor is .*; give a number of at least 1"):
        scaled(tmp_path, YARN | {"factor": factor})


def test_scaling_that_would_lose_the_base_frequency_is_refused(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e6}
    path = write_decoder(tmp_path, rope_parameters=rope) / "config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {"rope_scaling": YARN}))
    with pytest.raises(ConfigError, match="move the keys of rope_scaling into rope_parameters"):
        build_pipeline(ModelSources(str(tmp_path)))
    path.write_text(json.dumps(config | {"rope_parameters": rope | YARN | {"factor": 32.0}}))
    assert build_pipeline(ModelSources(str(tmp_path))).stages[0].max_context == 4096
