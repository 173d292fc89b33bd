"""Code2wav as a stage: its memory needs for the longest voice and window, and how to load it."""

import math

import torch

from omnirt.device.platform import Platform
from omnirt.loader.checkpoint import Checkpoint
from omnirt.loader.weights import Weights
from omnirt.models.common.token2wav.flow import MASK_ALIGNMENT, STEPS, round_up
from omnirt.models.common.token2wav.hift import activation_bytes
from omnirt.models.common.token2wav.voices import VoiceCache, VoiceRecording, voice_cache_bytes, voice_encoder_bytes
from omnirt.models.common.token2wav.weights import check_shapes, hift_shapes
from omnirt.models.minicpm_o.code2wav.config import (
    CODE_FRAMES,
    CONV_CACHE,
    EXTRA_FRAMES,
    FLOW_FILE,
    HIFT_FILE,
    MAX_FRAMES,
    MEL,
    SAMPLE_RATE,
    SILENCE,
    VOICE_ENCODER_FILES,
    VOICE_FILES,
    VOICE_FRAMES,
    WINDOW,
    WINDOW_FRAMES,
    Code2WavConfig,
    FlowConfig,
    flow_shapes,
    read_config,
)
from omnirt.models.minicpm_o.code2wav.flow import Flow
from omnirt.models.minicpm_o.code2wav.hift import OVERLAP, HiFT
from omnirt.models.minicpm_o.code2wav.input_processor import CodeWindowProcessor
from omnirt.models.minicpm_o.code2wav.model import BATCH_SIZE, Code2Wav
from omnirt.models.minicpm_o.code2wav.voices import BuiltinVoices, cut_prompt
from omnirt.models.minicpm_o.payloads import Code2WavOptions, CodeWindow
from omnirt.pipelines.base import StageSetup, StageSpec
from omnirt.protocol.inputs import ReferenceAudio
from omnirt.protocol.stage import Payload, SamplingParams, Snapshot, StageRequest, Update, from_payload, to_payload
from omnirt.runner.input_processor import StageInputProcessor
from omnirt.runner.stage import Stage

_SPARE_VOICES = 1  # prefilled, beyond one for each request
_FLOAT_BYTES = 4


class Code2WavSpec(StageSpec):
    """MiniCPM-o's last stage."""

    name = "code2wav"
    fixed_dtype = torch.float32  # as the reference code runs it
    reference_rate = SAMPLE_RATE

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
        return caches + _step_bytes(self.config, min(requests, BATCH_SIZE)) + voice_cache_bytes(requests)

    def download(self) -> None:
        for name in (FLOW_FILE, HIFT_FILE, *VOICE_ENCODER_FILES, *VOICE_FILES.values()):
            self.checkpoint.file(name)

    def build(self, setup: StageSetup) -> Stage:
        return setup.runner(self.load(setup.platform, setup.dtype, setup.scheduler_config.max_num_seqs))

    def load(self, platform: Platform, dtype: torch.dtype, requests: int = BATCH_SIZE) -> Code2Wav:
        from omnirt.models.common.token2wav.voice_encoder import VoiceEncoder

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


def device_weight_bytes(config: Code2WavConfig) -> int:
    """The memory that stays allocated. Of the layers that see only times or distances, only the results are kept."""
    total = sum(map(math.prod, hift_shapes(config.hift).values()))
    for name, shape in flow_shapes(config.flow).items():
        if "adaLN" in name:
            total += STEPS * shape[0] * name.endswith("bias")
        elif "linear_pos" in name:
            total += 2 * MAX_FRAMES * shape[0]
        elif "t_embedder" not in name:
            total += math.prod(shape)
    return _FLOAT_BYTES * total


def voice_prompt_bytes(config: FlowConfig) -> int:
    return _cache_bytes(config, VOICE_FRAMES, VOICE_FRAMES)


def turn_bytes(config: FlowConfig) -> int:
    """A turn's cache, beside the voice's that it shares. A window that is partly trimmed stays allocated whole."""
    return _cache_bytes(config, VOICE_FRAMES + WINDOW_FRAMES, VOICE_FRAMES + EXTRA_FRAMES)


def _step_bytes(config: Code2WavConfig, batch: int) -> int:
    flow = config.flow
    # The conformer's KV is copied to be padded, and again to be trimmed.
    new_cache = _cache_bytes(flow, WINDOW_FRAMES, 3 * MAX_FRAMES)
    peak = max(
        activation_bytes(config.hift, OVERLAP + WINDOW_FRAMES), _dit_forward_bytes(flow, WINDOW_FRAMES, MAX_FRAMES)
    )
    return max(batch * (new_cache + peak), _dit_forward_bytes(flow, VOICE_FRAMES, VOICE_FRAMES))


def _cache_bytes(config: FlowConfig, dit_frames: int, encoder_frames: int) -> int:
    dit, encoder = config.decoder.estimator, config.encoder
    dit_cache = STEPS * 2 * dit.depth * 2 * (dit_frames * dit.num_heads * dit.head_dim + CONV_CACHE * dit.hidden_size)
    kv = encoder.num_blocks * encoder_frames // CODE_FRAMES + encoder.num_up_blocks * encoder_frames + CONV_CACHE
    return _FLOAT_BYTES * (dit_cache + kv * 2 * encoder.output_size)


def _dit_forward_bytes(config: FlowConfig, frames: int, keys: int) -> int:
    """One sequence at one step: its KV, its convolutions' inputs twice, a block's activations, and its scores."""
    dit, keys = config.decoder.estimator, round_up(keys, MASK_ALIGNMENT)
    kv = 2 * dit.depth * keys * dit.num_heads * dit.head_dim
    activations = (frames + CONV_CACHE) * dit.hidden_size * (4 * dit.depth + 10 + 2 * math.ceil(dit.mlp_ratio))
    return _FLOAT_BYTES * 2 * (kv + activations + 3 * dit.num_heads * frames * keys)
