"""How H3's spec reads a checkpoint, before any weight is loaded."""

import json
import shutil

import pytest

from omnirt.config.schema import Limits
from omnirt.errors import ConfigError, InvalidRequestError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.minimax_h3.components import H3Components
from omnirt.models.minimax_h3.processor import TAGS
from omnirt.models.minimax_h3.spec import MiniMaxH3Spec
from omnirt.parallel.mesh import ParallelConfig
from omnirt.pipelines.builder import ModelSources, build_pipeline
from omnirt.pipelines.diffusion import DiffusionConfig
from omnirt.protocol.diffusion import DiffusionParams
from tests.support.diffusion import h3_reference as h3
from tests.support.diffusion.adapter import with_tokens
from tests.support.paths import SHARED


def _spec(folder, **config):
    return MiniMaxH3Spec(Checkpoint(str(folder))).configured(DiffusionConfig(**config))


@pytest.fixture
def copy(tiny_h3, tmp_path):
    return shutil.copytree(tiny_h3, tmp_path / "copy")


def _change(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


async def test_prompt_over_the_token_limit_is_rejected(tiny_h3):
    spec = _spec(tiny_h3)
    assert (await spec.validate(DiffusionParams("a" * 8192), Limits())).output_spec.width == 160
    with pytest.raises(InvalidRequestError, match="8192 tokens") as refused:
        await spec.validate(DiffusionParams("é" * 4097), Limits())
    assert refused.value.param == "prompt"


def test_task_reads_only_the_weights_that_it_needs(copy):
    (copy / "transformer_ref/diffusion_pytorch_model.safetensors").unlink()
    _spec(copy, task="fl2va").download()
    assert list(h3.load(copy, DiffusionConfig(task="t2va"))._dits) == ["transformer"]
    with pytest.raises(ConfigError, match=r"has no transformer_ref/.*--task-type fl2va"):
        _spec(copy).download()


async def test_checkpoint_with_one_dit_serves_its_tasks(copy):
    shutil.rmtree(copy / "transformer")
    _spec(copy).download()
    with pytest.raises(InvalidRequestError, match="ref2va"):
        await _spec(copy).validate(DiffusionParams("a robot"), Limits())
    with pytest.raises(ConfigError, match=r"t2va needs transformer/config\.json"):
        _spec(copy, task="t2va")
    shutil.rmtree(copy / "transformer_ref")
    with pytest.raises(ConfigError, match="has neither transformer"):
        _spec(copy)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"task": "t2i"}, "no task t2i; it has t2va, fl2va, ref2va"),
        ({"parallel_config": ParallelConfig(tensor=3)}, "8 attention heads of the transformer"),
        ({"parallel_config": ParallelConfig(ulysses=16, text=16)}, "8 KV heads of the text_encoder"),
    ],
)
def test_unsupported_diffusion_config_is_rejected(tiny_h3, config, cause):
    with pytest.raises(ConfigError, match=cause):
        _spec(tiny_h3, **config)


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("modular_model_index.json", {"canvas_short_edge": "big"}, "canvas_short_edge"),
        ("audio_scheduler/scheduler_config.json", {"stochastic_sampling": True}, "stochastic_sampling"),
        ("processor/preprocessor_config.json", {"size": None}, r"preprocessor_config\.json .*size"),
    ],
)
def test_unsupported_checkpoint_setting_is_named(copy, file, changes, cause):
    _change(copy / file, **changes)
    with pytest.raises(ConfigError, match=cause):
        _spec(copy)


@pytest.mark.parametrize("served", ["repository", "repository without its index", "FL2VA"])
def test_native_layout_is_rejected_with_a_hint(tmp_path, served):
    (tmp_path / "FL2VA/video_vae").mkdir(parents=True)
    (tmp_path / "FL2VA/video_vae/config.json").write_text("{}")
    (tmp_path / "FL2VA/model_index.json").write_text('{"_class_name": "MiniMaxH3Pipeline"}')
    if served == "repository":
        (tmp_path / "model_index.json").write_text('{"_class_name": "MiniMaxH3ModularPipeline"}')
    with pytest.raises(ConfigError, match=r"native layout.*serve MiniMaxAI/MiniMax-H3"):
        build_pipeline(ModelSources(str(tmp_path / served if served == "FL2VA" else tmp_path)))


def test_only_h3s_own_tags_are_special_tokens_in_a_prompt(tiny_h3, tmp_path):
    folder, tokenizer = with_tokens(tiny_h3, tmp_path / "h3", list(TAGS), special=True)
    text = f"<Picture 1> <|vision_start|><|image_pad|>{' '.join(TAGS)}<|endoftext|>"
    token_ids = H3Components(Checkpoint(str(folder))).tokenizer.encode([text])
    assert [tokenizer.decode(token) for token in token_ids if token in tokenizer.added_tokens_decoder] == list(TAGS)
    assert tokenizer.decode(token_ids) == text


def test_tags_match_the_published_tokenizer():
    if not (path := SHARED / "models/published/minimax-h3/tokenizer/tokenizer_config.json").exists():
        pytest.skip("the published tokenizer's settings are not here")
    settings = json.loads(path.read_bytes())
    qwens = {token["content"] for token in settings["added_tokens_decoder"].values()}
    assert set(settings["additional_special_tokens"]) - qwens == set(TAGS)
