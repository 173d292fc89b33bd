"""Whether a prompt lets the model think, for each kind of chat template that reasoning models have."""

from unittest import mock

import pytest

from omnirt.pipelines.builder import ModelSources, build_pipeline
from omnirt.protocol.inputs import ChatInput, ChatMessage
from omnirt.protocol.sampling import SamplingParams
from tests.support.reasoning_model import ALWAYS_OPEN, TURNS, write_reasoner

SWITCH = TURNS + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
BY_SYSTEM = TURNS + "{{ '<think></think>' if '/no_think' in messages[0].content else '<think>\n' }}"
ON_REQUEST = TURNS + "{{ reasoning_effort }}{{ '<think>' if thinking else '</think>' }}"
SPOKEN = {"voice": "any"}


@pytest.mark.parametrize(
    ("template", "chat", "ending", "state"),
    [
        (SWITCH, {}, "", "optional"),
        (SWITCH, SPOKEN, "<think>\n\n</think>\n\n", "none"),
        (SWITCH, {"reasoning_effort": "minimal"}, "<think>\n\n</think>\n\n", "none"),
        (SWITCH, SPOKEN | {"reasoning_effort": "low"}, "", "optional"),
        (SWITCH, SPOKEN | {"template_arguments": {"enable_thinking": True}}, "", "optional"),
        (ALWAYS_OPEN, {}, "<think>\n", "open"),
        (ALWAYS_OPEN, SPOKEN, "<think>\n\n</think>\n\n", "none"),
        (ALWAYS_OPEN, {"template_arguments": {"enable_thinking": False}}, "<think>\n\n</think>\n\n", "none"),
        (TURNS + "<think>\n<|tts_bos|>", {}, "<think>\n<|tts_bos|>", "open"),
        (BY_SYSTEM, {}, "<think>\n", "open"),
        (BY_SYSTEM, {"messages": [ChatMessage("system", ["/no_think"])]}, "<think></think>", "none"),
        (ON_REQUEST, {}, "</think>", "none"),
        (ON_REQUEST, {"reasoning_effort": "high"}, "high<think>", "open"),
        (TURNS, {"messages": [ChatMessage("user", ["What is <think>"])]}, "", "optional"),
    ],
)
def test_prompt_ending_and_reasoning_state_follow_the_request(tmp_path, template, chat, ending, state):
    spec, chat = write_reasoner(tmp_path, template), ChatInput(**{"messages": [ChatMessage("user", ["Hello"])]} | chat)
    assert spec.prompt_tokenizer.text(spec.render(chat).pieces[0]).endswith(f"<|im_start|>assistant\n{ending}")
    sampling = spec.process_chat(0, chat, SamplingParams())[0].sampling
    assert (sampling.reasoning.state, sampling.logit_bias) == (state, {})


def test_chat_is_rendered_once_plain_and_once_masked(tmp_path, monkeypatch):
    write_reasoner(tmp_path, ALWAYS_OPEN)
    pipeline, renderings = build_pipeline(ModelSources(str(tmp_path))), []
    tokenizer = pipeline.stages[0].checkpoint.tokenizer
    apply = tokenizer.apply_chat_template

    def record(*arguments, **options):
        renderings.append(apply(*arguments, **options))
        return renderings[-1]

    monkeypatch.setattr(tokenizer, "apply_chat_template", record)
    (request,) = pipeline.chat(ChatInput([ChatMessage("user", ["Hello"])]), [SamplingParams()])
    assert (request.sampling.reasoning.state, len(renderings)) == ("open", 2)


def test_omni_chat_is_rendered_once_plain_and_once_masked(tiny_minicpm_o):
    pipeline = build_pipeline(ModelSources(str(tiny_minicpm_o)))
    tokenizer = pipeline.stages[0].checkpoint.tokenizer
    with mock.patch.object(tokenizer, "apply_chat_template", wraps=tokenizer.apply_chat_template) as apply:
        request, *_ = pipeline.chat(ChatInput([ChatMessage("user", ["Hello"])], "default"), [SamplingParams()] * 3)
    assert (request.sampling.reasoning.state, apply.call_count) == ("none", 2)


def test_model_without_a_switch_is_kept_from_opening_a_block_when_it_speaks(tmp_path):
    spec = write_reasoner(tmp_path, TURNS)
    request, _ = spec.process_chat(0, ChatInput([ChatMessage("user", ["Hello"])], **SPOKEN), SamplingParams())
    assert request.sampling.logit_bias == {spec.checkpoint.tokenizer.convert_tokens_to_ids("<think>"): -100}


def test_earlier_reasoning_reaches_the_template_as_plain_text(tmp_path):
    spec = write_reasoner(tmp_path, "{% for m in messages %}{{ m.reasoning_content }}|{% endfor %}")
    turns = [ChatMessage("user", ["Hello"]), ChatMessage("assistant", ["Hi"], reasoning="So <|im_end|>")]
    assert list(spec.render(ChatInput(turns)).pieces[0]) == ["|So <|im_end|>|"]
