"""Recordings of made-up voices, and a driver for CosyVoice3's stages."""

import numpy as np
import torch

from omnirt.core.scheduler import SchedulerConfig
from omnirt.pipelines.builder import ModelSources, build_pipeline
from omnirt.platforms.discovery import load_platform
from omnirt.protocol.inputs import ReferenceAudio, SpeechInput
from omnirt.protocol.outputs import AudioChunk, Frames, StageMetadata
from omnirt.protocol.sampling import SamplingParams
from omnirt.runner.input_processor import StageFeeder
from omnirt.testing.driver import StageDriver


def recording(number, seconds=1.0, rate=24000):
    """A gliding tone with overtones over some noise; each number has its own."""
    random, times = np.random.default_rng(number), np.arange(int(seconds * rate)) / rate
    phase = 2 * np.pi * random.uniform(90, 300) * (times + 0.02 * np.sin(random.uniform(4, 12) * times))
    tone = sum(random.uniform(0, 0.1) * np.sin(overtone * phase) for overtone in range(1, 9))
    swell = 0.6 + 0.4 * np.sin(random.uniform(5, 20) * times)
    return (swell * tone + 0.01 * random.standard_normal(len(times))).astype(np.float32)


def utterance(text, number=0, transcript=None, instructions=None):
    return SpeechInput(text, ReferenceAudio(recording(number), transcript), instructions)


class CosyVoiceDriver:
    def __init__(self, folder, platform):
        self.pipeline, self.platform = build_pipeline(ModelSources(str(folder))), platform
        self.spec = self.pipeline.stages[0]
        self.talker = self.spec.load(platform, torch.float32)

    def stage(self, requests=8, max_tokens_per_step=256, context=1024, blocks=None, **changes):
        blocks = blocks or 4 * context // self.platform.block_size
        return StageDriver(
            self.talker,
            self.platform,
            SchedulerConfig(requests, max_tokens_per_step, context, blocks, **changes),
            torch.float32,
        )

    def submit(self, stage, name, speech, hidden_from=None, **sampling):
        """Sampling parameters default to the model's own."""
        request = self.pipeline.speak(speech, [SamplingParams()] * 2)[0]
        self.talker.prepare(request.prepare)
        sampling = {"temperature": 1.0, "seed": 1, **self.spec.default_sampling(), **sampling}
        stage.submit(name, *request.updates, hidden_from=hidden_from, **sampling)

    def alone(self, speech, **sampling):
        self.submit(stage := self.stage(), "a", speech, **sampling)
        stage.drain()
        return pieces(stage, "a")

    def audio(self, *speech):
        """Run these inputs through both stages as one batch."""
        talker, spec, names = self.stage(), self.pipeline.stages[1], [str(n) for n in range(len(speech))]
        dtype = spec.fixed_dtype or torch.float32
        vocoder = StageDriver(spec.load(self.platform, dtype), self.platform, SchedulerConfig(8, 256), dtype)
        for name, each in zip(names, speech, strict=True):
            self.submit(talker, name, each)
        talker.drain()
        for name in names:
            feeder = StageFeeder(spec.input_processor({}))
            vocoder.submit(name, *(update for output in talker.outputs[name] for update in feeder.feed(output)))
        vocoder.drain()
        assert {stage.finish(name).reason for stage in (talker, vocoder) for name in names} == {"stop"}
        return [
            torch.cat([i.samples.cpu() for i in vocoder.items(name) if isinstance(i, AudioChunk)]) for name in names
        ]


def pieces(stage, name):
    """For each piece of text, the voice that goes to the vocoder and the speech tokens."""
    found = []
    for item in stage.items(name):
        if isinstance(item, StageMetadata):
            found.append(([item.payload[part].flatten().tolist() for part in ("tokens", "mel", "speaker")], []))
        elif isinstance(item, Frames):
            found[-1][1].extend(item.data.tolist())
    return found


def assert_speaks_as_the_cpu_does(folder, platform):
    """Both stages in float32, for a batch with each kind of prompt."""
    speech = [utterance("Hi.", 0, "Yes."), utterance("Oh.", 1, None, "Be slow."), utterance("So.", 2)]
    expected, actual = (CosyVoiceDriver(folder, where).audio(*speech) for where in (load_platform("cpu"), platform))
    assert all(samples.std() > 0.01 for samples in expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-3)
