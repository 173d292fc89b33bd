"""Recordings of made-up voices, and CosyVoice3's stages run by hand."""

import numpy as np
import torch

from omnirt.core.scheduler import SchedulerConfig
from omnirt.pipelines.registry import Sources, open_pipeline
from omnirt.platforms.discovery import load_platform
from omnirt.protocol.inputs import ReferenceAudio, SpeechInput
from omnirt.protocol.stage import AudioChunk, Frames, SamplingParams, StageMetadata
from omnirt.runner.input_processor import StageFeeder
from omnirt.testing.driver import Driver


def recording(number, seconds=1.0, rate=24000):
    """A gliding tone with overtones over some noise; each number has its own."""
    random, times = np.random.default_rng(number), np.arange(int(seconds * rate)) / rate
    phase = 2 * np.pi * random.uniform(90, 300) * (times + 0.02 * np.sin(random.uniform(4, 12) * times))
    tone = sum(random.uniform(0, 0.1) * np.sin(overtone * phase) for overtone in range(1, 9))
    swell = 0.6 + 0.4 * np.sin(random.uniform(5, 20) * times)
    return (swell * tone + 0.01 * random.standard_normal(len(times))).astype(np.float32)


def utterance(text, number=0, transcript=None, instructions=None):
    return SpeechInput(text, ReferenceAudio(recording(number), transcript), instructions)


class Cloner:
    def __init__(self, folder, platform):
        self.pipeline, self.platform = open_pipeline(Sources(str(folder))), platform
        self.spec = self.pipeline.stages[0]
        self.talker = self.spec.load(platform, torch.float32)

    def stage(self, requests=8, rows=256, context=1024, blocks=None, **changes):
        blocks = blocks or 4 * context // self.platform.block_size
        return Driver(
            self.talker, self.platform, SchedulerConfig(requests, rows, context, blocks, **changes), torch.float32
        )

    def submit(self, stage, name, said, hidden_from=None, **sampling):
        """With the model's own sampling, unless said otherwise."""
        hop = self.pipeline.speak(said, [SamplingParams()] * 2)[0]
        self.talker.prepare(hop.prepare)
        sampling = {"temperature": 1.0, "seed": 1, **self.spec.default_sampling(), **sampling}
        stage.submit(name, *hop.updates, hidden_from=hidden_from, **sampling)

    def alone(self, said, **sampling):
        self.submit(stage := self.stage(), "a", said, **sampling)
        stage.drain()
        return pieces(stage, "a")

    def sound(self, *said):
        """Through both stages, all at once."""
        talker, spec, names = self.stage(), self.pipeline.stages[1], [str(n) for n in range(len(said))]
        dtype = spec.fixed_dtype or torch.float32
        vocoder = Driver(spec.load(self.platform, dtype), self.platform, SchedulerConfig(8, 256), dtype)
        for name, each in zip(names, said, strict=True):
            self.submit(talker, name, each)
        talker.drain()
        for name in names:
            link = StageFeeder(spec.input_processor({}))
            vocoder.submit(name, *(update for output in talker.outputs[name] for update in link.carry(output)))
        vocoder.drain()
        assert {stage.finish(name).reason for stage in (talker, vocoder) for name in names} == {"stop"}
        return [
            torch.cat([i.samples.cpu() for i in vocoder.items(name) if isinstance(i, AudioChunk)]) for name in names
        ]


def pieces(stage, name):
    """For each piece of text, the voice that the vocoder is told of and the speech tokens."""
    found = []
    for item in stage.items(name):
        if isinstance(item, StageMetadata):
            found.append(([item.payload[part].flatten().tolist() for part in ("tokens", "mel", "speaker")], []))
        elif isinstance(item, Frames):
            found[-1][1].extend(item.data.tolist())
    return found


def assert_speaks_as_the_cpu_does(folder, platform):
    """Both stages in float32, for a batch with each kind of prompt."""
    said = [utterance("Hi.", 0, "Yes."), utterance("Oh.", 1, None, "Be slow."), utterance("So.", 2)]
    expected, actual = (Cloner(folder, where).sound(*said) for where in (load_platform("cpu"), platform))
    assert all(samples.std() > 0.01 for samples in expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-3)
