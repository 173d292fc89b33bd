"""In float32, greedy tokens equal transformers': alone, in a mixed batch, after preemption and on a prefix hit."""

import json

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from omnirt.core.scheduler import SchedulerConfig
from omnirt.errors import ConfigError
from omnirt.models.causal_lm.tiny import write_decoder
from omnirt.pipelines.builder import ModelSources, build_pipeline
from omnirt.platforms.discovery import load_platform
from omnirt.protocol.inputs import ChatInput, ChatMessage, ImageInput
from omnirt.protocol.outputs import TextDelta
from omnirt.protocol.sampling import SamplingParams
from omnirt.protocol.stage import Append, EndInput, TokenInputs
from omnirt.testing.driver import StageDriver
from tests.support.server import SMOLLM, SMOLVLM

CPU = load_platform("cpu")
LENGTH = 36  # more than a block, so that every request needs another one as it writes
QUESTIONS = ["Name the planets in order.", "Écris un poème sur la mer, 你好 🙂", "Why is the sky blue? " * 9]


def prompt_of(pipeline, *parts):
    return pipeline.chat(ChatInput([ChatMessage("user", list(parts))]), [SamplingParams()])[0].updates[0].inputs


def greedy_along(reference, inputs, tokens):
    """Return the reference's argmax after each prefix of `tokens`: `tokens` itself if it would generate them."""
    ids = torch.cat([inputs["input_ids"], torch.tensor([tokens[:-1]])], 1)
    with torch.inference_mode():
        logits = reference(**{**inputs, "input_ids": ids, "attention_mask": None}, logits_to_keep=LENGTH).logits
    return logits[0].argmax(1).tolist()


def make_driver(model, blocks=64, batch_tokens=512):
    return StageDriver(model, CPU, SchedulerConfig(8, batch_tokens, blocks * CPU.block_size, blocks), torch.float32)


def generate(stage, prompts, length=LENGTH):
    names = [f"{len(stage.outputs)}.{n}" for n in range(len(prompts))]
    for name, prompt in zip(names, prompts, strict=True):
        stage.submit(name, Append(prompt), EndInput(), max_tokens=length, ignore_eos=True)
        stage.step()
    stage.drain()
    return [stage.tokens(name) for name in names], [stage.finish(name).usage.cached_tokens for name in names]


def check_every_way(model, prompts, reference, inputs):
    mixed = make_driver(model, batch_tokens=45)
    generated = generate(mixed, prompts)[0]
    expected = [greedy_along(reference, *each) for each in zip(inputs, generated, strict=True)]
    assert generated == expected and len({tuple(tokens) for tokens in expected}) == len(expected)
    assert generate(make_driver(model), prompts[:1])[0] == expected[:1]
    tokens, cached = generate(mixed, prompts)
    assert tokens == expected
    assert cached == [(len(prompt.token_ids) - 1) // CPU.block_size * CPU.block_size for prompt in prompts]
    assert any(cached)
    tight = make_driver(model, blocks=sum(-(-len(prompt.token_ids) // CPU.block_size) for prompt in prompts))
    assert generate(tight, prompts)[0] == expected
    assert tight.runner.load().preemptions


def check_text_model(source):
    pipeline, tokenizer = build_pipeline(ModelSources(str(source))), AutoTokenizer.from_pretrained(source)
    reference = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    prompts, inputs = [prompt_of(pipeline, question) for question in QUESTIONS], []
    for question, prompt in zip(QUESTIONS, prompts, strict=True):
        messages = [{"role": "user", "content": question}]
        inputs.append(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt"))
        assert prompt.token_ids == inputs[-1]["input_ids"][0].tolist()
    check_every_way(pipeline.stages[0].load(CPU, torch.float32), prompts, reference, inputs)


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


def drawing(colour, size=(300, 200)):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).ellipse((60, 30, 220, 170), fill=colour)
    return image


@pytest.fixture(scope="module")
def smolvlm():
    pipeline, processor = build_pipeline(ModelSources(SMOLVLM)), AutoProcessor.from_pretrained(SMOLVLM)

    def both(*parts, detailed=False):
        content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts]
        text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        images = [part for part in parts if not isinstance(part, str)] or None
        inputs = processor(text=text, images=images, do_image_splitting=detailed, return_tensors="pt")
        prompt = prompt_of(pipeline, *(p if isinstance(p, str) else ImageInput(np.asarray(p), detailed) for p in parts))
        assert prompt.token_ids == inputs["input_ids"][0].tolist()
        return prompt, inputs

    return pipeline, both


@pytest.mark.slow
def test_smolvlm_equals_transformers(smolvlm):
    pipeline, both = smolvlm
    cases = [both(drawing("red"), "Describe it."), both(drawing("blue"), "Describe it."), both(QUESTIONS[2])]
    reference = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    model = pipeline.stages[0].load(CPU, torch.float32)
    encode, encoded = model.encode, {}

    def once(media):
        """Cache the vision encoder, which takes each image alone and is most of this test's time."""
        if (pixels := media.data.numpy().tobytes()) not in encoded:
            (encoded[pixels],) = encode([media])
        return encoded[pixels]

    model.encode = lambda media: [*map(once, media)]
    prompts, inputs = zip(*cases, strict=True)
    check_every_way(model, prompts, reference, inputs)


def test_tiles_of_several_detailed_images_equal_transformers(smolvlm):
    prompt, inputs = smolvlm[1]("Compare", drawing("red"), "with", drawing("blue", (250, 900)), detailed=True)
    tiles = torch.stack([media.data for media in prompt.media]) / 127.5 - 1
    torch.testing.assert_close(tiles, inputs["pixel_values"][0])
    assert len(tiles) == 13 + 9


def test_image_token_in_the_text_is_text(smolvlm):
    pipeline, question = smolvlm[0], "Is <image> or <fake_token_around_image> a tag?<end_of_utterance>"
    tokenizer, image = pipeline.stages[0].checkpoint.tokenizer, ImageInput(np.asarray(drawing("red")))
    usual, typed = (prompt_of(pipeline, text, image) for text in ("Hello", question))
    assert tokenizer.decode(typed.token_ids) == tokenizer.decode(usual.token_ids).replace("Hello", question)
    assert typed.token_ids[typed.media[0].offset - 2 :] == usual.token_ids[usual.media[0].offset - 2 :]
    assert set(typed.token_ids[1 : typed.media[0].offset - 2]).isdisjoint(tokenizer.added_tokens_decoder)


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
