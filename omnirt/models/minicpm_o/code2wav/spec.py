"""Code2wav as a stage: its memory needs, and how to load it."""

import torch

from omnirt.device.platform import Platform
from omnirt.loader.checkpoint import Checkpoint
from omnirt.loader.weights import Weights
from omnirt.models.common.token2wav.voices import VoiceCache, VoiceRecording, voice_cache_bytes, voice_encoder_bytes
from omnirt.models.common.token2wav.weights import check_shapes
from omnirt.models.minicpm_o.code2wav.config import (
    FLOW_FILE,
    HIFT_FILE,
    MEL,
    SAMPLE_RATE,
    SILENCE,
    VOICE_ENCODER_FILES,
    VOICE_FILES,
    WINDOW,
    device_weight_bytes,
    flow_shapes,
    read_config,
    step_bytes,
    turn_bytes,
    voice_prompt_bytes,
)
from omnirt.models.minicpm_o.code2wav.flow import Flow
from omnirt.models.minicpm_o.code2wav.hift import HiFT
from omnirt.models.minicpm_o.code2wav.input_processor import CodeWindowProcessor
from omnirt.models.minicpm_o.code2wav.model import Code2Wav
from omnirt.models.minicpm_o.code2wav.voices import BuiltinVoices, cut_prompt
from omnirt.models.minicpm_o.payloads import Code2WavOptions, CodeWindow
from omnirt.pipelines.base import StageSetup, StageSpec
from omnirt.protocol.inputs import ReferenceAudio
from omnirt.protocol.payload import Payload, from_payload, to_payload
from omnirt.protocol.sampling import SamplingParams
from omnirt.protocol.stage import Snapshot, StageRequest, Update
from omnirt.runner.input_processor import StageInputProcessor
from omnirt.runner.stage import Stage

_SPARE_VOICES = 1  # prefilled, beyond one for each request


class Code2WavSpec(StageSpec):
    name = "code2wav"
    fixed_dtype = torch.float32  # as the reference code runs it
    reference_sample_rate = SAMPLE_RATE

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.config = read_config(checkpoint)
        self.voices = BuiltinVoices(checkpoint)

    def stage_request(
        self, stage: int, voice: str | ReferenceAudio, duplex: bool, sampling: SamplingParams
    ) -> StageRequest:
        recording = self._recording(voice)
        options = to_payload(Code2WavOptions(recording.key, duplex))
        return StageRequest(stage, sampling, processor_options=options, prepare=to_payload(recording), emits=True)

    def weight_bytes(self, dtype: torch.dtype) -> int:
        return device_weight_bytes(self.config) + voice_encoder_bytes(self.checkpoint, VOICE_ENCODER_FILES)

    def working_bytes(self, dtype: torch.dtype, requests: int, tokens: int) -> int:
        """Each request may be in the middle of a turn, in a voice of its own."""
        flow = self.config.flow
        caches = requests * turn_bytes(flow) + (requests + _SPARE_VOICES) * voice_prompt_bytes(flow)
        return caches + step_bytes(self.config, min(requests, Code2Wav.batch_size)) + voice_cache_bytes(requests)

    def download(self) -> None:
        for name in (FLOW_FILE, HIFT_FILE, *VOICE_ENCODER_FILES, *VOICE_FILES.values()):
            self.checkpoint.file(name)

    def build(self, setup: StageSetup) -> Stage:
        return setup.make_runner(self.load(setup.platform, setup.dtype, setup.scheduler_config.max_num_seqs))

    def load(self, platform: Platform, dtype: torch.dtype, requests: int = Code2Wav.batch_size) -> Code2Wav:
        from omnirt.models.common.token2wav.features import VoiceEncoder

        config = self.config
        flow_weights = Weights(self.checkpoint, platform, torch.float32, FLOW_FILE)
        hift_weights = Weights(self.checkpoint, platform, torch.float32, HIFT_FILE)
        check_shapes(flow_weights, flow_shapes(config.flow))
        tokenizer, speaker_encoder = map(self.checkpoint.file, VOICE_ENCODER_FILES)
        encoder = VoiceEncoder(MEL, tokenizer, speaker_encoder, platform.host_threads())
        voices = VoiceCache(lambda samples: cut_prompt(encoder(samples), config.flow))
        voices.add(self._recording(self.voices.default))  # The warm-up then prefills it.
        flow, hift = Flow(config.flow, flow_weights), HiFT(config.hift, hift_weights)
        return Code2Wav(flow, hift, voices, config.flow.vocab_size, requests + _SPARE_VOICES)

    def warm_up_input(self) -> Update:
        return Snapshot(to_payload(CodeWindow([SILENCE] * WINDOW, self._recording(self.voices.default).key, epoch=0)))

    def input_processor(self, options: Payload) -> StageInputProcessor:
        return CodeWindowProcessor(from_payload(options, Code2WavOptions))

    def _recording(self, voice: str | ReferenceAudio) -> VoiceRecording:
        return VoiceRecording.from_samples(self.voices.reference(voice).samples)
