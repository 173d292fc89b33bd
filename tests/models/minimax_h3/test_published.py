"""MiniMax-H3 on the configs, indexes and templates that MiniMax publishes, with empty weights."""

import json
import re
import shutil

import pytest
import torch
from tokenizers import pre_tokenizers

from omnirt.config.schema import Limits
from omnirt.models.minimax_h3.inputs import H3Inputs, Keyframe
from omnirt.models.minimax_h3.processor import TAGS
from omnirt.pipelines.builder import ModelSources, build_pipeline
from omnirt.pipelines.diffusion import DiffusionConfig, LoadContext
from omnirt.protocol.diffusion import DiffusionParams
from tests.support.diffusion import h3_full_size
from tests.support.paths import ROOT, SHARED
from tests.support.sparse_checkpoints import MetaPlatform, weights_read, write_sparse_safetensors

PUBLISHED = SHARED / "models/published/minimax-h3"
pytestmark = pytest.mark.skipif(not PUBLISHED.is_dir(), reason="MiniMax's files are not in ../shared/models/published")

PAGE = ROOT / "docs/reference/diffusion.md"
INDEXED = ("transformer", "transformer_ref", "vae", "text_encoder")  # The audio VAE is one file.
ORDINARY_TOKENS = 151_643


class Device(MetaPlatform):
    def download(self, *tensors):
        return lambda: tensors


def published(name):
    return json.loads((PUBLISHED / name).read_text())


def files_by_weight(name):
    [index] = (PUBLISHED / name).glob("*.index.json")
    return json.loads(index.read_text())["weight_map"]


@pytest.fixture(scope="module")
def shapes():
    """The weight shapes of the libraries' own modules, built from the published configs."""
    configs = {name: published(f"{name}/config.json") for name in (*INDEXED, "audio_vae")}
    assert configs["transformer_ref"] == configs["transformer"]
    found = {}
    for name in configs.keys() - {"transformer_ref"}:
        with torch.device("meta"):
            module = h3_full_size.build(name, {key: value for key, value in configs[name].items() if key[0] != "_"})
        found[name] = {key: list(weight.shape) for key, weight in module.state_dict().items()}
    return found | {"transformer_ref": found["transformer"]}


@pytest.fixture(scope="module")
def spec(tmp_path_factory, shapes):
    """The vocabulary is not among the files. A byte vocabulary padded to its size keeps the added tokens' ids."""
    folder = tmp_path_factory.mktemp("published-h3")
    for path in PUBLISHED.rglob("*.json"):
        (copy := folder / path.relative_to(PUBLISHED)).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"unused{index}" for index in range(len(pieces), ORDINARY_TOKENS)]
    (folder / "tokenizer/vocab.json").write_text(json.dumps({piece: index for index, piece in enumerate(pieces)}))
    (folder / "tokenizer/merges.txt").write_text("#version: 0.2\n")
    write_sparse_safetensors(folder / "audio_vae/diffusion_pytorch_model.safetensors", shapes["audio_vae"])
    for name in INDEXED:
        files = files_by_weight(name)
        for file in set(files.values()):
            own = {key: shapes[name][key] for key in files if files[key] == file}
            write_sparse_safetensors(folder / name / file, own)
    [spec] = build_pipeline(ModelSources(str(folder))).stages
    spec.download()
    return spec


@pytest.fixture(scope="module")
def loaded(spec):
    with weights_read() as read:
        return spec.load_pipeline(LoadContext(Device(), torch.bfloat16, DiffusionConfig())), read


def test_every_published_weight_is_loaded_but_those_after_the_fiftieth_layer(loaded, shapes):
    indexed = {key for name in INDEXED for key in files_by_weight(name)}
    cut = {key for key in indexed if re.match(r"model\.language_model\.(layers\.[56]\d|norm)\.|lm_head", key)}
    assert loaded[1] == indexed - cut | shapes["audio_vae"].keys()


@pytest.mark.parametrize("name", h3_full_size.CONFIGS)
def test_full_size_test_configs_have_the_published_shapes(shapes, name):
    assert h3_full_size.shapes(name) == shapes[name]


async def test_minimax_default_request_gets_the_published_size_length_and_shifts(spec):
    output_spec = (
        await spec.validate(DiffusionParams("A fox", aspect_ratio="9:16", short_edge=768, seconds=10), Limits())
    ).output_spec
    assert (output_spec.width, output_spec.height, output_spec.frames, output_spec.fps) == (768, 1344, 243, 24)
    assert output_spec.sample_rate == published("audio_vae/config.json")["sampling_rate"]
    assert [each.config.shift for each in spec._components.make_schedulers(None, None).values()] == [12, 3]


def test_minimax_tags_are_tokens_and_qwen_control_tokens_are_text(spec):
    config, encode = published("tokenizer/tokenizer_config.json"), spec._components.tokenizer.encode
    qwens = {token["content"] for token in config["added_tokens_decoder"].values()}
    assert [tag for tag in config["additional_special_tokens"] if tag not in qwens] == list(TAGS)
    first = max(map(int, config["added_tokens_decoder"])) + 1
    assert encode(["".join(TAGS)]) == list(range(first, first + len(TAGS)))
    assert max(encode(["".join(qwens)])) < ORDINARY_TOKENS


def test_documented_prompt_with_an_image_is_tokenized_as_by_the_published_template(spec, loaded):
    prompt = re.search(r"```text\n(integrated_multimodal_description:.*?)\n```", PAGE.read_text(), re.DOTALL)[1]
    tokenizer, text = spec.checkpoint.tokenizer_in("tokenizer/", "Qwen2Tokenizer"), loaded[0]._text_encoder
    content = [{"type": "text", "text": "<Picture 1>: "}, {"type": "image"}, {"type": "text", "text": prompt}]
    template = published("processor/chat_template.json")["chat_template"]
    turn = tokenizer.apply_chat_template([{"role": "user", "content": content}], chat_template=template, tokenize=False)
    # H3 reads the content of such a turn, without the chat markers around it.
    rendered = turn.removeprefix("<|im_start|>user\n").removesuffix("<|im_end|>\n")
    expected = tokenizer.encode(rendered.replace("<|image_pad|>", "<|image_pad|>" * 24 * 42), add_special_tokens=False)

    frame = Keyframe("first", torch.empty(768, 1344, 3, dtype=torch.uint8, device="meta"))
    inputs = H3Inputs("fl2va", prompt, 1344, 768, 124, 1, keyframes=[frame])
    assert text._tokenize(list(spec._components.processor.segments(inputs)))[0].tolist() == expected
    assert tokenizer.convert_tokens_to_ids("<d>") in expected
