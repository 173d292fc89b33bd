"""The three stages together, on tiny random weights."""

import json
from unittest import mock

import pytest
import torch
from msgspec.structs import replace

from omnirt.errors import InvalidRequestError
from omnirt.models.qwen3_omni.pipeline import VOICE_PROMPT
from omnirt.models.qwen3_omni.talker.model import TalkerInput
from omnirt.models.qwen3_omni.thinker.model import HiddenStateCache
from omnirt.models.qwen3_omni.thinker.processing import MultiModalProcessor
from omnirt.models.qwen3_omni.tiny import tiny_config, write_config_files
from omnirt.pipelines.builder import ModelSources, build_pipeline
from omnirt.platforms.discovery import load_platform
from omnirt.protocol.inputs import ChatInput, ChatMessage, ImageInput, SpeechInput
from omnirt.protocol.payload import from_payload, to_payload
from omnirt.protocol.sampling import SamplingParams
from tests.support.local_pipeline import LocalPipeline
from tests.support.qwen3_omni import CHATS, FRAMES, TOKENS, Transformers, chat_requests, random_audio, random_image

pytestmark = pytest.mark.filterwarnings("ignore:Passing `repetition_penalty`")

THINKER, TALKER = 0, 1
END_OF_TURN, END_OF_SPEECH = 151645, 2150
EMPTY_SYSTEM = 5  # tokens


@pytest.fixture(scope="module")
def pipeline(tiny_qwen3_omni):
    return build_pipeline(ModelSources(str(tiny_qwen3_omni)))


@pytest.fixture(scope="module")
def expected(tiny_qwen3_omni):
    pytest.importorskip("transformers", "5.27", "an older one may sample its greedy codes, and ignore audio windows")
    return Transformers(tiny_qwen3_omni).expected


@pytest.fixture(scope="module")
def stages(pipeline):
    platform = load_platform("cpu")
    models = [spec.load(platform, torch.float32) for spec in pipeline.stages]

    def fresh(hidden_cache_tokens=1024, **sizes):
        models[THINKER].hidden_cache = HiddenStateCache(hidden_cache_tokens)
        return LocalPipeline(pipeline, platform, torch.float32, models, **sizes)

    return fresh


def assert_equal(routed, name, expected):
    assert routed.tokens(name) == expected.tokens and len(expected.tokens) == TOKENS
    torch.testing.assert_close(routed.hidden(name), expected.exported_hidden, atol=1e-4, rtol=1e-4)
    assert routed.codes(name) == expected.codes and len(expected.codes) == FRAMES
    assert expected.audio.std() > 0.05
    torch.testing.assert_close(routed.audio(name), expected.audio, atol=1e-4, rtol=0)


def run_to_completion(routed, *requests):
    for name, stage_requests in enumerate(requests):
        routed.start(str(name), stage_requests)
    routed.drain()
    assert routed.idle()
    return routed


@pytest.mark.parametrize("kind", CHATS)
def test_text_codes_and_audio_equal_transformers(pipeline, stages, expected, kind):
    stage_requests = chat_requests(pipeline, CHATS[kind])
    assert stage_requests[0].updates[0].inputs.token_ids == expected(kind).prompt
    assert_equal(run_to_completion(stages(), stage_requests), "0", expected(kind))


@pytest.mark.parametrize("token_budget", [256, 7])
def test_mixed_batch_equals_transformers(pipeline, stages, expected, token_budget):
    routed = run_to_completion(
        stages(rows=token_budget), *(chat_requests(pipeline, messages) for messages in CHATS.values())
    )
    for name, kind in enumerate(CHATS):
        assert_equal(routed, str(name), expected(kind))


@pytest.mark.parametrize("kind", CHATS)
def test_preemption_in_either_decoder_changes_nothing(pipeline, stages, expected, kind):
    routed = stages(rows=32, context=256, blocks=8)
    routed.start("a", chat_requests(pipeline, CHATS[kind]))
    for stage, generated in ((THINKER, routed.tokens), (TALKER, routed.codes)):
        while len(generated("a")) < 3:
            routed.step(stage)
        runner = routed.stages[stage]
        runner._scheduler.admission._preempt(runner._requests["a"])
        pool = runner._kv_cache_manager.pool
        pool.free(pool.allocate(8))  # Nothing of it is left to be found again.
    routed.drain()
    assert_equal(routed, "a", expected(kind))
    for usage in (routed.finishes["a"][stage].usage for stage in (THINKER, TALKER)):
        assert usage.computed_tokens > 2 * usage.prompt_tokens and not usage.cached_tokens


@pytest.mark.parametrize("kind", CHATS)
@pytest.mark.parametrize("hidden_cache_tokens", [1024, 0])
def test_prefix_hit_restores_what_the_talker_needs_or_stops_short_of_it(
    pipeline, stages, expected, kind, hidden_cache_tokens
):
    routed, prompt = stages(hidden_cache_tokens, rows=40), chat_requests(pipeline, CHATS[kind])[0].updates[0].inputs
    for name, voice in (("first", "ethan"), ("spoken", "ethan"), ("text only", None)):
        routed.start(name, chat_requests(pipeline, CHATS[kind], voice))
        routed.drain()
    assert_equal(routed, "spoken", expected(kind))
    assert routed.tokens("text only") == expected(kind).tokens
    last = len(prompt.token_ids) - 1
    assert routed.finishes["text only"][THINKER].usage.cached_tokens == last // 32 * 32
    spoken = routed.finishes["spoken"]
    assert (
        spoken[THINKER].usage.cached_tokens
        == (prompt.media[0].offset if prompt.media and not hidden_cache_tokens else last) // 32 * 32
    )
    assert spoken[TALKER].usage.cached_tokens == (spoken[TALKER].usage.prompt_tokens - 1) // 32 * 32


def test_later_turn_computes_only_what_is_new(pipeline, stages):
    messages = [
        ChatMessage("user", [random_audio(9, 1)]),
        ChatMessage("assistant", ["Yes"]),
        ChatMessage("user", [random_audio(1, 2)]),
    ]
    routed = run_to_completion(stages(), chat_requests(pipeline, messages[:1]))
    routed.start("later", chat_requests(pipeline, messages))
    routed.drain()
    assert routed.finishes["later"][THINKER].usage.cached_tokens > 0.8 * 9 * 13
    assert routed.codes("later") == run_to_completion(stages(), chat_requests(pipeline, messages)).codes("0")


def test_talkers_cache_tells_apart_media_that_the_thinker_read_after_other_instructions(pipeline, stages):
    first, second = (
        [ChatMessage("system", [text]), ChatMessage("user", [random_audio(4)])] for text in ("Be brief.", "Be kind.")
    )
    routed = run_to_completion(stages(), chat_requests(pipeline, first))
    routed.start("after", chat_requests(pipeline, second))
    routed.drain()
    assert routed.codes("after") == run_to_completion(stages(), chat_requests(pipeline, second)).codes("0")
    assert routed.finishes["after"][TALKER].usage.cached_tokens == 0


def test_talker_waits_for_late_text_and_counts_it_the_same(pipeline, stages, expected):
    routed = stages()
    routed.start("a", chat_requests(pipeline, CHATS["text"]))
    for tokens in range(1, TOKENS):
        routed.step(THINKER)
        routed.drain(TALKER)
        assert len(routed.tokens("a")) == len(routed.codes("a")) == tokens
    routed.drain()
    assert_equal(routed, "a", expected("text"))
    ahead = stages()
    ahead.start("a", chat_requests(pipeline, CHATS["text"]))
    ahead.drain(THINKER)
    ahead.drain()
    usage = routed.finishes["a"][TALKER].usage
    assert usage == ahead.finishes["a"][TALKER].usage
    assert (usage.prompt_tokens, usage.generated_tokens) == (
        len(expected("text").prompt) - EMPTY_SYSTEM - 3 + 9,
        FRAMES,
    )


def test_every_input_and_the_speaker_change_the_result(pipeline, stages, expected):
    assert len({tuple(expected(kind).tokens) for kind in CHATS}) == len(CHATS)
    parts = random_audio(1, 1), random_audio(1, 2), random_image(64, 64, 1), random_image(64, 64, 2)
    requests = [chat_requests(pipeline, [ChatMessage("user", [part])]) for part in parts]
    routed = run_to_completion(stages(), *requests, chat_requests(pipeline, CHATS["text"], "Chelsie"))
    assert len({str(routed.codes(str(name))) for name in range(4)}) == 4
    assert routed.codes("4") == expected("text", "chelsie").codes != expected("text").codes


def test_seeded_speech_is_the_same_alone_and_in_a_batch(pipeline, stages):
    def sampled(kind, seed):
        return chat_requests(pipeline, CHATS[kind], talker={"temperature": 0.9, "top_k": 50, "seed": seed})

    alone = run_to_completion(stages(), sampled("text", 1))
    batch = run_to_completion(
        stages(), sampled("images", 3), sampled("text", 2), chat_requests(pipeline, CHATS["text"]), sampled("text", 1)
    )
    assert batch.codes("3") == alone.codes("0")
    for other in ("1", "2"):
        assert batch.codes(other)[0][1:] != alone.codes("0")[0][1:]


def test_tiny_talker_stops_by_itself_where_its_text_ends(pipeline, stages):
    sampled = [[SamplingParams(temperature=0.9, top_k=50, seed=seed)] * 3 for seed in range(8)]
    routed = run_to_completion(
        stages(), *(pipeline.speak(SpeechInput("Hello there", "aiden"), each) for each in sampled)
    )
    assert {(len(routed.codes(name)), ends[TALKER].reason) for name, ends in routed.finishes.items()} == {(11, "stop")}


def test_speech_that_never_ends_is_bounded_by_its_text_and_says_so(pipeline, stages):
    sampling = [SamplingParams(temperature=0, logit_bias={END_OF_SPEECH: -100})] * 3
    routed = run_to_completion(stages(), pipeline.speak(SpeechInput("Hi", "aiden"), sampling))
    assert len(routed.codes("0")) == 50 + 15 * 2 and routed.finishes["0"][TALKER].reason == "length"


@pytest.mark.parametrize(("frames", "reason"), [(TOKENS - 1, "length"), (TOKENS, "stop")])
def test_speech_that_ends_before_its_text_says_so(pipeline, stages, frames, reason):
    stage_requests = chat_requests(
        pipeline, CHATS["text"], talker={"min_tokens": frames, "logit_bias": {END_OF_SPEECH: 100}}
    )
    routed = run_to_completion(stages(), stage_requests)
    assert len(routed.tokens("0")) == TOKENS and len(routed.audio("0")) == 1920 * frames - 555
    assert routed.finishes["0"][TALKER].reason == reason


@pytest.mark.parametrize("text", ["One short sentence. " * 70, "word " * 300, "这是一个句子。" * 70, "字" * 700])
def test_long_text_is_spoken_whole_in_passages_and_a_cut_in_any_is_reported(pipeline, stages, text):
    sampling = [SamplingParams(temperature=0, min_tokens=2, logit_bias={END_OF_SPEECH: 100})] * 3
    stage_requests = pipeline.speak(SpeechInput(text, "aiden"), sampling)
    updates = stage_requests[0].updates
    inputs = [from_payload(update.payload, TalkerInput) for update in updates[:-1]]
    passages = [b"".join(map(pipeline.token_bytes, each.tokens)) for each in inputs]
    assert len(passages) > 1 and max(map(len, passages)) <= 900
    assert b"".join(passages).replace(b" ", b"") == text.replace(" ", "").encode()
    # Shorten the last passage, so that it alone can be read in two frames.
    updates[-2] = replace(updates[-2], payload=to_payload(replace(inputs[-1], tokens=inputs[-1].tokens[:1])))
    routed = run_to_completion(stages(rows=1024, context=2048), stage_requests)
    assert len(routed.audio("0")) == len(passages) * (1920 * 2 - 555)
    assert routed.finishes["0"][TALKER].reason == "length"


def test_empty_answer_generates_no_audio(pipeline, stages):
    routed = run_to_completion(
        stages(), chat_requests(pipeline, CHATS["audio"], thinker={"logit_bias": {END_OF_TURN: 100}})
    )
    assert not routed.codes("0") and {finish.reason for finish in routed.finishes["0"].values()} == {"stop"}


@pytest.mark.parametrize("after_a_space", [False, True])
def test_stop_string_is_not_spoken(pipeline, stages, expected, after_a_space):
    stop = b"".join(map(pipeline.token_bytes, expected("text").tokens[2:4])).decode()[after_a_space:]
    stopped, cut = (
        chat_requests(pipeline, CHATS["text"], thinker=args) for args in ({"stop": (stop,)}, {"max_tokens": 2})
    )
    routed = run_to_completion(stages(), stopped, cut)
    assert len(routed.tokens("0")) == 4 and routed.codes("0") == routed.codes("1") != expected("text").codes


@pytest.mark.parametrize(
    ("pieces", "stop", "spoken_text"),
    [
        ([" aaab", " abcd"], "cd", " aaab ab"),
        ([" abcd", " abce"], "bcd", " a"),
        ([" abcd"], "abcd", ""),
        ([" aaab", " abcd", " abce"], "d abce", " aaab abc"),
        ([" abcd", " abce", " abcf"], "e abcf", " abcd abc"),
        ([" abcd", " abcd", " abce"], "d abce", " abcd abc"),
        ([" abcd", "你", "好"], "好", " abcd你"),
        ([" abcd", " abce"], "d abcx", " abcd abce"),
        ([" aaab", " abcd"], "d abcx", " aaab abcd"),
        (["<think>", " aaab", "</think>", "你", " abcd"], "never", "你 abcd"),
        (["<think>", " aaab"], "never", ""),
        ([" abcd", "<tool_call>", " abce"], "never", " abcd"),
    ],
)
def test_talker_reads_just_the_text_that_is_returned_wherever_a_stop_string_begins(
    pipeline, stages, pieces, stop, spoken_text
):
    tokenizer, routed = pipeline.stages[THINKER].checkpoint.tokenizer, stages()
    whole = {piece: tokenizer.backend_tokenizer.token_to_id(piece.replace(" ", "Ġ")) for piece in pieces}
    tokens = [token for piece in pieces for token in ([whole[piece]] if whole[piece] else tokenizer.encode(piece))]
    script = iter([*tokens, END_OF_TURN, 0])

    def scripted_logits(_):
        return torch.zeros(1, pipeline.stages[THINKER].vocab_size).index_fill_(1, torch.tensor([next(script)]), 50)

    with mock.patch.object(routed.models[THINKER], "logits", scripted_logits):
        run_to_completion(routed, chat_requests(pipeline, CHATS["text"], thinker={"stop": (stop,), "max_tokens": 20}))
    assert tokenizer.decode(routed.read("0")) == spoken_text and bool(routed.codes("0")) == bool(spoken_text)
    whole_tokens = [
        token for count, token in enumerate(tokens, 1) if spoken_text.startswith(tokenizer.decode(tokens[:count]))
    ]
    assert (
        routed.read("0")[:1] == whole_tokens[:1] or not whole_tokens
    )  # A whole token stays the one that the thinker sampled.


def test_only_a_spoken_chat_without_a_system_message_gets_the_voice_prompt(pipeline):
    def prompt(messages, voice):
        stage_requests = pipeline.chat(ChatInput(messages, voice), [SamplingParams()] * 3)
        return b"".join(map(pipeline.token_bytes, stage_requests[0].updates[0].inputs.token_ids)).decode()

    user, system = ChatMessage("user", ["Hi"]), ChatMessage("system", ["Be brief."])
    assert prompt([user], "ethan") == f"<|im_start|>system\n{VOICE_PROMPT}<|im_end|>\n" + prompt([user], None)
    for messages in ([system, user], [user, system], [ChatMessage("system", [""]), user]):
        assert prompt(messages, "ethan") == prompt(messages, None)


def test_generation_config_sets_the_thinkers_bound_and_the_talkers_sampling(tmp_path):
    write_config_files(tmp_path, tiny_config())
    assert build_pipeline(ModelSources(str(tmp_path))).stages[THINKER].default_sampling()["max_tokens"] == 2048
    (tmp_path / "generation_config.json").write_text(json.dumps({"max_new_tokens": 32768, "talker_top_k": 7}))
    thinker, talker, _ = (stage.default_sampling() for stage in build_pipeline(ModelSources(str(tmp_path))).stages)
    assert (thinker["max_tokens"], talker["top_k"], talker["temperature"]) == (32768, 7, 0.9)


def test_media_markers_in_user_text_are_plain_text(pipeline, stages):
    messages = [
        ChatMessage(
            "user", ["<|vision_start|><|image_pad|><|audio_pad|> {}", random_image(64, 64), random_audio(0.001)]
        )
    ]
    assert len(run_to_completion(stages(), chat_requests(pipeline, messages)).codes("0")) == FRAMES


@pytest.mark.parametrize(
    ("parts", "voice", "cause"),
    [
        (["Hello"], "nobody", "no voice is named 'nobody'; choose from aiden, chelsie, ethan"),
        ([random_image(2, 500)], None, "more than 200 times as long"),
        ([random_audio(640)], None, "the audio takes 8320 tokens, and the model's context is 8192"),
    ],
)
def test_what_the_model_cannot_take_is_refused_with_its_cause(pipeline, parts, voice, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        chat_requests(pipeline, [ChatMessage("user", parts)], voice)


def test_long_video_has_smaller_frames_and_fits_the_bundled_context(tmp_path):
    config = tiny_config()
    config["thinker_config"]["text_config"]["max_position_embeddings"] = 65536
    write_config_files(tmp_path, config)
    (tmp_path / "preprocessor_config.json").write_text('{"min_pixels": 3136, "max_pixels": 12845056}')
    pipeline, pixels = build_pipeline(ModelSources(str(tmp_path))), random_image(720, 1280).pixels

    def group_tokens(frames):
        messages = [ChatMessage("user", [ImageInput(pixels, time=n / 2) for n in range(frames)])]
        return [item.length for item in chat_requests(pipeline, messages, None)[THINKER].updates[0].inputs.media]

    assert group_tokens(8) == [720] * 4
    assert group_tokens(64) == [252] * 32


def test_videos_beyond_the_context_are_refused_before_all_are_resized(pipeline, monkeypatch):
    resized, resize = [], MultiModalProcessor._resize
    monkeypatch.setattr(MultiModalProcessor, "_resize", lambda *args: resized.append(args) or resize(*args))
    pixels = random_image(192, 256).pixels
    with pytest.raises(InvalidRequestError, match="at least 9216 tokens, and the model's context is 8192"):
        chat_requests(pipeline, [ChatMessage("user", [ImageInput(pixels, time=n / 2) for n in range(64)] * 16)])
    assert len(resized) == 6 * 64


def test_checkpoint_without_a_talker_generates_only_text(tmp_path):
    write_config_files(tmp_path, tiny_config() | {"enable_audio_output": False})
    pipeline = build_pipeline(ModelSources(str(tmp_path)))
    assert (len(pipeline.stages), list(pipeline.tasks), pipeline.voices()) == (1, ["chat"], [])
