"""Inputs of every kind for MiniCPM-o's thinker, and the reference code's outputs for them."""

from functools import cache

import numpy as np
import torch
from safetensors.torch import load_file

from omnirt.models.minicpm_o.config import Token
from omnirt.models.minicpm_o.mel import StreamingMel
from omnirt.pipelines.builder import ModelSources, build_pipeline
from omnirt.platforms.discovery import load_platform
from omnirt.protocol.inputs import AudioInput, ChatInput, ChatMessage, ImageInput
from omnirt.protocol.sampling import SamplingParams
from tests.support.local_pipeline import LocalPipeline
from tests.support.paths import DATA

SIZES = [(1, 1), (448, 448), (449, 448), (960, 540), (540, 960), (640, 480), (1000, 1000), (1920, 1080), (1344, 1344)]
SIZES += [(4096, 4096), (4096, 50), (4096, 1), (1, 4096), (700, 2900), (1101, 457), (333, 777)]
UNITS = 34
# The tiny thinker favours the tokens that steer a session, which have no text.
WORDS_ONLY = dict.fromkeys((Token.LISTEN, Token.SPEAK, Token.CHUNK_EOS, Token.TURN_EOS, Token.IM_END), -100)


@cache
def recorded():
    return load_file(DATA / "minicpm_o/senses.safetensors")


def samples(seconds, seed=0):
    """A note every 50 ms, over a little noise."""
    count, random = round(16000 * seconds), np.random.default_rng(seed)
    pitches = random.uniform(0.02, 3, count // 800 + 1).repeat(800)[:count]
    return (0.3 * np.sin(pitches.cumsum()) ** 3 + 0.01 * (random.random(count) - 0.5)).astype(np.float32)


def session_audio(seed=0):
    """A session's seconds. The loudest are among the ten that are dropped, and silences show the mel's floor."""
    gains = {2: 0, 3: 3, 7: 0, 20: 2, 28: 0, 30: 0, 32: 0}
    return [samples(1, 100 * seed + unit) * np.float32(gains.get(unit, 0.3)) for unit in range(UNITS)]


def pixels(width, height, seed=0):
    """Squares of 9 pixels."""
    squares = np.random.default_rng(seed).integers(0, 256, (height // 9 + 1, width // 9 + 1, 3), np.uint8)
    return np.ascontiguousarray(squares.repeat(9, 0).repeat(9, 1)[:height, :width])


def video(frames):
    return [ImageInput(pixels(64, 48, 10 + n), time=float(n)) for n in range(frames)]


CHATS = {
    "text": [ChatMessage("user", ["Say something long enough to fill a block or two of the cache."])],
    "turns": [
        ChatMessage("system", ["Be brief.", AudioInput(samples(2, 5))]),
        ChatMessage("user", ["First", "in two parts"]),
        ChatMessage("assistant", ["An answer"]),
        ChatMessage("user", [AudioInput(samples(1, 6))]),
    ],
    "audio": [ChatMessage("user", [AudioInput(samples(1.37)), "and", AudioInput(samples(0.85, 1)), "What?"])],
    "images": [ChatMessage("user", ["Compare", ImageInput(pixels(100, 170)), "with", ImageInput(pixels(460, 880, 1))])],
    "video": [ChatMessage("user", [*video(2), "Describe it."])],
    "video with sound": [ChatMessage("user", [*video(2), AudioInput(samples(2.6, 2), soundtrack=True), "And?"])],
}


def trusted_tokens(spec, text):
    """Tokenize a text in which control tokens are meant as such."""
    return spec.prompt_tokenizer.encode(spec.prompt_tokenizer.parse(text))


def chat_requests(pipeline, messages, voice="default", thinker=(), talker=(), **chat):
    sampling = [
        SamplingParams(**{"temperature": 0, "max_tokens": 4, "logit_bias": WORDS_ONLY, **dict(thinker)}),
        SamplingParams(**{"temperature": 0, "max_tokens": 6, "ignore_eos": True, **dict(talker)}),
        SamplingParams(seed=1),
    ]
    return pipeline.chat(ChatInput(messages, voice, **chat), sampling)


def assert_device_equals_the_cpu(folder, platform, kinds):
    """In float32, as one batch; and two seconds of two sessions through the audio encoder."""
    pipeline, sides, embeddings = build_pipeline(ModelSources(str(folder))), [], []
    for where in (load_platform("cpu"), platform):
        sides.append(routed := LocalPipeline(pipeline, where, torch.float32, rows=512, slots=len(kinds)))
        for kind in kinds:
            routed.start(kind, chat_requests(pipeline, CHATS[kind]))
        routed.drain()
        assert routed.idle()
        mel, encoder = StreamingMel(80), routed.models[0].audio_encoder
        first, second = mel.push(samples(1)), mel.push(samples(1, 1))
        with torch.inference_mode():
            _, (cache,) = encoder.stream([(first, None)])
            embeddings.append(encoder.stream([(second, cache), (first, None)])[0].cpu())
    expected, actual = sides
    torch.testing.assert_close(embeddings[1], embeddings[0], atol=1e-4, rtol=1e-4)
    for kind in kinds:
        assert (actual.tokens(kind), actual.codes(kind)) == (expected.tokens(kind), expected.codes(kind))
        assert len(actual.codes(kind)) == 6
        torch.testing.assert_close(actual.audio(kind), expected.audio(kind), atol=2e-3, rtol=0)


def assert_graphs_change_nothing(folder, platform):
    """In bfloat16."""
    pipeline, sides = build_pipeline(ModelSources(str(folder))), []
    for graphs in (False, True):
        sides.append(routed := LocalPipeline(pipeline, platform, torch.bfloat16, slots=1, graphs=graphs))
        routed.start("chat", chat_requests(pipeline, CHATS["video with sound"]))
        routed.drain()
    eager, replayed = sides
    assert (replayed.tokens("chat"), replayed.codes("chat")) == (eager.tokens("chat"), eager.codes("chat"))
    assert len(eager.codes("chat")) == 6
