"""The encoders, prompts and thinker of MiniCPM-o, against the makers' recorded tensors and through the runner."""

import json
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from omnirt.core.scheduler import SchedulerConfig
from omnirt.errors import InvalidRequestError
from omnirt.models.minicpm_o import slicing
from omnirt.models.minicpm_o.config import Token
from omnirt.models.minicpm_o.mel import StreamingMel
from omnirt.models.minicpm_o.prompt import joined
from omnirt.models.minicpm_o.sight import buckets
from omnirt.models.minicpm_o.thinker import with_pieces
from omnirt.pipelines.registry import Sources, open_pipeline
from omnirt.platforms.discovery import load_platform
from omnirt.protocol.inputs import AudioInput, ChatInput, ChatMessage, Function, ReferenceAudio, SpeechInput, Tools
from omnirt.protocol.stage import SamplingParams, StageMetadata, TextDelta, ToolCallDelta
from omnirt.testing.driver import Driver
from tests.support.minicpm_o_chats import CHATS, SIZES, UNITS, call, pixels, recorded, route, samples, video

CPU = load_platform("cpu")


@pytest.fixture(scope="module")
def pipeline(tiny_minicpm_o):
    return open_pipeline(Sources(str(tiny_minicpm_o)))


@pytest.fixture(scope="module")
def spec(pipeline):
    return pipeline.stages[0]


@pytest.fixture(scope="module")
def model(spec):
    return spec.load(CPU, torch.float32)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


def encoded(model, rows):
    return torch.cat(model.encode(with_pieces(rows).media))


def driver(model, rows=512, blocks=128, context=1024, **more):
    return Driver(model, CPU, SchedulerConfig(8, rows, context, blocks, **more), torch.float32)


def start(driver, name, hop):
    driver.runner.submit(name, hop.sampling)
    driver.update(name, *hop.updates)


def alone(model, hop, **scheduler_config):
    start(run := driver(model, **scheduler_config), "it", hop)
    run.drain()
    return run


def spoken(run, name="it"):
    cues = [item.payload for item in run.items(name) if isinstance(item, StageMetadata)]
    states = torch.cat([torch.empty(0, 128), *(cue["states"] for cue in cues)])
    return [token for cue in cues for token in cue["tokens"]], states


def test_pictures_of_any_shape_are_sliced_as_the_makers_do():
    settings, rows = slicing.Preprocessing(), []
    for width, height in SIZES:
        grid, each = slicing.grid(width, height, settings), (0, 0)
        if grid[0]:
            each = slicing.slices(np.zeros((height, width, 3), np.uint8), settings)[-1][-1].shape[1::-1]
        rows.append([*slicing.fitted(width, height, settings), *grid, *each])
    assert rows == recorded()["slicing"].tolist()
    assert torch.cat([buckets(n, 70) for n in range(1, 101)]).tolist() == recorded()["buckets"].tolist()


def test_overview_and_slices_are_seen_as_by_the_makers(spec, model):
    seen = model.encode(spec.processor.picture(pixels(960, 540), 0).media)
    close(torch.stack(seen)[:, ::8], recorded()["picture"])


def test_whole_clips_are_heard_as_by_the_makers(spec, model):
    (short,), (long,) = spec.processor.sounds([samples(2.37)]), spec.processor.sounds([samples(31.55, 1)])
    close(encoded(model, short), recorded()["clip"])
    close(encoded(model, long)[::7], recorded()["long clip"])


@pytest.mark.parametrize("lengths", [[0], [1], [1441] * 3, [479_999, 1441, 5], [480_001], [470_000, 30_000]])
def test_clips_of_awkward_lengths_fill_exactly_their_slots(spec, model, lengths):
    rows = joined(*spec.processor.sounds([samples(length / 16000) for length in lengths]))
    assert sum(map(len, model.encode(with_pieces(rows).media))) == rows.token_ids.count(Token.SLOT)
    assert rows.token_ids.count(Token.AUDIO_END) == len(lengths)


def test_videos_sound_is_sent_and_encoded_once_though_its_seconds_stand_apart(pipeline, spec, model):
    sound = samples(32)
    (hop,) = route(
        pipeline, [ChatMessage("user", [*video(1), AudioInput(sound, soundtrack=True)])], None, {"max_tokens": 1}
    )
    (whole,), rows = spec.processor.sounds([sound]), hop.updates[0].inputs
    assert len(rows.media) == 33 and sum(media.data.numel() for media in rows.media[1:]) == 80 * 3200
    with mock.patch.object(model, "hearing", wraps=model.hearing) as hearing:
        assert alone(model, hop, rows=64).tokens("it")
    assert hearing.call_count == 2
    close(encoded(model, rows)[64:], encoded(model, whole))


def test_call_is_heard_as_by_the_makers_across_the_reset_and_beside_another(model):
    mel, other_mel, cache, other_cache, heard, lengths = StreamingMel(80), StreamingMel(80), None, None, [], []
    for unit, (second, others) in enumerate(zip(call(), call(1), strict=True)):
        beside = [(other_mel.push(others), other_cache)] if unit >= 27 else []
        old, before = cache, None if cache is None else cache.clone()
        rows, (*other_caches, cache) = model.hearing.stream([*beside, (mel.push(second), cache)])
        other_cache = other_caches[0] if beside else None
        assert old is None or old.equal(before)
        heard.append(rows[-1])
        lengths.append(cache.shape[2] // 50)
    assert lengths == [*range(1, 30), *range(1, UNITS - 28)]
    close(torch.stack(heard)[:, :, ::8], recorded()["call"])


def test_duplex_prefix_is_the_makers(spec, model):
    rows = joined(*spec.processor.duplex_prefix("Be brief.", samples(1.2, 3)))
    (voice,), hidden = rows.media, model.backbone.embedding[rows.token_ids]
    hidden[voice.offset : voice.offset + voice.length] = encoded(model, rows)
    close(hidden[:, ::8], recorded()["prefix"])


@pytest.mark.parametrize("kind", CHATS)
def test_prompt_logits_and_states_for_the_talker_are_the_makers(pipeline, model, kind):
    (hop,) = route(pipeline, CHATS[kind], None, {"max_tokens": 6, "logit_bias": {}})
    assert hop.updates[0].inputs.token_ids == recorded()[f"{kind}.prompt"].tolist()
    hidden, decide = [], model.sample
    with mock.patch.object(model, "decide", lambda rows, states: hidden.append(rows.clone()) or decide(rows, states)):
        assert alone(model, hop, rows=100).tokens("it") == recorded()[f"{kind}.tokens"].tolist()
    close(model.logits(torch.cat(hidden))[:, ::1000], recorded()[f"{kind}.logits"])
    hop.updates[0].payload["script"] = script = recorded()[f"{kind}.tokens"][:5].tolist()
    tokens, states = spoken(alone(model, hop))
    assert tokens == script
    close(states, recorded()[f"{kind}.states"])


def test_every_token_of_a_cut_answer_is_spoken_with_the_state_that_it_was_fed_at(pipeline, model):
    hop = route(pipeline, CHATS["audio"])[0]
    tokens, states = spoken(run := alone(model, hop))
    assert tokens == run.tokens("it") and len(tokens) == 4
    assert (run.finish("it").reason, run.finish("it").usage.generated_tokens) == ("length", 4)
    assert [output.end for output in run.outputs["it"] if output.end] == ["length"]
    hop.updates[0].payload.update(script=tokens, speaks=False)
    close(states, spoken(alone(model, hop))[1])


def test_answers_are_the_same_in_a_mixed_batch_after_preemption_and_from_the_prefix_cache(pipeline, model):
    # The oldest needs another block at its eleventh token, when the others are in the middle of their answers.
    stage_requests = {"unspoken": route(pipeline, [ChatMessage("user", ["x" * 8])], None, {"max_tokens": 13})[0]}
    stage_requests |= {
        kind: route(pipeline, CHATS[kind], thinker={"max_tokens": 12})[0] for kind in ("video with sound", "audio")
    }
    stage_requests["reading"] = pipeline.speak(SpeechInput("Read this aloud.", "default"), [SamplingParams()] * 3)[0]
    expected = {name: alone(model, hop) for name, hop in stage_requests.items()}
    rows = [len(hop.updates[0].inputs.token_ids) for hop in stage_requests.values()]
    tight, warm = driver(model, 1024, sum(-(-n // 32) for n in rows), 512, prefix_caching=False), driver(model, 64)
    for run, suffix in ((tight, ""), (warm, ""), (warm, " again")):
        for name, hop in stage_requests.items():
            start(run, name + suffix, hop)
        run.drain()
        for name, single in expected.items():
            assert run.tokens(name + suffix) == single.tokens("it")
            assert spoken(run, name + suffix)[0] == spoken(single)[0]
            close(spoken(run, name + suffix)[1], spoken(single)[1])
        assert run.holds() == (0, 0)
    assert tight.runner.load().preemptions and spoken(tight, "unspoken")[0] == []
    assert [warm.finish(f"{name} again").usage.cached_tokens for name in stage_requests] == [
        (n - 1) // 32 * 32 for n in rows
    ]


def test_another_sound_of_the_same_length_shares_no_prefix(pipeline, model):
    run = driver(model)
    for seed in (1, 2):
        start(run, str(seed), route(pipeline, [ChatMessage("user", [AudioInput(samples(5, seed))])], None)[0])
        run.drain()
    assert run.finish("2").usage.cached_tokens == 0


CALL = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
THINKING = {"template_arguments": {"enable_thinking": True}}


@pytest.mark.parametrize(
    ("answer", "sampling", "chat", "text", "said"),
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
def test_nothing_of_a_stop_string_a_thought_or_a_call_is_spoken(
    pipeline, spec, model, answer, sampling, chat, text, said
):
    hop = route(
        pipeline, [ChatMessage("user", ["Hi"])], thinker={"max_tokens": 99, "logit_bias": {}} | sampling, **chat
    )[0]
    script = iter([*spec.tokens(answer), 0])

    def leaning(_):
        return torch.zeros(1, spec.vocab_size).index_fill_(1, torch.tensor([next(script)]), 50)

    with mock.patch.object(model, "logits", leaning):
        items = (run := alone(model, hop, context=2048)).items("it")
    assert "".join(item.text for item in items if isinstance(item, TextDelta)) == text
    assert spoken(run)[0] == spec.tokens(said)
    assert any(isinstance(item, ToolCallDelta) for item in items) == ("tools" in chat)


@pytest.mark.parametrize(("stop", "said"), [("cd", 1), ("b abcd", 0), (" abcd", 1)])
def test_token_in_which_a_stop_string_begins_is_not_spoken(pipeline, spec, model, stop, said):
    tokens = spec.checkpoint.tokenizer.convert_tokens_to_ids(["Ġaaab", "Ġabcd"])
    script = iter([*tokens, 0])
    hop = route(pipeline, [ChatMessage("user", ["Hi"])], thinker={"stop": (stop,), "logit_bias": {}})[0]
    with mock.patch.object(model, "logits", lambda _: F.one_hot(torch.tensor([next(script)]), spec.vocab_size).float()):
        run = alone(model, hop)
    assert run.tokens("it") == tokens and spoken(run)[0] == tokens[:said]


def test_repetition_penalty_covers_the_answer_and_not_the_prompt(pipeline, spec, model):
    """`x` is in the prompt. It leads `y` by less than the penalty takes, and `y` leads `z` likewise."""
    x, y, z = spec.tokens("xyz")
    logits = torch.zeros(1, spec.vocab_size)
    logits[0, [x, y, z]] = torch.tensor([10.0, 9.9, 9.85])
    sampling = {"repetition_penalty": spec.default_sampling()["repetition_penalty"], "max_tokens": 3, "logit_bias": {}}
    with mock.patch.object(model, "logits", lambda _: logits.clone()):
        assert alone(model, route(pipeline, [ChatMessage("user", ["x"])], None, sampling)[0]).tokens("it") == [x, y, z]


def test_schema_is_kept_in_an_answer_that_is_spoken(pipeline, model):
    schema = {
        "type": "object",
        "properties": {"a": {"type": "boolean"}},
        "required": ["a"],
        "additionalProperties": False,
    }
    hop = route(pipeline, CHATS["audio"], thinker={"max_tokens": 40, "logit_bias": {}}, json_schema=schema)[0]
    text = "".join(item.text for item in alone(model, hop).items("it") if isinstance(item, TextDelta))
    assert hop.sampling.reasoning.state == "none" and list(json.loads(text)) == ["a"]


def test_voice_stands_before_the_callers_instructions_unless_they_hold_a_recording(pipeline, spec):
    def prompt(system, voice):
        rows = route(pipeline, [ChatMessage("system", system), ChatMessage("user", ["Hi"])], voice)[0].updates[0].inputs
        return spec.checkpoint.tokenizer.decode(rows.token_ids).replace("<unk>", "."), rows.media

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


def test_marks_in_a_callers_text_take_no_media_and_too_much_audio_is_refused(spec):
    rows = spec.prompt(
        ChatInput([ChatMessage("user", ["<image><unk></image><|audio_start|><unk>", AudioInput(samples(1))])])
    )
    (media,) = rows.media
    assert rows.token_ids[media.offset - 1 :][:12] == [Token.AUDIO_START, *[Token.SLOT] * 10, Token.AUDIO_END]
    with pytest.raises(InvalidRequestError, match="the audio takes 42000 tokens"):
        spec.prompt(ChatInput([ChatMessage("user", [AudioInput(np.broadcast_to(np.float32(0), 4200 * 16000))])]))
