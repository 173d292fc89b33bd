"""Speaks any text as a tone, with a number of samples for each character that the checkpoint sets."""

import json

import torch

from omnirt.core.request import StepOutput
from omnirt.pipelines.base import StageSpec
from omnirt.pipelines.speech_input import TextPiece
from omnirt.pipelines.tts import TTSPipeline
from omnirt.protocol.outputs import AudioChunk
from omnirt.protocol.payload import to_payload
from omnirt.protocol.stage import EndInput, Snapshot, StageRequest
from omnirt.runner.interfaces import StepwiseModel


def write_beep(folder, seed):
    (folder / "config.json").write_text(json.dumps({"model_type": "beep", "samples_per_character": 240}))


class BeepModel(StepwiseModel):
    payload_type = TextPiece
    takes_snapshots = True

    def __init__(self, samples_per_character):
        self._samples_per_character = samples_per_character

    def open(self, sampling):
        return object()

    def step(self, jobs):
        ((_, update),) = jobs
        if update is None:
            return [StepOutput(end="stop")]
        samples = torch.arange(len(update.payload.text) * self._samples_per_character).sin() / 2
        return [StepOutput([AudioChunk(samples, 24000)], end="stop")]


class BeepSpec(StageSpec):
    name = "tts"

    def weight_bytes(self, dtype):
        return 0

    def working_bytes(self, dtype, requests, tokens):
        return 2**20

    def download(self):
        pass

    def load(self, platform, dtype):
        return BeepModel(self.checkpoint.json("config.json")["samples_per_character"])


class BeepPipeline(TTSPipeline):
    def __init__(self, checkpoint, pronunciations):
        self.stages = [BeepSpec(checkpoint)]

    def speak(self, speech, first_stage, sampling):
        updates = [Snapshot(to_payload(TextPiece(speech.text))), EndInput()]
        return [StageRequest(first_stage, sampling[first_stage], updates, emits=True)]

    def speak_upstream(self, voice, first_stage, sampling, normalize):
        raise NotImplementedError

    def voices(self):
        return ["beep"]

    def find_voice(self, name):
        return "beep"

    def set_default_voice(self, name):
        pass
