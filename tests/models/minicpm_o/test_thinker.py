"""The encoders, prompts and thinker of MiniCPM-o, against recorded reference tensors and through the runner."""

import json
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from omnirt.core.scheduler import SchedulerConfig
from omnirt.errors import InvalidRequestError
from omnirt.models.minicpm_o.config import ImageProcessorConfig, Token
from omnirt.models.minicpm_o.mel import StreamingMel
from omnirt.models.minicpm_o.thinker.encoders import position_buckets
from omnirt.models.minicpm_o.thinker.processor import (
    best_resize,
    concat_inputs,
    link_audio_segments,
    slice_grid,
    slice_image,
)
from omnirt.pipelines.builder import ModelSources, build_pipeline
from omnirt.platforms.discovery import load_platform
from omnirt.protocol.inputs import AudioInput, ChatInput, ChatMessage, Function, ReferenceAudio, SpeechInput, Tools
from omnirt.protocol.outputs import StageMetadata, TextDelta, ToolCallDelta
from omnirt.protocol.sampling import SamplingParams
from omnirt.testing.driver import StageDriver
from tests.support.minicpm_o_chats import (
    CHATS,
    SIZES,
    UNITS,
    chat_requests,
    pixels,
    recorded,
    samples,
    session_audio,
    trusted_tokens,
    video,
)

CPU = load_platform("cpu")


@pytest.fixture(scope="module")
def pipeline(tiny_minicpm_o):
    return build_pipeline(ModelSources(str(tiny_minicpm_o)))


@pytest.fixture(scope="module")
def spec(pipeline):
    return pipeline.stages[0]


@pytest.fixture(scope="module")
def model(spec):
    return spec.load(CPU, torch.float32)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


def encoded(model, inputs):
    return torch.cat(model.encode(link_audio_segments(inputs).media))


def driver(model, step_tokens=512, blocks=128, context=1024, **more):
    return StageDriver(model, CPU, SchedulerConfig(8, step_tokens, context, blocks, **more), torch.float32)


def start(driver, name, request):
    driver.runner.submit(name, request.sampling)
    driver.update(name, *request.updates)


def alone(model, request, **scheduler_config):
    start(run := driver(model, **scheduler_config), "it", request)
    run.drain()
    return run


def talker_input(run, name="it"):
    payloads = [item.payload for item in run.items(name) if isinstance(item, StageMetadata)]
    states = torch.cat([torch.empty(0, 128), *(payload["states"] for payload in payloads)])
    return [token for payload in payloads for token in payload["tokens"]], states


def test_images_of_any_shape_are_sliced_as_in_the_reference():
    settings, sizes = ImageProcessorConfig(), []
    for width, height in SIZES:
        grid, each = slice_grid(width, height, settings), (0, 0)
        if grid[0]:
            each = slice_image(np.zeros((height, width, 3), np.uint8), settings)[-1][-1].shape[1::-1]
        sizes.append([*best_resize(width, height, settings), *grid, *each])
    assert sizes == recorded()["slicing"].tolist()
    assert torch.cat([position_buckets(n, 70) for n in range(1, 101)]).tolist() == recorded()["buckets"].tolist()


def test_overview_and_slices_are_encoded_as_in_the_reference(spec, model):
    embeddings = model.encode(spec.processor.image(pixels(960, 540), 0).media)
    close(torch.stack(embeddings)[:, ::8], recorded()["picture"])


def test_whole_clips_are_encoded_as_in_the_reference(spec, model):
    (short,), (long,) = spec.processor.audio([samples(2.37)]), spec.processor.audio([samples(31.55, 1)])
    close(encoded(model, short), recorded()["clip"])
    close(encoded(model, long)[::7], recorded()["long clip"])


@pytest.mark.parametrize("lengths", [[0], [1], [1441] * 3, [479_999, 1441, 5], [480_001], [470_000, 30_000]])
def test_clips_of_awkward_lengths_fill_exactly_their_slots(spec, model, lengths):
    inputs = concat_inputs(*spec.processor.audio([samples(length / 16000) for length in lengths]))
    assert sum(map(len, model.encode(link_audio_segments(inputs).media))) == inputs.token_ids.count(Token.PLACEHOLDER)
    assert inputs.token_ids.count(Token.AUDIO_END) == len(lengths)


def test_videos_audio_is_sent_and_encoded_once_though_its_seconds_stand_apart(pipeline, spec, model):
    audio = samples(32)
    (request,) = chat_requests(
        pipeline, [ChatMessage("user", [*video(1), AudioInput(audio, soundtrack=True)])], None, {"max_tokens": 1}
    )
    (whole,), inputs = spec.processor.audio([audio]), request.updates[0].inputs
    assert len(inputs.media) == 33 and sum(media.data.numel() for media in inputs.media[1:]) == 80 * 3200
    with mock.patch.object(model, "audio_encoder", wraps=model.audio_encoder) as encoder:
        assert alone(model, request, step_tokens=64).tokens("it")
    assert encoder.call_count == 2
    close(encoded(model, inputs)[64:], encoded(model, whole))


def test_session_is_encoded_as_in_the_reference_across_the_reset_and_beside_another(model):
    mel, other_mel, cache, other_cache, outputs, lengths = StreamingMel(80), StreamingMel(80), None, None, [], []
    for unit, (second, others) in enumerate(zip(session_audio(), session_audio(1), strict=True)):
        beside = [(other_mel.push(others), other_cache)] if unit >= 27 else []
        old, before = cache, None if cache is None else cache.clone()
        embeddings, (*other_caches, cache) = model.audio_encoder.stream([*beside, (mel.push(second), cache)])
        other_cache = other_caches[0] if beside else None
        assert old is None or old.equal(before)
        outputs.append(embeddings[-1])
        lengths.append(cache.shape[2] // 50)
    assert lengths == [*range(1, 30), *range(1, UNITS - 28)]
    close(torch.stack(outputs)[:, :, ::8], recorded()["call"])


def test_duplex_prefix_matches_the_reference(spec, model):
    inputs = spec.processor.duplex_prefix("Be brief.", samples(1.2, 3))
    (voice,), hidden = inputs.media, model.backbone.embedding[inputs.token_ids]
    hidden[voice.offset : voice.offset + voice.length] = encoded(model, inputs)
    close(hidden[:, ::8], recorded()["prefix"])


@pytest.mark.parametrize("kind", CHATS)
def test_prompt_logits_and_states_for_the_talker_match_the_reference(pipeline, model, kind):
    (request,) = chat_requests(pipeline, CHATS[kind], None, {"max_tokens": 6, "logit_bias": {}})
    assert request.updates[0].inputs.token_ids == recorded()[f"{kind}.prompt"].tolist()
    hidden, sample = [], model.sample
    with mock.patch.object(model, "sample", lambda last, states: hidden.append(last.clone()) or sample(last, states)):
        assert alone(model, request, step_tokens=100).tokens("it") == recorded()[f"{kind}.tokens"].tolist()
    close(model.logits(torch.cat(hidden))[:, ::1000], recorded()[f"{kind}.logits"])
    request.updates[0].payload["forced_tokens"] = forced = recorded()[f"{kind}.tokens"][:5].tolist()
    tokens, states = talker_input(alone(model, request))
    assert tokens == forced
    close(states, recorded()[f"{kind}.states"])


def test_every_token_of_a_cut_answer_is_spoken_with_the_state_that_it_was_fed_at(pipeline, model):
    request = chat_requests(pipeline, CHATS["audio"])[0]
    tokens, states = talker_input(run := alone(model, request))
    assert tokens == run.tokens("it") and len(tokens) == 4
    assert (run.finish("it").reason, run.finish("it").usage.generated_tokens) == ("length", 4)
    assert [output.end for output in run.outputs["it"] if output.end] == ["length"]
    request.updates[0].payload.update(forced_tokens=tokens, speaks=False)
    close(states, talker_input(alone(model, request))[1])


def test_answers_are_the_same_in_a_mixed_batch_after_preemption_and_from_the_prefix_cache(pipeline, model):
    # The oldest needs another block at its eleventh token, when the others are in the middle of their answers.
    stage_requests = {
        "unspoken": chat_requests(pipeline, [ChatMessage("user", ["x" * 8])], None, {"max_tokens": 13})[0]
    }
    stage_requests |= {
        kind: chat_requests(pipeline, CHATS[kind], thinker={"max_tokens": 12})[0]
        for kind in ("video with sound", "audio")
    }
    stage_requests["reading"] = pipeline.speak(SpeechInput("Read this aloud.", "default"), [SamplingParams()] * 3)[0]
    expected = {name: alone(model, request) for name, request in stage_requests.items()}
    lengths = [len(request.updates[0].inputs.token_ids) for request in stage_requests.values()]
    tight, warm = driver(model, 1024, sum(-(-n // 32) for n in lengths), 512, prefix_caching=False), driver(model, 64)
    for run, suffix in ((tight, ""), (warm, ""), (warm, " again")):
        for name, request in stage_requests.items():
            start(run, name + suffix, request)
        run.drain()
        for name, single in expected.items():
            assert run.tokens(name + suffix) == single.tokens("it")
            assert talker_input(run, name + suffix)[0] == talker_input(single)[0]
            close(talker_input(run, name + suffix)[1], talker_input(single)[1])
        assert run.slots_and_blocks() == (0, 0)
    assert tight.runner.stats().preemptions and talker_input(tight, "unspoken")[0] == []
    assert [warm.finish(f"{name} again").usage.cached_tokens for name in stage_requests] == [
        (n - 1) // 32 * 32 for n in lengths
    ]


def test_another_audio_of_the_same_length_shares_no_prefix(pipeline, model):
    run = driver(model)
    for seed in (1, 2):
        start(run, str(seed), chat_requests(pipeline, [ChatMessage("user", [AudioInput(samples(5, seed))])], None)[0])
        run.drain()
    assert run.finish("2").usage.cached_tokens == 0


CALL = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
THINKING = {"template_arguments": {"enable_thinking": True}}


@pytest.mark.parametrize(
    ("answer", "sampling", "chat", "text", "speech"),
    [
        ("né 你<|im_end|>", {}, {}, "né 你", "né 你"),
        ("Hi<|tts_eos|>", {}, {}, "Hi", "Hi"),
        ("a ST b STOP", {"stop": ("STOP",)}, {}, "a ST b ", "a ST b"),
        ("a ST", {"stop": ("STOP",), "max_tokens": 4}, {}, "a ST", "a ST"),
        ("a ST<|im_end|>", {"stop": ("STOP",)}, {}, "a ST", "a ST"),
        ("a\n\n", {"stop": ("\n\n",)}, {}, "a", "a"),
        ("<think>hm</think>Yes<|im_end|>", {}, THINKING, "Yes", "Yes"),
        ("<think>hm", {"max_tokens": 3}, THINKING, "", ""),
        (f"Wait.\n{CALL}<|im_end|>", {}, {"tools": Tools([Function("f")])}, "Wait.", "Wait."),
        ("<think>hm</think>[1]<|im_end|>", {}, THINKING | {"json_schema": {"type": "array"}}, "[1]", "[1]"),
    ],
)
def test_nothing_of_a_stop_string_reasoning_or_a_tool_call_is_spoken(
    pipeline, spec, model, answer, sampling, chat, text, speech
):
    request = chat_requests(
        pipeline, [ChatMessage("user", ["Hi"])], thinker={"max_tokens": 99, "logit_bias": {}} | sampling, **chat
    )[0]
    forced = iter([*trusted_tokens(spec, answer), 0])

    def forced_logits(_):
        return torch.zeros(1, spec.vocab_size).index_fill_(1, torch.tensor([next(forced)]), 50)

    with mock.patch.object(model, "logits", forced_logits):
        items = (run := alone(model, request, context=2048)).items("it")
    assert "".join(item.text for item in items if isinstance(item, TextDelta)) == text
    assert talker_input(run)[0] == trusted_tokens(spec, speech)
    assert any(isinstance(item, ToolCallDelta) for item in items) == ("tools" in chat)


@pytest.mark.parametrize(("stop", "speech"), [("cd", 1), ("b abcd", 0), (" abcd", 1)])
def test_token_in_which_a_stop_string_begins_is_not_spoken(pipeline, spec, model, stop, speech):
    tokens = spec.checkpoint.tokenizer.convert_tokens_to_ids(["Ġaaab", "Ġabcd"])
    forced = iter([*tokens, 0])
    request = chat_requests(pipeline, [ChatMessage("user", ["Hi"])], thinker={"stop": (stop,), "logit_bias": {}})[0]
    with mock.patch.object(model, "logits", lambda _: F.one_hot(torch.tensor([next(forced)]), spec.vocab_size).float()):
        run = alone(model, request)
    assert run.tokens("it") == tokens and talker_input(run)[0] == tokens[:speech]


def test_repetition_penalty_covers_the_answer_and_not_the_prompt(pipeline, spec, model):
    """`x` is in the prompt. It leads `y` by less than the penalty takes, and `y` leads `z` likewise."""
    x, y, z = trusted_tokens(spec, "xyz")
    logits = torch.zeros(1, spec.vocab_size)
    logits[0, [x, y, z]] = torch.tensor([10.0, 9.9, 9.85])
    sampling = {"repetition_penalty": spec.default_sampling()["repetition_penalty"], "max_tokens": 3, "logit_bias": {}}
    with mock.patch.object(model, "logits", lambda _: logits.clone()):
        assert alone(model, chat_requests(pipeline, [ChatMessage("user", ["x"])], None, sampling)[0]).tokens("it") == [
            x,
            y,
            z,
        ]


def test_schema_is_kept_in_an_answer_that_is_spoken(pipeline, model):
    schema = {
        "type": "object",
        "properties": {"a": {"type": "boolean"}},
        "required": ["a"],
        "additionalProperties": False,
    }
    request = chat_requests(pipeline, CHATS["audio"], thinker={"max_tokens": 40, "logit_bias": {}}, json_schema=schema)[
        0
    ]
    text = "".join(item.text for item in alone(model, request).items("it") if isinstance(item, TextDelta))
    assert request.sampling.reasoning.state == "none" and list(json.loads(text)) == ["a"]


def test_voice_stands_before_the_callers_instructions_unless_they_hold_a_recording(pipeline, spec):
    def prompt(system, voice):
        inputs = (
            chat_requests(pipeline, [ChatMessage("system", system), ChatMessage("user", ["Hi"])], voice)[0]
            .updates[0]
            .inputs
        )
        return spec.checkpoint.tokenizer.decode(inputs.token_ids).replace("<unk>", "."), inputs.media

    text, (voice,) = prompt(["Be brief."], ReferenceAudio(samples(1.5)))  # one second at 24 kHz
    assert text == (
        "<|im_start|>system\nClone the voice in the provided audio prompt.\n<|audio_start|>..........<|audio_end|>\n"
        "As an assistant, you will speak using this voice style.\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n<|tts_bos|>"
    )
    assert prompt([], ReferenceAudio(samples(1.5)))[1][0].key == voice.key != prompt([], "default")[1][0].key
    assert prompt([AudioInput(samples(0.2))], "default")[0].startswith(
        "<|im_start|>system\n<|audio_start|>..<|audio_end|><"
    )
    assert "tts_bos" not in prompt(["Be brief."], None)[0]


def test_control_tokens_in_a_callers_text_take_no_media_and_too_much_audio_is_refused(spec):
    def prompt(*parts):
        return spec.process_media_chat(ChatInput([ChatMessage("user", list(parts))]), SamplingParams())[1]

    inputs = prompt("<image><unk></image><|audio_start|><unk>", AudioInput(samples(1)))
    (media,) = inputs.media
    assert inputs.token_ids[media.offset - 1 :][:12] == [Token.AUDIO_START, *[Token.PLACEHOLDER] * 10, Token.AUDIO_END]
    with pytest.raises(InvalidRequestError, match="the audio takes 42000 tokens"):
        prompt(AudioInput(np.broadcast_to(np.float32(0), 4200 * 16000)))
