"""Chats of every kind for Qwen3-Omni, and transformers' outputs for them."""

import functools
import json
from dataclasses import dataclass

import numpy as np
import torch

from omnirt.pipelines.builder import ModelSources, build_pipeline
from omnirt.platforms.discovery import load_platform
from omnirt.protocol.inputs import AudioInput, ChatInput, ChatMessage, ImageInput
from omnirt.protocol.sampling import SamplingParams
from tests.support.local_pipeline import LocalPipeline

TOKENS, FRAMES = 5, 9
FPS = 1.25  # A pair of frames then lasts 20.8 positions, so their times are no whole numbers.


def random_audio(seconds, seed=0, **fields):
    """Return audio with a random note every 50 ms."""
    samples = int(16000 * seconds)
    pitches = np.random.default_rng(seed).uniform(0.02, 3, samples // 800 + 1).repeat(800)[:samples]
    return AudioInput((0.3 * np.sin(pitches.cumsum()) ** 3).astype(np.float32), **fields)


def random_image(height, width, seed=0, **fields):
    return ImageInput(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8), **fields)


def video(frames, seed=0):
    return [random_image(192, 256, seed + n, time=n / FPS) for n in range(frames)]


CHATS = {
    "text": [ChatMessage("user", ["Say something long enough to fill a block or two of the cache."])],
    "turns": [
        ChatMessage("system", ["Be brief."]),
        ChatMessage("user", [random_image(64, 64, 7), "First"]),
        ChatMessage("assistant", ["An answer"]),
        ChatMessage("user", ["Second"]),
    ],
    "audio": [
        ChatMessage("system", ["Listen closely to all that follows here."]),
        ChatMessage("user", [random_audio(9.37), "What?"]),
    ],
    "short audio": [ChatMessage("user", [random_audio(0.43, 1)])],
    "small image": [ChatMessage("user", [random_image(64, 64)])],
    "images": [ChatMessage("user", ["Compare", random_image(100, 170), "with", random_image(700, 420, 1)])],
    "video": [ChatMessage("user", [*video(5), "Describe it."])],
    "video with audio": [ChatMessage("user", [*video(4, 9), random_audio(2.8, 2, soundtrack=True), "And?"])],
}


def with_system_message(messages):
    """An empty system message keeps out the voice prompt, which would be most of each tiny chat."""
    return messages if messages[0].role == "system" else [ChatMessage("system", [""]), *messages]


def chat_requests(pipeline, messages, voice="ethan", thinker=(), talker=()):
    """Return the stage requests of a greedy chat; `thinker` and `talker` override their sampling."""
    lengths = {"min_tokens": FRAMES, "max_tokens": FRAMES}
    sampling = [
        SamplingParams(**{"temperature": 0, "max_tokens": TOKENS, **dict(thinker)}),
        SamplingParams(**{"temperature": 0, "repetition_penalty": 1.05, **lengths, **dict(talker)}),
        SamplingParams(),
    ]
    return pipeline.chat(ChatInput(with_system_message(messages), voice), sampling)


@dataclass
class Expected:
    prompt: list
    tokens: list
    codes: list
    audio: torch.Tensor
    exported_hidden: torch.Tensor  # the thinker's states that the talker reads


class Transformers:
    """The oracle. transformers' processor needs torchvision, so the prompt is built here from the parts that do not."""

    def __init__(self, folder):
        import transformers
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

        self._model = transformers.Qwen3OmniMoeForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
        # Its talker looks for this in its own config whenever a prompt has both audio and images.
        self._model.talker.config.audio_config = self._model.thinker.config.audio_config
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self._feature_extractor = transformers.WhisperFeatureExtractor(feature_size=128)
        self._image_processor = Qwen2VLImageProcessorPil.from_dict(
            json.loads((folder / "preprocessor_config.json").read_text())
        )
        self.expected = functools.cache(
            lambda name, speaker="ethan": self._generate(with_system_message(CHATS[name]), speaker)
        )

    def _generate(self, messages, speaker):
        inputs, text = {}, ""
        for message in messages:
            frames = [part for part in message.parts if isinstance(part, ImageInput) and part.time is not None]
            tracks = [part for part in message.parts if isinstance(part, AudioInput) and part.soundtrack]
            text += f"<|im_start|>{message.role}\n" + (self._video(frames, tracks, inputs) if frames else "")
            for part in message.parts[len(frames) + len(tracks) :]:
                if isinstance(part, AudioInput):
                    part = f"<|audio_start|>{'<|audio_pad|>' * self._audio(part, inputs)}<|audio_end|>"
                elif isinstance(part, ImageInput):
                    processed = self._image_processor([part.pixels], return_tensors="pt")
                    inputs |= {
                        key: torch.cat([inputs[key], processed[key]]) if key in inputs else processed[key]
                        for key in processed
                    }
                    part = f"<|vision_start|>{'<|image_pad|>' * (len(processed.pixel_values) // 4)}<|vision_end|>"
                text += part
            text += "<|im_end|>\n"
        inputs |= self._tokenizer(text + "<|im_start|>assistant\n", return_tensors="pt")
        vocoder, codes = self._model.code2wav, []
        vocoder.chunked_decode = lambda args, **_: codes.append(args) or vocoder(args)
        exported_hidden = [torch.empty(0)]
        hook = self._model.talker.hidden_projection.register_forward_pre_hook(
            lambda _, args: exported_hidden.extend(args)
        )
        # transformers never speaks the last token, and generates no frame from the last code.
        limits = {
            "thinker_max_new_tokens": TOKENS + 1,
            **{f"talker_{end}_new_tokens": FRAMES + 1 for end in ("min", "max")},
        }
        ids, audio = self._model.generate(
            **inputs, **limits, speaker=speaker, thinker_do_sample=False, talker_do_sample=False
        )
        hook.remove()
        length, ids = inputs["input_ids"].shape[1], getattr(ids, "sequences", ids)[0].tolist()
        return Expected(
            ids[:length], ids[length:-1], codes[0][0].T.tolist(), audio.flatten(), torch.cat(exported_hidden)
        )

    def _audio(self, audio, inputs):
        options = {"sampling_rate": 16000, "padding": True, "truncation": False, "return_attention_mask": True}
        features = self._feature_extractor([audio.samples], return_tensors="pt", **options)
        inputs |= {"input_features": features.input_features, "feature_attention_mask": features.attention_mask}
        seconds, rest = divmod(int(features.attention_mask.sum()), 100)
        return 13 * seconds + -(-rest // 8)

    def _video(self, frames, tracks, inputs):
        processed = self._image_processor(
            [frame.pixels for frame in frames + frames[-1:] * (len(frames) % 2)], return_tensors="pt"
        )
        (_, height, width), pairs = processed.image_grid_thw[0].tolist(), len(processed.image_grid_thw) // 2
        patches = processed.pixel_values.view(pairs, 2, height * width, 3, 2, -1)[:, :, :, :, 0]
        inputs["pixel_values_videos"] = patches.permute(0, 2, 3, 1, 4).flatten(2).flatten(0, 1)
        inputs["video_grid_thw"] = torch.tensor([[pairs, height, width]])
        inputs["video_second_per_grid"] = torch.tensor([2 / FPS])
        timed = [(pair * 2 / FPS * 13, "<|video_pad|>" * (height * width // 4)) for pair in range(pairs)]
        if not tracks:
            return f"<|vision_start|>{''.join(pads for _, pads in timed)}<|vision_end|>"
        inputs["use_audio_in_video"] = True
        timed += [(row, "<|audio_pad|>") for row in range(self._audio(tracks[0], inputs))]
        mixed = "".join(pads for _, pads in sorted(timed, key=lambda pair: pair[0]))
        return f"<|vision_start|><|audio_start|>{mixed}<|audio_end|><|vision_end|>"


def assert_device_equals_the_cpu(folder, platform, kinds, rows=256):
    """Run the chats as one batch, in float32."""
    pipeline, sides = build_pipeline(ModelSources(str(folder))), []
    for each_platform in (load_platform("cpu"), platform):
        sides.append(routed := LocalPipeline(pipeline, each_platform, torch.float32, rows=rows, slots=len(kinds)))
        for kind in kinds:
            routed.start(kind, chat_requests(pipeline, CHATS[kind]))
        routed.drain()
        assert routed.idle()
    expected, actual = sides
    for kind in kinds:
        assert (actual.tokens(kind), actual.codes(kind)) == (expected.tokens(kind), expected.codes(kind))
        torch.testing.assert_close(actual.hidden(kind), expected.hidden(kind), atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(actual.audio(kind), expected.audio(kind), atol=1e-4, rtol=0)


def assert_graphs_change_nothing(folder, platform, kinds):
    """Run one token a step in bfloat16, so that a media token comes where a graph would run."""
    pipeline, sides = build_pipeline(ModelSources(str(folder))), []
    for graphs in (False, True):
        sides.append(routed := LocalPipeline(pipeline, platform, torch.bfloat16, rows=1, slots=1, graphs=graphs))
        for kind in kinds:
            sampled = {"temperature": 0.9, "seed": 1, "max_tokens": 3}
            routed.start(kind, chat_requests(pipeline, CHATS[kind], thinker={"max_tokens": 2}, talker=sampled))
            routed.drain()
    eager, replayed = sides
    for kind in kinds:
        assert replayed.codes(kind) == eager.codes(kind) and len(eager.codes(kind)) == 3
        assert replayed.hidden(kind).equal(eager.hidden(kind))
