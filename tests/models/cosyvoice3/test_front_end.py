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
from omnirt.models.common.token2wav.front_end import FrontEnd
from omnirt.models.cosyvoice3.config import read_config
from omnirt.models.cosyvoice3.markers import ADDED
from omnirt.models.cosyvoice3.script import Script
from omnirt.pipelines.registry import Sources, open_pipeline
from omnirt.platforms.discovery import load_platform
from omnirt.protocol.inputs import ChatInput, ChatMessage, SpeechInput
from omnirt.protocol.stage import SamplingParams, TextDelta
from tests.support.cosyvoice3_cloning import recording, utterance
from tests.support.paths import DATA, SHARED

NETWORKS = ["speech_tokenizer_v3.onnx", "campplus.onnx"]
FRAME = "You are a helpful assistant.<|endofprompt|>"


@pytest.fixture(scope="module")
def pipeline(tiny_cosyvoice3):
    return open_pipeline(Sources(str(tiny_cosyvoice3)))


@pytest.fixture(scope="module")
def script(pipeline):
    return pipeline.stages[0].script


def test_spectrograms_equal_those_of_librosa_and_kaldi(tiny_cosyvoice3):
    # A chirp with a silence in it, and what librosa 0.11 and kaldi-native-fbank made of it.
    theirs = load_file(DATA / "cosyvoice3/features.safetensors")
    samples, config = theirs["samples"], read_config(Checkpoint(str(tiny_cosyvoice3))).feat_extractor
    np.testing.assert_allclose(features.whisper_mel(samples), theirs["whisper"], rtol=0, atol=1e-5)
    np.testing.assert_allclose(features.prompt_mel(samples, config), theirs["mel"], rtol=0, atol=1e-5)
    np.testing.assert_allclose(features.kaldi_fbank(samples), theirs["fbank"], rtol=0, atol=1e-3)


@pytest.mark.parametrize(("seconds", "tokens"), [(1, 25), (1.03, 25), (1.07, 26), (30, 750)])
def test_voice_has_two_mel_frames_for_each_token(tiny_cosyvoice3, seconds, tokens):
    mel = read_config(Checkpoint(str(tiny_cosyvoice3))).feat_extractor
    voice = FrontEnd(mel, *(tiny_cosyvoice3 / name for name in NETWORKS), 1)(recording(0, seconds)).cut(2)
    assert (voice.tokens.shape, voice.mel.shape, voice.speaker.shape) == ((tokens,), (2 * tokens, 80), (192,))
    assert voice.tokens.dtype == torch.int64 and 0 <= voice.tokens.min() < voice.tokens.max() < 6561


def test_cache_drops_the_least_recently_used_voice_unless_a_request_holds_it():
    cache = voices.Voices(lambda samples: voices.Voice(*[torch.tensor(samples)] * 3))
    given = [voices.recording(np.float32([n])) for n in range(voices.CACHED_VOICES + 2)]
    held = cache.add(given[0])
    for each in given[1:]:
        cache.add(each)
        cache.find(given[1]["voice"])
    assert cache.find(given[2]["voice"]) is None
    assert cache.find(given[1]["voice"]).tokens == 1 and cache.find(given[0]["voice"]) is held


def test_equal_recordings_at_once_are_analysed_once_and_hold_up_no_lookup():
    analysed, begun, go_on = [], threading.Event(), threading.Event()

    def analyse(samples):
        analysed.append(samples)
        begun.set()
        assert go_on.wait(60)
        return voices.Voice(*[torch.tensor(samples)] * 3)

    cache, given = voices.Voices(analyse), voices.recording(recording(0))
    with ThreadPoolExecutor(4) as pool:
        results = [pool.submit(cache.add, given) for _ in range(4)]
        assert begun.wait(60) and cache.find(given["voice"]) is None
        go_on.set()
    assert len(analysed) == len({result.result() for result in results}) == 1


def test_added_tokens_have_the_makers_order(tiny_cosyvoice3):
    if not (path := SHARED / "models/cosyvoice3/added-tokens.json").exists():
        pytest.skip("the list of the makers' tokens is not here")
    tokenizer = Checkpoint(str(tiny_cosyvoice3)).tokenizer_in("CosyVoice-BlankEN/").backend_tokenizer
    Script(tokenizer)
    ids = tokenizer.encode("".join(theirs := json.loads(path.read_bytes()))).ids
    assert list(theirs) == ADDED and [each - ids[0] + 151643 for each in ids] == list(theirs.values())


@pytest.mark.parametrize(
    ("text", "spoken"),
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
        (f"\ufeff{FRAME}[breath]Hello.", "[breath]Hello."),
    ],
)
def test_markup_goes_and_the_models_own_tags_stay(script, text, spoken):
    assert script.whole(text) == [spoken]


@settings(max_examples=40, deadline=None)
@given(
    st.lists(st.sampled_from(["Word ", "bc", "3", ". ", ", ", "\n", "。", "好" * 9, "[sigh]", "x" * 70]), max_size=80)
)
def test_pieces_are_short_and_hold_every_letter_and_tag(script, parts):
    pieces = script.whole(text := "".join(parts), normalize=False)
    assert list(filter(str.isalnum, "".join(pieces))) == list(filter(str.isalnum, text))
    assert sum(piece.count("[sigh]") for piece in pieces) == parts.count("[sigh]")
    assert all(len(script.encode(piece)) <= 101 for piece in pieces)


def test_pieces_end_with_sentences_where_they_can(script):
    sentence = "The rain, they say, stays in the plain."
    assert script.whole(" ".join([sentence] * 4 + ["Yes."])) == [
        f"{sentence} {sentence}",
        f"{sentence} {sentence} Yes.",
    ]


def test_transcript_chat_and_pronunciations_are_written_out_unless_that_is_turned_off(tiny_model, tiny_cosyvoice3):
    sources = Sources(str(tiny_cosyvoice3), llm=str(tiny_model), pronunciations={"ada": "[EY1][D][AH0]"})
    pipeline, sampling = open_pipeline(sources), [SamplingParams()] * 3
    for normalize, price in ((True, "five dollars"), (False, "$5")):
        chat = ChatInput([ChatMessage("user", ["Hi"])], utterance("", 0, "It is $5.").voice, normalize=normalize)
        edge = pipeline.stages[1].input_processor(pipeline.chat(chat, sampling)[1].processor_options)
        ((piece),) = [update.payload for update in [*edge.push([TextDelta("Ada has $5.", 0)]), *edge.end()]]
        assert (piece["text"], piece["text_end"]) == (f"[EY1][D][AH0] has {price}.", 11)
        transcript = pipeline.stages[1].script.encode(f"It is {price}.")
        assert piece["prompt"][-len(transcript) :] == transcript


def test_chat_is_spoken_a_sentence_at_a_time(pipeline):
    edge, text = (
        pipeline.stages[0].input_processor({"voice": "v", "normalize": True}),
        "Well then, my friend, [sigh] **no**.<|im_end|> Go",
    )
    updates = [update for character in text + " on" for update in edge.push([TextDelta(character, 0)])]
    assert [update.payload for update in [*updates, *edge.end()]] == [
        {"voice": "v", "text": "Well then, my friend, [sigh] no. Go on.", "text_end": len(text) + 3}
    ]
    assert [update.payload["text"] for update in edge.push([TextDelta("One, as it were. Two! Thr", 0)])] == [
        "One, as it were.",
        "Two!",
    ]


@pytest.mark.parametrize(
    ("framed", "plain"),
    [
        (("Hi.", 0, f"{FRAME}Yes."), ("Hi.", 0, "Yes.")),
        (("Hi.", 0, None, "You are a helpful assistant. Be slow.<|endofprompt|>"), ("Hi.", 0, None, "Be slow.")),
        (("Hi.", 0, "Yes.", " "), ("Hi.", 0, "Yes.")),
        (("Hi.", 0, " "), ("Hi.", 0)),
    ],
)
def test_makers_frame_or_a_blank_changes_nothing(pipeline, framed, plain):
    assert len({repr(pipeline.speak(utterance(*said), [SamplingParams()] * 2)) for said in (framed, plain)}) == 1


@pytest.mark.parametrize("marker", [token for token in ADDED if token.startswith("<|")])
def test_marker_is_plain_text_and_a_tag_is_one_token(pipeline, script, marker):
    def prompt(*said):
        as_written = replace(utterance("Hi.", 0, *said), normalize=False)
        return pipeline.speak(as_written, [SamplingParams()] * 2)[0].updates[0].payload["prompt"]

    qwen = pipeline.stages[0].checkpoint.tokenizer_in("CosyVoice-BlankEN/")
    text, letters = f"1{marker}[breath]", qwen.encode(marker, split_special_tokens=True)
    (one,), (breath,) = script.encode("1"), script.encode("[breath]")
    assert script.encode(text) == [one, *letters, breath]
    assert prompt(text) == [*prompt("1"), *letters, breath]
    assert prompt(None, text) == [*prompt(None, "1")[:-1], *letters, breath, prompt(None, "1")[-1]]
    assert "".join(filter(str.isalpha, marker)) in "".join(script.whole(text)).replace(" ", "")


@pytest.mark.parametrize(
    ("said", "message"),
    [
        (utterance("Hi.", 0, "1" * 513), "ref_text: it may have at most 512 tokens"),
        (utterance("Hi.", 0, None, "1" * 10**6), "instructions: it may have at most 512 tokens"),
        (SpeechInput("Hi.", "alloy"), "voice: no voice is named 'alloy'.*/v1/audio/voices.*ref_audio"),
    ],
)
def test_refusal_names_its_field(pipeline, said, message):
    with pytest.raises(InvalidRequestError, match=message):
        pipeline.speak(said, [SamplingParams()] * 2)


def test_speaker_is_the_last_two_stages_of_a_cascade(tiny_model, tiny_cosyvoice3):
    sources = {"model": str(tiny_cosyvoice3), "llm": str(tiny_model), "voice": "stored"}
    cascade = open_pipeline(Sources(**sources))
    assert [stage.name for stage in cascade.stages] == ["llm", "talker", "code2wav"]
    assert (cascade.tasks, cascade.voices(), cascade.reference_rate) == ({"chat": 0, "speech": 1}, [], 24000)
    with pytest.raises(ConfigError, match=r"stage 2 \(code2wav\) has engine: vllm"):
        open_pipeline(Sources(**sources, vllm={2: {}}))
    with pytest.raises(ConfigError, match="belongs under --tts"):
        open_pipeline(Sources(llm=str(tiny_cosyvoice3)))


@pytest.mark.parametrize("name", [*NETWORKS, "llm.pt", "CosyVoice-BlankEN/vocab.json"])
def test_damaged_or_missing_file_is_named(tiny_cosyvoice3, tmp_path, name):
    folder = shutil.copytree(tiny_cosyvoice3, tmp_path / "copy")
    (folder / name).write_bytes((folder / name).read_bytes()[:200])
    for _ in ("damaged", "missing"):
        with pytest.raises(ConfigError, match="tokenizer" if "vocab" in name else name):
            open_pipeline(Sources(str(folder))).stages[0].load(load_platform("cpu"), torch.float32)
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
    pipeline = open_pipeline(Sources("makers/cosyvoice3"))
    make_plan(pipeline, load_deployment(None), None)
    assert fetched - {"config.json"} == {"cosyvoice3.yaml", "CosyVoice-BlankEN/config.json"}
    for stage in pipeline.stages:
        stage.download()
    assert fetched - {"config.json"} == needed
