"""The published checkpoint's layout, without its weights; and with them, where they are at hand."""

import base64
import json
import math
import os

import pytest
import torch

from omnirt.errors import ConfigError
from omnirt.models.minicpm_o.talker.spec import TalkerSpec
from omnirt.models.minicpm_o.thinker.spec import ThinkerSpec
from omnirt.models.minicpm_o.tiny import stored_shapes
from omnirt.parallel.group import Group
from omnirt.pipelines.builder import ModelSources, build_pipeline
from tests.support.minicpm_o_chats import trusted_tokens
from tests.support.minicpm_o_full_size import CONFIG, SHAPES, copy_without_weights, real_size
from tests.support.server import WHISPER, Server, audio_part, word_errors
from tests.support.sparse_checkpoints import MetaPlatform, weights_read

UNUSED = {"tts.model.embed_tokens.weight"} | {
    f"tts.projector_spk.linear{n}.{part}" for n in (1, 2) for part in ("weight", "bias")
}


def test_every_weight_but_five_is_read_and_has_the_shape_expected(tmp_path, tiny_minicpm_o):
    checkpoint = real_size(tmp_path, tiny_minicpm_o)
    thinker, talker = ThinkerSpec(checkpoint), TalkerSpec(checkpoint)
    with weights_read() as read:
        for spec in (thinker, talker):
            spec.load(MetaPlatform(), torch.bfloat16)
    assert read == set(SHAPES) - UNUSED and len(SHAPES) == 1414
    assert sum(map(math.prod, SHAPES.values())) == 9_371_787_666
    assert sum(spec.weight_bytes(torch.int8) for spec in (thinker, talker)) == sum(math.prod(SHAPES[n]) for n in read)
    assert thinker.shard(Group(0, 2)).weight_bytes(torch.int8) < 0.63 * thinker.weight_bytes(torch.int8)
    assert {name: list(shape) for name, shape in stored_shapes(json.loads(CONFIG.read_text())).items()} == SHAPES


@pytest.mark.parametrize(
    ("name", "shape", "cause"),
    [
        ("apm.layers.23.self_attn.v_proj.bias", None, "lacks the weight"),
        ("resampler.query", [96, 4096], r"\[64, 4096\]"),
    ],
)
def test_missing_or_misshapen_weight_is_named(tmp_path, tiny_minicpm_o, name, shape, cause):
    shapes = {key: size for key, size in (SHAPES | {name: shape}).items() if size}
    spec = ThinkerSpec(real_size(tmp_path, tiny_minicpm_o, shapes))
    with weights_read(), pytest.raises(ConfigError, match=cause) as error:
        spec.load(MetaPlatform(), torch.bfloat16)
    assert name in str(error.value)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2.6}, "is MiniCPM-o 2.6; omnirt serves MiniCPM-o 4.5"),
        ({"hidden_size": 100}, r"config.json of .*hidden_size"),
        ({"tts_config": None}, r"config.json of .*tts_config"),
        ({"quantization_config": {"bits": 4}}, "is quantised"),
    ],
)
def test_another_release_or_a_wrong_config_is_refused_by_name(tmp_path, tiny_minicpm_o, change, cause):
    path = copy_without_weights(tmp_path, tiny_minicpm_o) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ConfigError, match=cause):
        build_pipeline(ModelSources(str(tmp_path)))


def test_code_that_comes_with_the_checkpoint_is_not_run_and_unknown_keys_do_no_harm(tmp_path, tiny_minicpm_o):
    path = copy_without_weights(tmp_path, tiny_minicpm_o) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 4.5, "slice_config": {}}), "utf-8-sig")
    for name in ("configuration_minicpmo.py", "tokenization_minicpmo_fast.py"):
        (tmp_path / name).write_text("raise SystemExit")
    assert trusted_tokens(build_pipeline(ModelSources(str(tmp_path))).stages[0], "<unk><|listen|>") == [128244, 151705]


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_real_weights_speak_what_whisper_and_they_themselves_hear():
    if not (folder := os.environ.get("OMNIRT_TEST_MINICPM_O")):
        pytest.skip("OMNIRT_TEST_MINICPM_O names no checkpoint folder")
    text = "The quick brown fox jumps over the lazy dog."
    with Server(folder, "--init-timeout", 3000, device="auto", ready_s=3000) as omni, Server(WHISPER) as whisper:
        speech = omni.say(text, "default")
        assert word_errors(text, whisper.hear(speech).text) <= 0.25
        question = [{"type": "text", "text": "Please repeat the following speech in the appropriate language."}]
        audio = {"voice": "default", "format": "wav"}
        reply = (
            omni.chat([*question, audio_part(speech)], modalities=["text", "audio"], audio=audio)
            .choices[0]
            .message.audio
        )
        assert word_errors(text, reply.transcript) <= 0.25
        assert word_errors(text, whisper.hear(base64.b64decode(reply.data)).text) <= 0.25
