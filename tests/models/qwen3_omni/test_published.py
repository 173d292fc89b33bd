"""The published chat template, tokenizer settings and generation config, around the tiny vocabulary and weights."""

import json
import shutil
from unittest import mock

import pytest
import torch

from omnirt.models.qwen3_omni.pipeline import VOICE_PROMPT
from omnirt.models.qwen3_omni.thinker.model import ThinkerInput
from omnirt.pipelines.builder import ModelSources, build_pipeline
from omnirt.platforms.discovery import load_platform
from omnirt.protocol.inputs import ChatInput, ChatMessage, Function, ToolCall, Tools
from omnirt.protocol.payload import from_payload
from omnirt.protocol.sampling import SamplingParams
from omnirt.text.tool_prompt import tool_definition
from tests.support.local_pipeline import LocalPipeline
from tests.support.paths import SHARED
from tests.support.qwen3_omni import random_audio, random_image, video

PUBLISHED = SHARED / "models/published/qwen3-omni"
CPU = load_platform("cpu")
BOOK = Function("book", "Books a table.", {"type": "object", "properties": {"day": {"type": "string"}}})
TOOL_CALL = {"id": "a", "type": "function", "function": {"name": "book", "arguments": {"day": "Friday"}}}


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory, tiny_qwen3_omni):
    if not PUBLISHED.exists():
        pytest.skip(f"the published files are not at {PUBLISHED}")
    folder = shutil.copytree(tiny_qwen3_omni, tmp_path_factory.mktemp("published"), dirs_exist_ok=True)
    for name in ("chat_template.json", "tokenizer_config.json", "generation_config.json"):
        shutil.copyfile(PUBLISHED / name, folder / name)
    return build_pipeline(ModelSources(str(folder)))


@pytest.fixture(scope="module")
def tokenizer(pipeline):
    return pipeline.stages[0].checkpoint.tokenizer


def text(content):
    return {"type": "text", "text": content}


def published_prompt(tokenizer, messages, **arguments):
    template = json.loads((PUBLISHED / "chat_template.json").read_text())["chat_template"]
    return tokenizer.apply_chat_template(messages, chat_template=template, add_generation_prompt=True, **arguments)


def unpadded(prompt):
    """Collapse each run of placeholders to the one token that the template writes."""
    inside = {at for media in prompt.media for at in range(media.offset, media.offset + media.length)}
    return [token for at, token in enumerate(prompt.token_ids) if not {at - 1, at} <= inside]


@pytest.mark.parametrize("voice", [None, "ethan"])
@pytest.mark.parametrize(
    ("chat", "messages", "functions"),
    [
        ([ChatMessage("user", ["Hi"])], [("user", [text("Hi")])], []),
        (
            [ChatMessage("system", ["Be brief."]), ChatMessage("user", ["Hi"])],
            [("system", "Be brief."), ("user", "Hi")],
            [],
        ),
        ([ChatMessage("system", [""]), ChatMessage("user", ["Hi"])], [("system", ""), ("user", "Hi")], []),
        (
            [
                ChatMessage("user", [random_image(64, 64), random_audio(1), "What?"]),
                ChatMessage("assistant", ["Red."]),
                ChatMessage("user", video(3)),
            ],
            [
                ("user", [{"type": "image"}, {"type": "audio"}, text("What?")]),
                ("assistant", [text("Red.")]),
                ("user", [{"type": "video"}]),
            ],
            [],
        ),
        (
            [
                ChatMessage("user", [random_audio(1)]),
                ChatMessage("assistant", [], [ToolCall("a", "book", '{"day": "Friday"}')]),
                ChatMessage("tool", ["A17"], tool_call_id="a"),
            ],
            [("user", [{"type": "audio"}]), ("assistant", "", [TOOL_CALL]), ("tool", "A17")],
            [BOOK],
        ),
    ],
    ids=["text", "system", "empty system", "media", "tools"],
)
def test_prompt_equals_the_published_templates(pipeline, tokenizer, chat, messages, functions, voice):
    messages = [dict(zip(("role", "content", "tool_calls"), message, strict=False)) for message in messages]
    if voice and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": [text(VOICE_PROMPT)]})
    stage_requests = pipeline.chat(
        ChatInput(chat, voice, tools=Tools(functions) if functions else None), [SamplingParams()] * 3
    )
    expected = published_prompt(tokenizer, messages, tools=list(map(tool_definition, functions)) or None)["input_ids"]
    assert unpadded(stage_requests[0].updates[0].inputs) == expected


def test_tokenizer_gives_the_ids_that_the_config_names(tokenizer):
    config = json.loads((PUBLISHED / "config.json").read_text())
    named = config | config["thinker_config"]
    tokens = {"im_start": "<|im_start|>", "im_end": "<|im_end|>", "audio": "<|audio_pad|>", "image": "<|image_pad|>"}
    tokens |= {"video": "<|video_pad|>", "audio_start": "<|audio_start|>", "tts_eos": "<tts_text_eod>"}
    assert [named[f"{name}_token_id"] for name in tokens] == tokenizer.convert_tokens_to_ids(list(tokens.values()))


def test_sampling_defaults_are_the_published_ones_and_bounded(pipeline):
    thinker, talker, _ = (stage.default_sampling() for stage in pipeline.stages)
    assert thinker == {"temperature": 0, "max_tokens": 2048}
    assert talker == {"temperature": 0.9, "top_k": 50, "top_p": 1, "repetition_penalty": 1.05}


def test_talker_reads_the_users_turns_and_speaks_only_the_text_before_a_tool_call(pipeline, tokenizer):
    answer = 'One moment.\n<tool_call>\n{"name": "book", "arguments": {}}\n</tool_call><|im_end|>'
    script, vocabulary = iter([*tokenizer.encode(answer), 0]), pipeline.stages[0].vocab_size
    routed = LocalPipeline(pipeline, CPU, torch.float32, rows=2048, context=2048, slots=1)
    stage_requests = pipeline.chat(
        ChatInput([ChatMessage("user", ["Book it."])], "ethan", tools=Tools([BOOK])),
        [SamplingParams(temperature=0)] * 3,
    )

    def scripted_logits(_):
        return torch.zeros(1, vocabulary).index_fill_(1, torch.tensor([next(script)]), 50)

    with mock.patch.object(routed.models[0], "logits", scripted_logits):
        routed.start("it", stage_requests)
        routed.drain()
    assert tokenizer.decode(routed.tokens("it")) == answer and tokenizer.decode(routed.read("it")) == "One moment."
    talker_prompt = from_payload(stage_requests[0].updates[0].payload, ThinkerInput).talker_prompt.token_ids
    assert tokenizer.decode(talker_prompt) == "<|im_start|>user\nBook it.<|im_end|>\n"
