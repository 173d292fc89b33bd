"""In float32, greedy tokens equal transformers': alone, in a mixed batch, after preemption and on a prefix hit."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from omnirt.core.scheduler import SchedulerConfig
from omnirt.errors import ConfigError
from omnirt.models.causal_lm.tiny import write_decoder
from omnirt.pipelines.builder import ModelSources, build_pipeline
from omnirt.protocol.outputs import TextDelta
from omnirt.protocol.stage import Append, EndInput, TokenInputs
from omnirt.testing.driver import StageDriver
from tests.support.decoder_parity import CPU, QUESTIONS, check_every_way, generate, make_driver, prompt_of
from tests.support.server import SMOLLM


def check_text_model(source):
    pipeline, tokenizer = build_pipeline(ModelSources(str(source))), AutoTokenizer.from_pretrained(source)
    reference = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    prompts, inputs = [prompt_of(pipeline, question) for question in QUESTIONS], []
    for question, prompt in zip(QUESTIONS, prompts, strict=True):
        messages = [{"role": "user", "content": question}]
        inputs.append(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt"))
        assert prompt.token_ids == inputs[-1]["input_ids"][0].tolist()
    check_every_way(pipeline.stages[0].load(CPU, torch.float32), prompts, reference, inputs)


@pytest.mark.extended
def test_smollm2_equals_transformers():
    check_text_model(SMOLLM)


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALED = {"rope_theta": 1e4, "original_max_position_embeddings": 256}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"rope_parameters": LLAMA3 | SCALED}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 8.0} | SCALED}),
        ("qwen3_moe", {"mlp_only_layers": [0]}),
        ("qwen3_moe", {"norm_topk_prob": False}),
    ],
)
def test_family_equals_transformers_on_tiny_weights(tmp_path, family, changes):
    check_text_model(write_decoder(tmp_path, family, **changes))


def test_sharded_checkpoint_with_a_byte_order_mark_equals_the_plain_one(tmp_path):
    plain, other = write_decoder(tmp_path / "plain"), write_decoder(tmp_path / "other")
    (other / "model.safetensors").unlink()
    AutoModelForCausalLM.from_pretrained(plain).save_pretrained(other, max_shard_size="200KB")
    for file in other.glob("*.json"):
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert len(list(other.glob("*.safetensors"))) > 1
    results = []
    for folder in (plain, other):
        pipeline = build_pipeline(ModelSources(str(folder)))
        results.append(generate(make_driver(pipeline.stages[0].load(CPU, torch.float32)), [prompt_of(pipeline, "Hi")]))
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"use_sliding_window": True}, "sliding-window attention"),
        ({"hidden_act": "gelu"}, "the activation gelu"),
        ({"quantization_config": {"quant_method": "awq"}}, "is quantised"),
        ({"model_type": "mamba"}, "of type 'mamba'"),
    ],
)
def test_unsupported_feature_is_refused_by_name(tmp_path, tiny_model, change, cause):
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tiny_model / "config.json").read_text()) | change))
    with pytest.raises(ConfigError, match=cause):
        build_pipeline(ModelSources(str(tmp_path)))


def test_truncated_answer_stays_whole_in_the_history(tiny_model):
    model = build_pipeline(ModelSources(str(tiny_model))).stages[0].load(CPU, torch.float32)
    stage = make_driver(model)
    stage.submit(
        "a", Append(TokenInputs([9, 8, 7])), Append(TokenInputs([6, 5])), EndInput(), max_tokens=4, ignore_eos=True
    )
    stage.drain()
    tokens = stage.tokens("a")
    assert [tokens[4:]] == generate(make_driver(model), [TokenInputs([9, 8, 7, *tokens[:4], 6, 5])], 4)[0]


def test_end_token_stops_a_reply_unless_it_is_ignored_or_too_early(tiny_model):
    stage = make_driver(build_pipeline(ModelSources(str(tiny_model))).stages[0].load(CPU, torch.float32))
    cases = {"plain": {}, "ignored": {"ignore_eos": True}, "early": {"min_tokens": 3}}
    for name, sampling in cases.items():
        stage.submit(name, Append(TokenInputs([9])), EndInput(), max_tokens=6, logit_bias={2: 100.0}, **sampling)
    stage.drain()
    ends = [(len(stage.tokens(name)), stage.finish(name).reason) for name in cases]
    assert ends == [(1, "stop"), (6, "length"), (4, "stop")]
    assert stage.items("plain") == [TextDelta("", 2)]


def test_text_held_for_a_stop_string_is_sent_when_the_context_fills(tiny_model):
    spec = build_pipeline(ModelSources(str(tiny_model))).stages[0]
    stage = StageDriver(spec.load(CPU, torch.float32), CPU, SchedulerConfig(1, 8, 3, 1), torch.float32)
    (letter,) = spec.tokenize("a", []).token_ids
    stage.submit("a", Append(TokenInputs([9])), EndInput(), logit_bias={letter: 100.0}, stop=("aaaaa",))
    stage.drain()
    assert ("".join(item.text for item in stage.items("a")), stage.finish("a").reason) == ("aaa", "context_full")


def test_token_bytes_join_to_the_text():
    pipeline, text = build_pipeline(ModelSources(SMOLLM)), "Un café 你好 🙂"
    tokens = pipeline.stages[0].tokenize(text, []).token_ids
    assert b"".join(map(pipeline.token_bytes, tokens)).decode() == text


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["fused", "op by op"])
def test_int8_weights_are_planned_smaller_and_move_the_logits_a_little(tiny_model, dtype):
    (whole,), logits = build_pipeline(ModelSources(str(tiny_model))).stages, []
    for spec in (whole, whole.quantized()):
        stage = StageDriver(spec.load(CPU, dtype), CPU, SchedulerConfig(1, 64, 64, 2), dtype)
        stage.submit("a", Append(TokenInputs(list(range(40)))), hidden_from=0, max_tokens=1)
        stage.drain()
        logits.append(stage.model.logits(stage.hidden("a")))
    assert 1e-3 < (logits[1] - logits[0]).norm() / logits[0].norm() < 0.05
    assert 1 / dtype.itemsize < whole.quantized().weight_bytes(dtype) / whole.weight_bytes(dtype) < 0.9
