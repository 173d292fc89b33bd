"""Cloning without a server: the Python API, and an engine whose workers are not started."""

import asyncio
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from omnirt import InvalidRequestError, Omni
from omnirt.config.schema import Deployment
from omnirt.media.fetch import UrlPolicy
from omnirt.pipelines.builder import ModelSources
from omnirt.platforms.discovery import load_platform
from omnirt.protocol.inputs import InlineVoice, SpeechOptions, TranscriptionParams
from omnirt.server.routes.speech_stream import SentenceQueue
from omnirt.services.runtime import Runtime
from omnirt.services.voices.library import ContentCache, VoiceLibrary
from omnirt.services.voices.store import VoiceStore
from tests.support.server import wav
from tests.support.storage import VOICES_V1

HUM = wav(0.3 * np.sin(np.arange(24000) / 20))


def test_python_api_speaks_in_the_voices_of_version_1_and_of_a_recording(tiny_cosyvoice3, tmp_path):
    shutil.copytree(VOICES_V1, data := tmp_path / "data")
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
async def runtime(tiny_cosyvoice3, tmp_path):
    deployment = Deployment.model_validate({"limits": {"max_voices": 2}})
    sources, platform = ModelSources(str(tiny_cosyvoice3)), load_platform("cpu")
    yield (runtime := Runtime(sources, deployment, platform, policy=UrlPolicy(), data_dir=tmp_path))
    await runtime.aclose()


async def test_upload_needs_a_transcript_and_room(runtime):
    with pytest.raises(InvalidRequestError, match=r"^ref_text: .*--asr$"):
        await runtime.voices.add("a", HUM, " ", None, None)
    for name in "abA":
        await runtime.voices.add(name, HUM, "Hum.", None, None)
    with pytest.raises(InvalidRequestError, match="limit of 2 voices"):
        await runtime.voices.add("c", HUM, "Hum.", None, None)
    assert (runtime.voices.names(runtime.voices.stored()), await runtime.engine.find_voice("a")) == (["A", "b"], "A")
    stored, inline = await runtime.voices.resolve("b"), await runtime.voices.resolve(InlineVoice(HUM, "Other."))
    assert stored.samples is inline.samples and (stored.transcript, inline.transcript) == ("Hum.", "Other.")


async def test_socket_holds_few_recordings(runtime):
    script, config = SentenceQueue(runtime.engine, 1000), {"type": "session.config", "x_vector_only_mode": True}
    config["ref_audio"] = "data:," + "".join(f"%{byte:02x}" for byte in HUM)
    for event in [config, {"type": "input.text", "text": "Hi"}, {"type": "input.done"}] * 8:
        await script.apply(event)
    with pytest.raises(InvalidRequestError, match="8 cloned voices"):
        await script.apply(config)
    script.take()
    await script.apply(config)


async def test_voices_of_the_model_come_before_stored_ones(tmp_path):
    shutil.copytree(VOICES_V1, tmp_path, dirs_exist_ok=True)
    pipeline = SimpleNamespace(reference_sample_rate=24000, needs_transcript=True, voices=lambda: ["First", "Plain"])
    library = VoiceLibrary(pipeline, None, None, Deployment().limits, UrlPolicy(), tmp_path, None)
    assert library.names(library.stored()) == ["First", "Plain", "Zoë / 声"]
    assert [await library.resolve(name) for name in ("plain", "nova")] == ["Plain", "First"]
    with pytest.raises(InvalidRequestError, match="of the model itself"):
        await library.add("PLAIN", HUM, "Hum.", None, None)
    with pytest.raises(InvalidRequestError, match="the model's own"):
        await library.delete("plain")


async def test_model_that_needs_no_transcript_is_asked_for_none(runtime):
    library, runtime.voices._pipeline.needs_transcript = runtime.voices, False
    stored = [await library.add(name, HUM, words, None, None) for name, words in (("a", None), ("b", "Hum."))]
    assert [voice.ref_text for voice in stored] == ["", "Hum."]
    for voice in ("a", "b", InlineVoice(HUM), InlineVoice(HUM, "Hum.")):
        reference = await library.resolve(voice)
        assert (len(reference.samples), reference.transcript) == (24000, None)
    runtime.voices._pipeline.needs_transcript = True  # Another model may share the folder.
    assert [(await library.resolve(name)).transcript for name in "ab"] == [None, "Hum."]


async def test_hint_for_a_missing_task_offers_only_a_flag_that_the_pipeline_takes(runtime):
    engine = runtime.engine
    with pytest.raises(InvalidRequestError, match="add one with --asr"):
        engine.validate_transcription(TranscriptionParams())
    engine._inputs._info = replace(engine.info, end_to_end=True, tasks={"chat": 0, "speech": 1}, inputs={"audio"})
    with pytest.raises(InvalidRequestError, match="but no transcription; send the audio to /v1/chat") as raised:
        engine.validate_transcription(TranscriptionParams())
    engine._inputs._info = replace(engine.info, end_to_end=True, tasks={"chat": 0})
    with pytest.raises(InvalidRequestError, match="does chat, but no speech; start another server"):
        await engine.validate_speech(SpeechOptions())
    assert str(raised.value).endswith("add a model with --asr")


async def test_content_cache_computes_once_and_evicts_the_least_recent():
    computed, release = [], asyncio.Event()

    async def compute(data):
        computed.append(data)
        await release.wait()
        return int(data)

    cache = ContentCache(compute, 2, lambda _: 1)
    leaving = asyncio.create_task(cache.get(b"1"))
    while not computed:  # noqa: ASYNC110
        await asyncio.sleep(0.001)
    staying = asyncio.gather(*(cache.get(b"1") for _ in range(5)))
    leaving.cancel()
    release.set()
    assert await staying == [1] * 5 and computed == [b"1"] * 2
    computed.clear()
    assert [await cache.get(data) for data in b"2 1 3 1 2".split()] == [2, 1, 3, 1, 2]
    for _ in range(2):
        with pytest.raises(ValueError, match="invalid literal"):
            await cache.get(b"x")
    assert computed == b"2 3 2 x x".split()
