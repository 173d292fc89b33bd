"""A tiny Qwen3-Omni through the official client."""

import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from omnirt.config.schema import Limits
from omnirt.engine.requests.chat_utils import MediaLoader, MessageParam
from omnirt.errors import InvalidRequestError
from omnirt.media.fetch import UrlPolicy
from omnirt.pipelines.builder import ModelSources, build_pipeline
from tests.support.media_files import solid_image, video
from tests.support.qwen3_omni import random_audio
from tests.support.server import Server, audio_part, url_part, wav

FRAMES = 12
QUESTION = {"type": "text", "text": "What is this?"}
NOTES = (random_audio(2.5).samples * 32767).astype("<i2").tobytes()
CONTENTS = {
    "text": [QUESTION],
    "audio": [audio_part(wav(NOTES, 16000)), QUESTION],
    "long audio": [audio_part(wav(NOTES * 14, 16000)), QUESTION],
    "image": [url_part("image", solid_image("red")), QUESTION],
    "video": [url_part("video", video("red", 2)), QUESTION],
    "video with audio": [url_part("video", video("red", 2, NOTES)), QUESTION],
}


def ask(server, content, voice="ethan", frames=FRAMES, modalities=("text", "audio"), **options):
    extra = {
        "sampling_params_list": [{}, {"min_tokens": frames, "max_tokens": frames}],
        "mm_processor_kwargs": {"use_audio_in_video": True},
    }
    audio = {"voice": voice, "format": "pcm16"}
    return server.chat(content, modalities=modalities, audio=audio, max_tokens=4, extra_body=extra, **options)


def samples(reply):
    return np.frombuffer(base64.b64decode(reply.choices[0].message.audio.data), "<i2").astype(int)


def assert_same(reply, expected):
    assert reply.choices[0].message.content == expected.choices[0].message.content
    assert len(samples(reply)) == 1920 * FRAMES - 555 and np.abs(samples(reply) - samples(expected)).max() <= 4


@pytest.fixture(scope="module")
def alone(omni):
    return {kind: ask(omni, content) for kind, content in CONTENTS.items()}


def test_each_kind_of_input_is_answered_aloud_and_the_same_among_others(omni, alone):
    with ThreadPoolExecutor(len(CONTENTS)) as pool:
        for kind, reply in zip(CONTENTS, pool.map(lambda content: ask(omni, content), CONTENTS.values()), strict=True):
            assert_same(reply, alone[kind])
    assert len({samples(reply).tobytes() for reply in alone.values()}) == len(CONTENTS)
    tokens = {kind: reply.usage.prompt_tokens - alone["text"].usage.prompt_tokens - 2 for kind, reply in alone.items()}
    assert (tokens["audio"], tokens["long audio"], tokens["image"], tokens["video"]) == (33, 35 * 13, 48, 2 * 48)
    assert tokens["video with audio"] - tokens["video"] - 2 == pytest.approx(13 * len(NOTES) / 2 / 24000, abs=2)


def test_audio_alone_comes_with_true_counts_for_every_stage(omni, alone):
    question = "Tell me, at some length, about the counts of tokens in each of the stages."
    text_only_tokens = omni.chat(question, max_tokens=1).usage.prompt_tokens
    before = omni.metric("requests_success_total")
    first, second = (ask(omni, question, modalities=["audio"]) for _ in range(2))
    assert first.choices[0].message.content is None and len(samples(first)) == 1920 * FRAMES - 555
    prompt = first.usage.prompt_tokens
    for reply, hit in ((first, False), (second, True)):
        stages = {stage["name"]: stage["usage"] for stage in reply.metrics["stages"]}
        assert list(stages) == ["thinker", "talker", "code2wav"]
        # The thinker knows the voice prompt from earlier chats, and the talker does not read it.
        voice_prompt_tokens = prompt - text_only_tokens + 3
        for name, tokens, shared, generated in (
            ("thinker", prompt, voice_prompt_tokens, 4),
            ("talker", text_only_tokens - 3 + 9, 0, FRAMES),
        ):
            cached = (tokens - 1 if hit else shared) // 32 * 32
            counts = {
                "prompt": tokens,
                "cached": cached,
                "computed": tokens - cached + generated - 1,
                "generated": generated,
            }
            assert stages[name] == {f"{kind}_tokens": count for kind, count in counts.items()}
        assert list(stages["code2wav"].values()) == [FRAMES, 0, FRAMES, 0]
    assert omni.metric("requests_success_total") == before + 2


def test_stream_gives_the_whole_replys_audio_in_chunks(omni, alone):
    chunks = [chunk.choices[0] for chunk in ask(omni, CONTENTS["image"], stream=True)]
    pieces = [data for choice in chunks if (data := choice.delta.to_dict().get("audio", {}).get("data"))]
    streamed = np.frombuffer(b"".join(map(base64.b64decode, pieces)), "<i2")
    assert len(pieces) > 1 and np.abs(streamed - samples(alone["image"])).max() <= 4
    assert [choice.finish_reason for choice in chunks if choice.finish_reason] == ["length"]


def test_three_speakers_read_a_text_and_an_unknown_one_is_refused(omni):
    assert omni.http.get("/v1/audio/voices").json()["voices"] == ["ethan", "aiden", "chelsie"]

    def speak(text, voice):
        options = {"model": "any", "response_format": "pcm", "extra_body": {"seed": 1, "max_new_tokens": 5}}
        return omni.client.audio.speech.create(input=text, voice=voice, **options).content

    ethan = speak("Hello there", "Ethan")
    assert len(ethan) == 2 * (1920 * 5 - 555) and speak("Hello there", "alloy") == ethan
    assert len({ethan, speak("Hello there", "aiden"), speak("Hello there", "chelsie"), speak("Goodbye", "ethan")}) == 4
    for refused in (lambda: speak("Hello", "nobody"), lambda: ask(omni, "Hello", "nobody")):
        with pytest.raises(openai.BadRequestError, match="choose from aiden, chelsie, ethan"):
            refused()


async def test_images_and_video_frames_share_one_pixel_limit(tiny_qwen3_omni):
    limits = Limits(max_request_pixels=3 * 160 * 120 + 320 * 240)
    loader = MediaLoader(build_pipeline(ModelSources(str(tiny_qwen3_omni))), limits, UrlPolicy())
    parts = [url_part("image", solid_image("red")), *[url_part("video", video("red", 2))] * 2]
    try:
        with pytest.raises(InvalidRequestError, match=r"content\[2\].*153600 pixels together"):
            await loader.load_messages([MessageParam(role="user", content=parts)], False)
    finally:
        await loader.decoder.aclose()


def test_client_that_disconnects_frees_every_stage_and_affects_no_other(omni, alone):
    for _ in range(3):
        with ask(omni, CONTENTS["audio"], frames=4000, stream=True) as stream:
            next(chunk for chunk in stream if chunk.modality == "audio")
    omni.wait_idle()
    assert_same(ask(omni, CONTENTS["audio"]), alone["audio"])


@pytest.mark.extended
def test_tensor_parallel_thinker_and_a_talker_on_another_device_give_the_same(tiny_qwen3_omni, alone):
    """This is the placement of the bundled Ascend deployment."""
    overrides = '{"0": {"tensor_parallel_size": 2}, "1": {"devices": "1"}, "2": {"devices": "1"}}'
    with Server(tiny_qwen3_omni, "--dtype", "float32", "--stage-overrides", overrides) as server:
        for kind, content in CONTENTS.items():
            assert_same(ask(server, content), alone[kind])
        server.wait_idle()
