import json

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

from omnirt.core.scheduler import SchedulerConfig
from omnirt.errors import ConfigError, InvalidRequestError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.piper import upsampler
from omnirt.models.piper.model import MAX_CACHED_VOICES, PiperModel
from omnirt.models.piper.voice import PiperSynthesizer
from omnirt.pipelines.builder import ModelSources, build_pipeline
from omnirt.pipelines.speech_input import SpeechInputProcessor
from omnirt.platforms.discovery import load_platform
from omnirt.protocol.inputs import SpeechInput
from omnirt.protocol.sampling import SamplingParams
from omnirt.protocol.stage import EndInput, ReplacePrompt, Snapshot
from omnirt.server.realtime.conversation import AudioAlignment
from omnirt.testing.driver import StageDriver
from tests.support.server import JOHN, PIPER

TEXT = "A quiet word, if I may."


@pytest.fixture
def folder(tmp_path):
    """One voice, with its noise turned off."""
    voices, name = Checkpoint(PIPER), f"en/en_US/john/medium/{JOHN}.onnx"
    config = voices.json(f"{name}.json") | {"inference": {"noise_scale": 0, "noise_w": 0, "length_scale": 1}}
    (tmp_path / "mine.onnx").symlink_to(voices.file(name))
    (tmp_path / "mine.onnx.json").write_text(json.dumps(config), encoding="utf-8")
    return tmp_path


def test_rewritten_graph_equals_pipers_own_without_noise(folder, monkeypatch):
    from piper import PiperVoice, SynthesisConfig

    (reference,) = PiperVoice.load(folder / "mine.onnx").synthesize(TEXT, SynthesisConfig(normalize_audio=False))
    voice = PiperSynthesizer(folder / "mine.onnx", "en", 2)
    ((whole, _),) = filter(None, voice.synthesize(TEXT, [0]))
    np.testing.assert_allclose(whole, reference.audio_float_array, atol=1e-4)
    monkeypatch.setattr(upsampler, "_WINDOW_FRAMES", 30)
    assert voice._upsampler.receptive_field < 12
    np.testing.assert_allclose(
        np.concatenate([samples for samples, _ in filter(None, voice.synthesize(TEXT, [0]))]), whole, atol=1e-5
    )


def test_folder_is_served_and_a_damaged_voice_is_reported(folder):
    (folder / "torn.onnx").write_bytes(b"half a file")
    (folder / "torn.onnx.json").write_bytes((folder / "mine.onnx.json").read_bytes())
    pipeline = build_pipeline(ModelSources(str(folder)))
    assert pipeline.voices() == ["mine", "torn"] and pipeline.find_voice("Alloy") == "mine"
    assert build_pipeline(ModelSources(str(folder), voice="TORN")).voices() == ["torn", "mine"]
    model = pipeline.stages[0].load(load_platform("cpu"), torch.float32)
    with pytest.raises(ConfigError, match=r"torn\.onnx is not a usable Piper voice"):
        model.prepare({"voice": "torn"})
    (folder / "torn.onnx").unlink()
    with pytest.raises(InvalidRequestError, match="voice: torn could not be fetched"):
        model.prepare({"voice": "torn"})


def test_least_recently_used_voice_is_unloaded_unless_a_request_holds_it():
    model, names = PiperModel(type("Loaded", (str,), {})), [{"voice": str(n)} for n in range(MAX_CACHED_VOICES + 2)]
    in_use = model.prepare(names[0])
    for name in names[1:]:
        model.prepare(name)
    assert model.get_prepared(names[1]) is None
    assert model.get_prepared(names[0]) is in_use


def test_empty_snapshot_and_replaced_prompt_replay_nothing(folder):
    cpu = load_platform("cpu")
    model = build_pipeline(ModelSources(str(folder))).stages[0].load(cpu, torch.float32)
    stage = StageDriver(model, cpu, SchedulerConfig(1, 1), torch.float32)
    stage.submit("a", Snapshot({"voice": "mine", "text": "Hello"}), Snapshot())
    stage.drain()
    stage.update("a", Snapshot({"voice": "mine", "text": "Stale"}), ReplacePrompt(), EndInput())
    stage.drain()
    assert (len(stage.chunks("a")), stage.finish("a").reason) == (1, "stop")


def test_long_clause_yields_to_a_new_request_and_reports_its_text_position(folder):
    cpu, text = load_platform("cpu"), "The tide comes in over the flats and the birds go up before it. " * 3
    model = build_pipeline(ModelSources(str(folder))).stages[0].load(cpu, torch.float32)
    stage = StageDriver(model, cpu, SchedulerConfig(1, 1), torch.float32)
    stage.submit("long", Snapshot({"voice": "mine", "text": text, "text_end": 500}), EndInput())
    stage.step(3)
    assert not stage.chunks("long")  # No step does a whole sentence.
    stage.submit("new", Snapshot({"voice": "mine", "text": "Hello"}), EndInput())
    while not stage.chunks("new"):
        stage.step()
    assert len(stage.chunks("long")) == 1
    stage.drain()
    text_ends = [item.text_end for item in stage.items("long")]
    assert (
        len(text_ends) >= 3
        and text_ends == sorted(set(text_ends))
        and text_ends[0] > 500 - len(text)
        and text_ends[-1] == 500
    )
    whole = np.concatenate(
        [samples for samples, _ in filter(None, PiperSynthesizer(folder / "mine.onnx", "en", 2).synthesize(text, [0]))]
    )
    np.testing.assert_allclose(np.concatenate(stage.chunks("long")), whole, atol=1e-5)


def test_text_positions_never_decrease_where_more_is_spoken_than_was_written(folder):
    cpu = load_platform("cpu")
    model = build_pipeline(ModelSources(str(folder))).stages[0].load(cpu, torch.float32)
    stage = StageDriver(model, cpu, SchedulerConfig(1, 1), torch.float32)
    stage.submit(
        "a",
        *SpeechInputProcessor({"voice": "mine"}, language="en").write(
            "Here is the product. 11*2*3*4*5*6*7*8*9*2*3*4*5*6*7*8*9. Then"
        ),
        EndInput(),
    )
    stage.drain()
    text_ends = [item.text_end for item in stage.items("a")]
    assert len(text_ends) > 3 and text_ends == sorted(text_ends)


def test_voice_with_several_speakers_uses_its_default_one(folder):
    from piper import PiperVoice, SynthesisConfig

    # Each speaker of this graph is slower than the one before.
    model = onnx.load(folder / "mine.onnx")
    for node in model.graph.node:
        node.input[:] = [{"scales": "slowed", "sid": "own"}.get(name, name) for name in node.input]
    for tensor in model.graph.initializer:  # The exporter gave that name to a weight.
        tensor.name = "own" if tensor.name == "sid" else tensor.name
    model.graph.input.append(helper.make_tensor_value_info("sid", onnx.TensorProto.INT64, [1]))
    model.graph.initializer.append(numpy_helper.from_array(np.float32([1, 1.2, 1.5]), "paces"))
    model.graph.node.insert(0, helper.make_node("Mul", ["scales", "pace"], ["slowed"]))
    model.graph.node.insert(0, helper.make_node("Gather", ["paces", "sid"], ["pace"]))
    onnx.save(model, path := folder / "many.onnx")
    config = json.loads((folder / "mine.onnx.json").read_bytes()) | {"num_speakers": 3, "default_speaker_id": 2}
    (folder / "many.onnx.json").write_text(json.dumps(config), encoding="utf-8")
    (reference,) = PiperVoice.load(path).synthesize(TEXT, SynthesisConfig(speaker_id=2, normalize_audio=False))
    ours = np.concatenate(
        [samples for samples, _ in filter(None, PiperSynthesizer(path, "en", 2).synthesize(TEXT, [0]))]
    )
    np.testing.assert_allclose(ours, reference.audio_float_array, atol=1e-4)


def synthesize(folder, *texts, normalize=True, **sources):
    """The audio items of each text."""
    cpu, pipeline = load_platform("cpu"), build_pipeline(ModelSources(str(folder), **sources))
    stage = StageDriver(pipeline.stages[0].load(cpu, torch.float32), cpu, SchedulerConfig(1, 1), torch.float32)
    for text in texts:
        stage.submit(text, *pipeline.speak(SpeechInput(text, "mine", None, normalize), [SamplingParams()])[0].updates)
        stage.drain()
    return [stage.items(text) for text in texts]


def audio_bytes(items):
    return np.concatenate([item.samples for item in items]).tobytes()


def test_custom_voice_is_normalised_in_the_language_of_its_phonemes(folder):
    config = json.loads((folder / "mine.onnx.json").read_bytes()) | {"language": None, "espeak": {"voice": "de"}}
    (folder / "mine.onnx.json").write_text(json.dumps(config), encoding="utf-8")
    written, spoken = synthesize(folder, "Am 2. Advent 1,50 €.", "Am zweiten Advent ein Euro fünfzig.")
    assert audio_bytes(written) == audio_bytes(spoken)


def test_pronunciations_hold_without_normalisation_and_notation_is_plain_text(folder):
    texts = "Nginx", "engine x", "[[ wˈʌn ]] \x0150S", "wˈʌn 50S", "one 50S"
    audios = list(map(audio_bytes, synthesize(folder, *texts, normalize=False, pronunciations={"nginx": "engine x"})))
    assert audios[0] == audios[1] and audios[2] == audios[3] != audios[4]


def test_playback_time_maps_to_the_right_words_around_a_long_number(folder):
    text = "Pay $777,777 now or lose the house."
    items, (opening,), number = synthesize(folder, text, "Pay", "Pay $777,777")
    ms = np.cumsum([1000 * len(item.samples) / item.sample_rate for item in items])
    speech = AudioAlignment(text, ms[-1], list(zip(ms, [item.text_end for item in items], strict=True)))
    number_ms = sum(1000 * len(item.samples) / item.sample_rate for item in number)
    assert speech.text_played_by(1000 * len(opening.samples) / opening.sample_rate + 300) == "Pay"
    assert speech.text_played_by(0.7 * number_ms) == "Pay"
    assert speech.text_played_by(number_ms + 100).startswith("Pay $777,777") and speech.text_played_by(ms[-1]) == text


def test_pronunciations_without_a_voice_are_refused(tiny_model):
    with pytest.raises(ConfigError, match="pronunciations are set, but only a --tts model"):
        build_pipeline(ModelSources(str(tiny_model), pronunciations={"a": "b"}))
