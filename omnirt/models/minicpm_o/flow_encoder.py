"""Windows of codes to what the flow is conditioned on: attention at the rate of codes, then at that of frames."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.loader.weights import Weights
from omnirt.models.minicpm_o.code2wav_config import CODE_FRAMES, EXTRA_FRAMES, LOOK_AHEAD, MOST_FRAMES, FlowConfig
from omnirt.models.minicpm_o.code2wav_layout import TAIL
from omnirt.models.minicpm_o.flow_layers import Convolution, Norm, key_mask

_BLOCK_EPS = 1e-12


@dataclass(frozen=True, slots=True)
class EncoderPast:
    codes: Tensor  # [layers, codes, 2 * width]: keys and values, oldest first
    frames: Tensor  # [layers, frames, 2 * width]
    tails: Tensor  # [2, TAIL, width]: the last inputs of the two causal convolutions

    def trimmed(self, voice_frames: int) -> "EncoderPast":
        """The makers store the codes' entries twice in a row, cut that as they do the frames', and read half of it."""
        codes, frames = (
            torch.cat([entries[:, :voice_frames], entries[:, -EXTRA_FRAMES:]], 1)
            for entries in (self.codes.repeat(1, CODE_FRAMES, 1), self.frames)
        )
        return EncoderPast(codes[:, : frames.shape[1] // CODE_FRAMES].clone(), frames, self.tails)


class Encoder:
    def __init__(self, config: FlowConfig, weights: Weights) -> None:
        sizes, self._platform = config.encoder, weights.platform
        width, device = sizes.output_size, weights.platform.device
        embedded = _Entry(weights, "encoder.embed")(weights["input_embedding.weight"])
        self._embedding = F.pad(embedded, (0, 0, 0, 1))  # The last row is what a final window looks ahead at.
        self._ahead, self._behind = (Convolution(weights, f"encoder.pre_lookahead_layer.conv{n}") for n in (1, 2))
        self._up, self._up_entry = Convolution(weights, "encoder.up_layer.conv"), _Entry(weights, "encoder.up_embed")
        distances = _distances(width).to(device)
        self._code_blocks, self._frame_blocks = (
            [_Block(weights, f"encoder.{stack}.{index}", distances) for index in range(depth)]
            for stack, depth in (("encoders", sizes.num_blocks), ("up_encoders", sizes.num_up_blocks))
        )
        self._norm, self._output = Norm(weights, "encoder.after_norm"), weights.linear("encoder_proj")
        shapes = (sizes.num_blocks, 0, 2 * width), (sizes.num_up_blocks, 0, 2 * width), (2, TAIL, width)
        self.start = EncoderPast(*(torch.zeros(shape, device=device) for shape in shapes))

    def __call__(
        self, windows: Sequence[Sequence[int]], counts: Sequence[int], pasts: Sequence[EncoderPast]
    ) -> tuple[Tensor, list[EncoderPast]]:
        """[rows, frames, bins] for that many codes of each window; what follows a row's end means nothing."""
        width, nothing = max(counts) + LOOK_AHEAD, len(self._embedding) - 1
        codes = torch.tensor([[*window, *[nothing] * (width - len(window))] for window in windows])
        embedded = F.embedding(self._platform.upload(codes), self._embedding)
        tails = torch.stack([past.tails for past in pasts])
        ahead = torch.cat([tails[:, 0], F.leaky_relu(self._ahead(embedded))], 1)
        hidden = self._behind(ahead) + embedded[:, :-LOOK_AHEAD]
        by_code = self._attend(self._code_blocks, hidden, counts, [past.codes for past in pasts])
        slow = torch.cat([tails[:, 1], hidden], 1)
        hidden = self._up_entry(self._up(slow.repeat_interleave(CODE_FRAMES, 1)))
        frames = [CODE_FRAMES * count for count in counts]
        by_frame = self._attend(self._frame_blocks, hidden, frames, [past.frames for past in pasts])
        ends = (torch.stack([ahead[row, n : n + TAIL], slow[row, n : n + TAIL]]) for row, n in enumerate(counts))
        return self._output(self._norm(hidden)), list(map(EncoderPast, by_code, by_frame, ends))

    def _attend(
        self, blocks: Sequence["_Block"], hidden: Tensor, counts: Sequence[int], pasts: Sequence[Tensor]
    ) -> list[Tensor]:
        """It adds to `hidden`. The pasts are padded at their starts, so that distances are the same in every row."""
        steps, longest = hidden.shape[1], max(past.shape[1] for past in pasts)
        spans = [(longest - past.shape[1], longest + count) for past, count in zip(pasts, counts, strict=True)]
        entries = torch.stack([F.pad(past, (0, 0, longest - past.shape[1], steps)) for past in pasts], 1)
        mask = self._platform.upload(key_mask(spans, longest + steps))
        places = self._platform.upload(torch.arange(longest + steps) + torch.arange(steps).flip(0)[:, None])
        for block, own in zip(blocks, entries, strict=True):
            block.add_to(hidden, own, places, mask)
        return [entries[:, row, start:end].clone() for row, (start, end) in enumerate(spans)]


class _Entry:
    def __init__(self, weights: Weights, name: str) -> None:
        self._linear, self._norm = weights.linear(f"{name}.out.0"), Norm(weights, f"{name}.out.1")

    def __call__(self, x: Tensor) -> Tensor:
        return self._norm(self._linear(x)) * math.sqrt(x.shape[-1])


class _Block:
    """Attention with relative positions, as in Transformer-XL."""

    def __init__(self, weights: Weights, name: str, distances: Tensor) -> None:
        attention = f"{name}.self_attn"
        self._norm, self._ff_norm = (Norm(weights, f"{name}.norm_{part}", _BLOCK_EPS) for part in ("mha", "ff"))
        self._qkv = weights.linear(*(f"{attention}.linear_{part}" for part in "qkv"))
        self._out = weights.linear(f"{attention}.linear_out")
        self._up, self._down = (weights.linear(f"{name}.feed_forward.w_{index}") for index in (1, 2))
        self._content_bias, self._distance_bias = (weights[f"{attention}.pos_bias_{part}"][:, None] for part in "uv")
        self._heads, _, head_dim = self._content_bias.shape
        projected = F.linear(distances, weights[f"{attention}.linear_pos.weight"]) / math.sqrt(head_dim)
        self._distances = projected.T.unflatten(0, (self._heads, head_dim)).contiguous()

    def add_to(self, hidden: Tensor, entries: Tensor, places: Tensor, mask: Tensor) -> None:
        """The new keys and values go to the end of `entries`."""
        (rows, steps, width), total = hidden.shape, entries.shape[1]
        queries, entries[:, -steps:] = self._qkv(self._norm(hidden)).split([width, 2 * width], 2)
        queries = queries.unflatten(2, (self._heads, -1)).transpose(1, 2)
        keys, values = entries.unflatten(2, (2, self._heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        distances = self._distances.narrow(2, MOST_FRAMES - total, total + steps - 1)
        by_distance = (queries + self._distance_bias) @ distances
        bias = by_distance.gather(3, places.expand(rows, self._heads, -1, -1)) + mask
        attended = F.scaled_dot_product_attention(queries + self._content_bias, keys, values, bias)
        hidden += self._out(attended.transpose(1, 2).flatten(2))
        hidden += self._down(F.silu(self._up(self._ff_norm(hidden))))


def _distances(width: int) -> Tensor:
    """Sines and cosines of how far a key lies before its query, from `MOST_FRAMES - 1` down to the negative of that."""
    rates = torch.exp(torch.arange(0, width, 2) * (-math.log(10_000) / width))
    angles = torch.arange(MOST_FRAMES - 1, -MOST_FRAMES, -1)[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)
