"""MiniCPM-o's last stage, codes to sound in the voice of a recording, without its weights."""

from contextlib import suppress

import torch

from omnirt.device.platform import Platform
from omnirt.errors import InvalidRequestError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.loader.weights import Weights
from omnirt.models.common.token2wav.voices import Voices, networks_bytes, recording, voices_bytes
from omnirt.models.minicpm_o import code2wav_memory as memory
from omnirt.models.minicpm_o.code2wav_config import (
    FLOW_FILE,
    HIFT_FILE,
    MEL,
    NETWORKS,
    SAMPLE_RATE,
    SILENCE,
    VOICE_FILES,
    WINDOW,
    read_config,
)
from omnirt.models.minicpm_o.code2wav_edge import WindowEdge
from omnirt.models.minicpm_o.code2wav_layout import flow_shapes
from omnirt.models.minicpm_o.code2wav_model import BATCH_SIZE, Code2Wav
from omnirt.models.minicpm_o.flow import Flow
from omnirt.models.minicpm_o.hift import Hift
from omnirt.models.minicpm_o.voice_prompts import prompt_of
from omnirt.models.minicpm_o.voices import OwnVoices
from omnirt.pipelines.base import StageSetup, StageSpec
from omnirt.protocol.inputs import ReferenceAudio
from omnirt.protocol.stage import Payload, SamplingParams, Snapshot, StageRequest, Update
from omnirt.runner.input_processor import StageInputProcessor
from omnirt.runner.stage import Stage

_SPARE_VOICES = 1  # primed, beyond one for each request


class Code2WavSpec(StageSpec):
    name = "code2wav"
    fixed_dtype = torch.float32  # as the makers run it
    reference_rate = SAMPLE_RATE

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.config = read_config(checkpoint)
        self._own = OwnVoices(checkpoint)

    def voices(self) -> list[str]:
        return self._own.names()

    def find_voice(self, name: str) -> str:
        return self._own.find(name)

    def prefer(self, name: str) -> None:
        """Make it the default. Any other name is that of a stored voice, which the engine finds."""
        with suppress(InvalidRequestError):
            self._own.default = self.find_voice(name)

    def reference(self, voice: str | ReferenceAudio) -> ReferenceAudio:
        """At `reference_rate`."""
        return self._own.reference(voice) if isinstance(voice, str) else voice

    def hop(self, stage: int, voice: str | ReferenceAudio, duplex: bool, sampling: SamplingParams) -> StageRequest:
        recorded = recording(self.reference(voice).samples)
        return StageRequest(
            stage,
            sampling,
            processor_options={"voice": recorded["voice"], "duplex": duplex},
            prepare=recorded,
            emits=True,
        )

    def weight_bytes(self, dtype: torch.dtype) -> int:
        return memory.weight_bytes(self.config) + networks_bytes(self.checkpoint, NETWORKS)

    def working_bytes(self, dtype: torch.dtype, requests: int, rows: int) -> int:
        """Each request may be in the middle of a turn, in a voice of its own."""
        flow = self.config.flow
        kept = requests * memory.turn_bytes(flow) + (requests + _SPARE_VOICES) * memory.voice_bytes(flow)
        return kept + memory.step_bytes(self.config, min(requests, BATCH_SIZE)) + voices_bytes(requests)

    def download(self) -> None:
        for name in (FLOW_FILE, HIFT_FILE, *NETWORKS, *VOICE_FILES.values()):
            self.checkpoint.file(name)

    def build(self, setup: StageSetup) -> Stage:
        return setup.runner(self.load(setup.platform, setup.dtype, setup.scheduler_config.max_num_seqs))

    def load(self, platform: Platform, dtype: torch.dtype, requests: int = BATCH_SIZE) -> Code2Wav:
        from omnirt.models.common.token2wav.front_end import FrontEnd

        config = self.config
        flow, hift = (Weights(self.checkpoint, platform, torch.float32, file) for file in (FLOW_FILE, HIFT_FILE))
        for name, shape in flow_shapes(config.flow).items():
            flow.stored(name, *shape)
        tokenizer, encoder = map(self.checkpoint.file, NETWORKS)
        front_end = FrontEnd(MEL, tokenizer, encoder, platform.host_threads())
        voices = Voices(lambda samples: prompt_of(front_end(samples), config.flow))
        voices.add(self._default())  # The warm-up then primes it.
        networks = Flow(config.flow, flow), Hift(config.hift, hift)
        return Code2Wav(*networks, voices, config.flow.vocab_size, requests + _SPARE_VOICES)

    def warm_up_input(self) -> Update:
        return Snapshot({"codes": [SILENCE] * WINDOW, "voice": self._default()["voice"], "epoch": 0})

    def input_processor(self, options: Payload) -> StageInputProcessor:
        return WindowEdge(options["voice"], options["duplex"])

    def _default(self) -> Payload:
        return recording(self.reference(self._own.default).samples)
