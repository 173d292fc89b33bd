"""CosyVoice3's second stage, speech tokens to sound, without its weights."""

import math

import torch

from omnirt.device.platform import Platform
from omnirt.loader.checkpoint import Checkpoint
from omnirt.loader.weights import Weights
from omnirt.models.common.token2wav.solver import TIMES
from omnirt.models.cosyvoice3.config import read_config
from omnirt.models.cosyvoice3.flow import MOST_FRAMES, Conditioning, Flow
from omnirt.models.cosyvoice3.hift import Hift, context_frames, held_frames
from omnirt.models.cosyvoice3.vocoder_edge import MOST_BLOCKS, TokenEdge
from omnirt.models.cosyvoice3.vocoder_layout import FLOW_FILE, HIFT_FILE, flow_shapes, hift_shapes
from omnirt.models.cosyvoice3.vocoder_model import BATCH_SIZE, Vocoder
from omnirt.pipelines.base import StageSpec
from omnirt.protocol.stage import Payload, Snapshot, Update
from omnirt.runner.input_processor import StageInputProcessor


class VocoderSpec(StageSpec):
    name = "code2wav"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.config = read_config(checkpoint)

    def weight_bytes(self, dtype: torch.dtype) -> int:
        """What stays loaded, the tables of noise included."""
        flow, hift = self.config.flow, self.config.hift
        total = 4 * MOST_FRAMES * (flow.output_size + hift.frame_samples)
        for name, shape in flow_shapes(flow).items():
            if "norm.linear" in name or "norm_out" in name:  # Only their results for each time are kept.
                total += 4 * (len(TIMES) - 1) * shape[0] * name.endswith("bias")
            elif "time_embed" not in name:
                total += dtype.itemsize * math.prod(shape)
        for name, shape in hift_shapes(hift).items():
            total += (8 if name.startswith("f0_predictor") else 4) * math.prod(shape)
        return total

    def working_bytes(self, dtype: torch.dtype, requests: int, rows: int) -> int:
        """The flow and HiFT take turns, and a request keeps only a few mel frames between steps."""
        dit, hift = self.config.flow.decoder.estimator, self.config.hift
        per_frame = 4 * 3 * dit.dim + dtype.itemsize * (5 * dit.heads * dit.dim_head + 2 * dit.ff_mult * dit.dim)
        mask = MOST_FRAMES * (1 + dtype.itemsize)  # Attention makes a copy to add.
        flow = 2 * MOST_FRAMES * (per_frame + mask + 4 * 12 * hift.in_channels)
        window = (MOST_BLOCKS + 1) * dit.static_chunk_size + context_frames(hift) + held_frames(hift) + 16
        widest = max(
            math.prod(hift.upsample_rates[:stage]) * max(hift.base_channels >> stage, hift.istft_params.n_fft + 2)
            for stage in range(len(hift.upsample_rates) + 1)
        )
        # HiFT has ten of its widest activations at once, and the convolutions' workspaces.
        return max(flow, min(requests, BATCH_SIZE) * window * 4 * 14 * widest)

    def download(self) -> None:
        for name in (FLOW_FILE, HIFT_FILE):
            self.checkpoint.file(name)

    def load(self, platform: Platform, dtype: torch.dtype) -> Vocoder:
        config, flow = self.config, Weights(self.checkpoint, platform, dtype, FLOW_FILE)
        for name, shape in flow_shapes(config.flow).items():
            flow.stored(name, *shape)
        hift = Hift(config.hift, Weights(self.checkpoint, platform, torch.float32, HIFT_FILE), MOST_FRAMES)
        return Vocoder(config, platform, Flow(config.flow, flow), hift)

    def warm_up_input(self) -> Update:
        flow, tokens = self.config.flow, torch.zeros(8, dtype=torch.int64)
        mel = torch.zeros(len(tokens) * flow.token_mel_ratio, flow.output_size)
        voice = Conditioning(tokens, mel, torch.ones(flow.spk_embed_dim))
        return Snapshot({"voice": voice, "tokens": tokens, "count": len(tokens)})

    def input_processor(self, options: Payload) -> StageInputProcessor:
        return TokenEdge(self.config.flow)
