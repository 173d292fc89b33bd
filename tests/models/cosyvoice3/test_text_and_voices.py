import json
import shutil
import threading
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import huggingface_hub as hub
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

from omnirt.config.loader import load_deployment
from omnirt.engine.planning.memory import make_plan
from omnirt.errors import ConfigError, InvalidRequestError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.common.token2wav import features, voices
from omnirt.models.common.token2wav.features import VoiceEncoder
from omnirt.models.cosyvoice3.config import read_config
from omnirt.models.cosyvoice3.payloads import SentenceOptions, TalkerInput
from omnirt.models.cosyvoice3.talker.text import ADDED_TOKENS, TextFrontend
from omnirt.pipelines.builder import ModelSources, build_pipeline
from omnirt.platforms.discovery import load_platform
from omnirt.protocol.inputs import ChatInput, ChatMessage, SpeechInput
from omnirt.protocol.outputs import TextDelta
from omnirt.protocol.payload import to_payload
from omnirt.protocol.sampling import SamplingParams
from tests.support.cosyvoice3_cloning import recording, utterance
from tests.support.paths import DATA, SHARED

NETWORKS = ["speech_tokenizer_v3.onnx", "campplus.onnx"]
TEMPLATE = "You are a helpful assistant.<|endofprompt|>"


@pytest.fixture(scope="module")
def pipeline(tiny_cosyvoice3):
    return build_pipeline(ModelSources(str(tiny_cosyvoice3)))


@pytest.fixture(scope="module")
def text_frontend(pipeline):
    return pipeline.stages[0].text_frontend


def test_spectrograms_equal_those_of_librosa_and_kaldi(tiny_cosyvoice3):
    # A chirp with a silence in it, and what librosa 0.11 and kaldi-native-fbank made of it.
    expected = load_file(DATA / "cosyvoice3/features.safetensors")
    samples, config = expected["samples"], read_config(Checkpoint(str(tiny_cosyvoice3))).feat_extractor
    np.testing.assert_allclose(features.whisper_mel(samples), expected["whisper"], rtol=0, atol=1e-5)
    np.testing.assert_allclose(features.prompt_mel(samples, config), expected["mel"], rtol=0, atol=1e-5)
    np.testing.assert_allclose(features.kaldi_fbank(samples), expected["fbank"], rtol=0, atol=1e-3)


@pytest.mark.parametrize(("seconds", "tokens"), [(1, 25), (1.03, 25), (1.07, 26), (30, 750)])
def test_voice_has_two_mel_frames_for_each_token(tiny_cosyvoice3, seconds, tokens):
    mel = read_config(Checkpoint(str(tiny_cosyvoice3))).feat_extractor
    voice = VoiceEncoder(mel, *(tiny_cosyvoice3 / name for name in NETWORKS), 1)(recording(0, seconds)).trim(2)
    assert (voice.tokens.shape, voice.mel.shape, voice.speaker.shape) == ((tokens,), (2 * tokens, 80), (192,))
    assert voice.tokens.dtype == torch.int64 and 0 <= voice.tokens.min() < voice.tokens.max() < 6561


def test_cache_drops_the_least_recently_used_voice_unless_a_request_holds_it():
    cache = voices.VoiceCache(lambda samples: voices.VoiceFeatures(*[torch.tensor(samples)] * 3))
    recordings = [voices.VoiceRecording.from_samples(np.float32([n])) for n in range(voices.CACHED_VOICES + 2)]
    held = cache.add(recordings[0])
    for each in recordings[1:]:
        cache.add(each)
        cache.find(recordings[1].key)
    assert cache.find(recordings[2].key) is None
    assert cache.find(recordings[1].key).tokens == 1 and cache.find(recordings[0].key) is held


def test_equal_recordings_at_once_are_encoded_once_and_hold_up_no_lookup():
    encoded, started, release = [], threading.Event(), threading.Event()

    def encode(samples):
        encoded.append(samples)
        started.set()
        assert release.wait(60)
        return voices.VoiceFeatures(*[torch.tensor(samples)] * 3)

    cache, recordings = voices.VoiceCache(encode), voices.VoiceRecording.from_samples(recording(0))
    with ThreadPoolExecutor(4) as pool:
        results = [pool.submit(cache.add, recordings) for _ in range(4)]
        assert started.wait(60) and cache.find(recordings.key) is None
        release.set()
    assert len(encoded) == len({result.result() for result in results}) == 1


def test_added_tokens_have_the_published_order(tiny_cosyvoice3):
    if not (path := SHARED / "models/cosyvoice3/added-tokens.json").exists():
        pytest.skip("the list of the makers' tokens is not here")
    tokenizer = Checkpoint(str(tiny_cosyvoice3)).tokenizer_in("CosyVoice-BlankEN/").backend_tokenizer
    TextFrontend(tokenizer)
    ids = tokenizer.encode("".join(expected := json.loads(path.read_bytes()))).ids
    assert list(expected) == ADDED_TOKENS and [each - ids[0] + 151643 for each in ids] == list(expected.values())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("It costs 3.50 euros. Ask Dr. Lee", "It costs three point five zero euros. Ask Doctor Lee."),
        (
            "[AH0] It costs $24.50 [breath] at 9:00.",
            "[AH0] It costs twenty-four dollars and fifty cents [breath] at nine o'clock.",
        ),
        ("票价¥24.50[breath]，9:00开门。", "票价二十四元五角[breath]，九点开门。"),
        (
            "Das kostet 24,50 € am 3. Mai. 14:30.",
            "Das kostet vierundzwanzig Euro fünfzig am dritten Mai. vierzehn Uhr dreißig.",
        ),
        ("Mr. Müller is in Los Angeles at 9:00.", "Mister Müller is in Los Angeles at nine o'clock."),
        ("Il coûte 2 €. Cuesta 2 € hoy.", "Il coûte deux euros. Cuesta dos euros hoy."),
        ("# Title\r\n- **one** [laughter] <strong>two</strong>", "Title. one [laughter] <strong>two</strong>"),
        ("See [a](https://example.org) page.", "See a page."),
        (unicodedata.normalize("NFD", "报道[j][ǐ]予好评。很好"), "报道[j][ǐ]予好评。很好。"),
        ("One\U0010f000two.", "One two."),
        (f"\ufeff{TEMPLATE}[breath]Hello.", "[breath]Hello."),
    ],
)
def test_markup_goes_and_the_models_own_tags_stay(text_frontend, text, expected):
    assert text_frontend.split(text) == [expected]


@settings(max_examples=40, deadline=None)
@given(
    st.lists(st.sampled_from(["Word ", "bc", "3", ". ", ", ", "\n", "。", "好" * 9, "[sigh]", "x" * 70]), max_size=80)
)
def test_pieces_are_short_and_hold_every_letter_and_tag(text_frontend, parts):
    pieces = text_frontend.split(text := "".join(parts), normalize=False)
    assert list(filter(str.isalnum, "".join(pieces))) == list(filter(str.isalnum, text))
    assert sum(piece.count("[sigh]") for piece in pieces) == parts.count("[sigh]")
    assert all(len(text_frontend.encode(piece)) <= 101 for piece in pieces)


def test_pieces_end_with_sentences_where_they_can(text_frontend):
    sentence = "The rain, they say, stays in the plain."
    assert text_frontend.split(" ".join([sentence] * 4 + ["Yes."])) == [
        f"{sentence} {sentence}",
        f"{sentence} {sentence} Yes.",
    ]


def test_transcript_chat_and_pronunciations_are_written_out_unless_that_is_turned_off(tiny_model, tiny_cosyvoice3):
    sources = ModelSources(str(tiny_cosyvoice3), llm=str(tiny_model), pronunciations={"ada": "[EY1][D][AH0]"})
    pipeline, sampling = build_pipeline(sources), [SamplingParams()] * 3
    for normalize, price in ((True, "five dollars"), (False, "$5")):
        chat = ChatInput([ChatMessage("user", ["Hi"])], utterance("", 0, "It is $5.").voice, normalize=normalize)
        processor = pipeline.stages[1].input_processor(pipeline.chat(chat, sampling)[1].processor_options)
        (piece,) = [update.payload for update in [*processor.push([TextDelta("Ada has $5.", 0)]), *processor.end()]]
        assert (piece["text"], piece["text_end"]) == (f"[EY1][D][AH0] has {price}.", 11)
        transcript = pipeline.stages[1].text_frontend.encode(f"It is {price}.")
        assert piece["prompt"][-len(transcript) :] == transcript


def test_chat_is_spoken_a_sentence_at_a_time(pipeline):
    processor = pipeline.stages[0].input_processor(to_payload(SentenceOptions(TalkerInput(voice="v"), normalize=True)))
    text = "Well then, my friend, [sigh] **no**.<|im_end|> Go"
    updates = [update for character in text + " on" for update in processor.push([TextDelta(character, 0)])]
    assert [update.payload for update in [*updates, *processor.end()]] == [
        to_payload(TalkerInput("Well then, my friend, [sigh] no. Go on.", "v", text_end=len(text) + 3))
    ]
    assert [update.payload["text"] for update in processor.push([TextDelta("One, as it were. Two! Thr", 0)])] == [
        "One, as it were.",
        "Two!",
    ]


@pytest.mark.parametrize(
    ("templated", "plain"),
    [
        (("Hi.", 0, f"{TEMPLATE}Yes."), ("Hi.", 0, "Yes.")),
        (("Hi.", 0, None, "You are a helpful assistant. Be slow.<|endofprompt|>"), ("Hi.", 0, None, "Be slow.")),
        (("Hi.", 0, "Yes.", " "), ("Hi.", 0, "Yes.")),
        (("Hi.", 0, " "), ("Hi.", 0)),
    ],
)
def test_example_template_or_a_blank_changes_nothing(pipeline, templated, plain):
    assert len({repr(pipeline.speak(utterance(*speech), [SamplingParams()] * 2)) for speech in (templated, plain)}) == 1


@pytest.mark.parametrize("marker", [token for token in ADDED_TOKENS if token.startswith("<|")])
def test_control_token_is_plain_text_and_a_tag_is_one_token(pipeline, text_frontend, marker):
    def prompt(*speech):
        as_written = replace(utterance("Hi.", 0, *speech), normalize=False)
        return pipeline.speak(as_written, [SamplingParams()] * 2)[0].updates[0].payload["prompt"]

    qwen = pipeline.stages[0].checkpoint.tokenizer_in("CosyVoice-BlankEN/")
    text, letters = f"1{marker}[breath]", qwen.encode(marker, split_special_tokens=True)
    (one,), (breath,) = text_frontend.encode("1"), text_frontend.encode("[breath]")
    assert text_frontend.encode(text) == [one, *letters, breath]
    assert prompt(text) == [*prompt("1"), *letters, breath]
    assert prompt(None, text) == [*prompt(None, "1")[:-1], *letters, breath, prompt(None, "1")[-1]]
    assert "".join(filter(str.isalpha, marker)) in "".join(text_frontend.split(text)).replace(" ", "")


@pytest.mark.parametrize(
    ("speech", "message"),
    [
        (utterance("Hi.", 0, "1" * 513), "ref_text: it may have at most 512 tokens"),
        (utterance("Hi.", 0, None, "1" * 10**6), "instructions: it may have at most 512 tokens"),
        (SpeechInput("Hi.", "alloy"), "voice: no voice is named 'alloy'.*/v1/audio/voices.*ref_audio"),
    ],
)
def test_refusal_names_its_field(pipeline, speech, message):
    with pytest.raises(InvalidRequestError, match=message):
        pipeline.speak(speech, [SamplingParams()] * 2)


def test_tts_is_the_last_two_stages_of_a_cascade(tiny_model, tiny_cosyvoice3):
    sources = {"model": str(tiny_cosyvoice3), "llm": str(tiny_model), "voice": "stored"}
    cascade = build_pipeline(ModelSources(**sources))
    assert [stage.name for stage in cascade.stages] == ["llm", "talker", "code2wav"]
    assert (cascade.tasks, cascade.voices(), cascade.reference_sample_rate) == ({"chat": 0, "speech": 1}, [], 24000)
    with pytest.raises(ConfigError, match=r"stage 2 \(code2wav\) has engine: vllm"):
        build_pipeline(ModelSources(**sources, vllm={2: {}}))
    with pytest.raises(ConfigError, match="belongs under --tts"):
        build_pipeline(ModelSources(llm=str(tiny_cosyvoice3)))


@pytest.mark.parametrize("name", [*NETWORKS, "llm.pt", "CosyVoice-BlankEN/vocab.json"])
def test_damaged_or_missing_file_is_named(tiny_cosyvoice3, tmp_path, name):
    folder = shutil.copytree(tiny_cosyvoice3, tmp_path / "copy")
    (folder / name).write_bytes((folder / name).read_bytes()[:200])
    for _ in ("damaged", "missing"):
        with pytest.raises(ConfigError, match="tokenizer" if "vocab" in name else name):
            build_pipeline(ModelSources(str(folder))).stages[0].load(load_platform("cpu"), torch.float32)
        (folder / name).unlink(missing_ok=True)


@pytest.mark.parametrize("empty_config", [False, True])
def test_only_needed_files_come_from_the_hub_and_no_weights_for_a_plan(
    tiny_cosyvoice3, tmp_path, monkeypatch, empty_config
):
    folder, fetched = shutil.copytree(tiny_cosyvoice3, tmp_path / "commit"), set()
    needed = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    for name in ["llm.rl.pt", "CosyVoice-BlankEN/model.safetensors", *["config.json"] * empty_config]:
        (folder / name).write_text("{}")

    def download(source, name, revision):
        if not (folder / name).exists():
            raise hub.errors.EntryNotFoundError(name)
        fetched.add(name)
        return str(folder / name)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda _, n, revision: str(folder / n) if n in fetched else None)
    pipeline = build_pipeline(ModelSources("makers/cosyvoice3"))
    make_plan(pipeline, load_deployment(None), None)
    assert fetched - {"config.json"} == {"cosyvoice3.yaml", "CosyVoice-BlankEN/config.json"}
    for stage in pipeline.stages:
        stage.download()
    assert fetched - {"config.json"} == needed
