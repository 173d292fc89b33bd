"""Cloning without a server: the Python API, and an engine whose workers are not started."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from omnirt import InvalidRequestError, Omni
from omnirt.config.schema import Deployment
from omnirt.engine.engine import Engine, SpeechOptions
from omnirt.media.fetch import UrlPolicy
from omnirt.pipelines.registry import Sources
from omnirt.platforms.discovery import load_platform
from omnirt.protocol.inputs import TranscriptionParams
from omnirt.server.routes.speech_stream.script import Script
from omnirt.services.voices.library import InlineVoice, VoiceLibrary
from omnirt.services.voices.store import VoiceStore
from tests.services.test_voice_store import VERSION_1
from tests.support.server import wav

HUM = wav(0.3 * np.sin(np.arange(24000) / 20))


def test_python_api_speaks_in_the_voices_of_version_1_and_of_a_recording(tiny_cosyvoice3, tmp_path):
    shutil.copytree(VERSION_1, data := tmp_path / "data")
    stages = "stages: [{stage_id: 0, default_sampling_params: {max_tokens: 4}}]"
    (config := tmp_path / "deploy.yaml").write_text(f"cascade: {{voice: zoë / 声}}\n{stages}")
    (path := tmp_path / "plain.flac").write_bytes(VoiceStore(data).read("plain")[1])
    with Omni(tiny_cosyvoice3, device="cpu", deploy_config=config, data_dir=data) as omni:

        def speak(**options):
            speech = omni.speak("Good morning to you.", seed=1, **options)
            assert speech.finish_reason == "length"
            return speech.samples.tobytes()

        assert omni.voices() == ["Zoë / 声", "plain"]
        assert speak() == speak(voice="alloy") == speak(voice="ZOË / 声") != (plain := speak(voice="plain"))
        assert speak(ref_audio=path, ref_text="Hello.") == plain
        whispered = speak(ref_audio=path.read_bytes(), instructions="Whisper.")
        assert len({plain, whispered, speak(ref_audio=path, x_vector_only_mode=True)}) == 3
        with pytest.raises(InvalidRequestError, match=r"^ref_text: .*--asr.*instructions or x_vector_only_mode"):
            speak(ref_audio=path)
        with pytest.raises(InvalidRequestError, match=r"^ref_text: .*ref_audio"):
            speak(ref_text="Hello.")


@pytest.fixture
async def engine(tiny_cosyvoice3, tmp_path):
    deployment = Deployment.model_validate({"limits": {"max_voices": 2}})
    sources, platform = Sources(str(tiny_cosyvoice3)), load_platform("cpu")
    yield (engine := Engine(sources, deployment, platform, policy=UrlPolicy(), data_dir=tmp_path))
    await engine.aclose()


async def test_upload_needs_a_transcript_and_room(engine):
    with pytest.raises(InvalidRequestError, match=r"^ref_text: .*--asr$"):
        await engine.library.add("a", HUM, " ", None, None)
    for name in "abA":
        await engine.library.add(name, HUM, "Hum.", None, None)
    with pytest.raises(InvalidRequestError, match="limit of 2 voices"):
        await engine.library.add("c", HUM, "Hum.", None, None)
    assert (engine.voices(), await engine.find_voice("a")) == (["A", "b"], "A")
    stored, brought = await engine.library.resolve("b"), await engine.library.resolve(InlineVoice(HUM, "Other."))
    assert stored.samples is brought.samples and (stored.transcript, brought.transcript) == ("Hum.", "Other.")


async def test_socket_holds_few_recordings(engine):
    script, config = Script(engine, 1000), {"type": "session.config", "x_vector_only_mode": True}
    config["ref_audio"] = "data:," + "".join(f"%{byte:02x}" for byte in HUM)
    for event in [config, {"type": "input.text", "text": "Hi"}, {"type": "input.done"}] * 8:
        await script.apply(event)
    with pytest.raises(InvalidRequestError, match="8 cloned voices"):
        await script.apply(config)
    script.take()
    await script.apply(config)


async def test_voices_of_the_model_come_before_stored_ones(tmp_path):
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    pipeline = SimpleNamespace(reference_rate=24000, needs_transcript=True, voices=lambda: ["First", "Plain"])
    library = VoiceLibrary(pipeline, None, Deployment().limits, UrlPolicy(), tmp_path, None)
    assert library.names(library.stored()) == ["First", "Plain", "Zoë / 声"]
    assert [await library.resolve(name) for name in ("plain", "nova")] == ["Plain", "First"]
    with pytest.raises(InvalidRequestError, match="of the model itself"):
        await library.add("PLAIN", HUM, "Hum.", None, None)
    with pytest.raises(InvalidRequestError, match="the model's own"):
        await library.delete("plain")


async def test_model_that_needs_no_transcript_is_asked_for_none(engine):
    library, engine.pipeline.needs_transcript = engine.library, False
    stored = [await library.add(name, HUM, words, None, None) for name, words in (("a", None), ("b", "Hum."))]
    assert [voice.ref_text for voice in stored] == ["", "Hum."]
    for voice in ("a", "b", InlineVoice(HUM), InlineVoice(HUM, "Hum.")):
        reference = await library.resolve(voice)
        assert (len(reference.samples), reference.transcript) == (24000, None)
    engine.pipeline.needs_transcript = True  # Another model may share the folder.
    assert [(await library.resolve(name)).transcript for name in "ab"] == [None, "Hum."]


async def test_pipeline_is_told_to_add_only_a_stage_that_it_can_take(engine):
    with pytest.raises(InvalidRequestError, match="add one with --asr"):
        engine.check_transcription(TranscriptionParams())
    engine.pipeline = SimpleNamespace(tasks={"chat": 0, "speech": 1}, inputs={"audio"})
    with pytest.raises(InvalidRequestError, match="but no transcription; send the audio to /v1/chat") as raised:
        engine.check_transcription(TranscriptionParams())
    engine.pipeline = SimpleNamespace(tasks={"chat": 0})
    with pytest.raises(InvalidRequestError, match="does chat, but no speech; start another server"):
        await engine.check_speech(SpeechOptions())
    assert str(raised.value).endswith("add a model with --asr")
