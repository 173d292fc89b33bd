"""What the largest request that `review` accepts needs of one rank's device, beside the weights."""

from dataclasses import dataclass
from typing import Any

import torch

from omnirt.models.diffusion.adapter.decoding import own_tile
from omnirt.models.diffusion.adapter.layout import FRAMES_A_LATENT, PATCH, Layout
from omnirt.models.diffusion.base import Arrangement


@dataclass(frozen=True, slots=True)
class Need:
    peak: int
    held: int  # between its steps


def denoising(layout: Layout, arrangement: Arrangement, config: Any, dtype: torch.dtype) -> Need:
    family, degrees = layout.family, arrangement.degrees
    latent_frames = round(family.most_seconds * family.fps) // FRAMES_A_LATENT + 1
    rows = min(family.most_rows, family.most_pixels // (layout.scale * PATCH) ** 2 * latent_frames)
    rows += max(reader.tokens for reader in family.readers)
    width = config.num_attention_heads * config.attention_head_dim
    whole, own = rows * width, rows * width // (degrees.ulysses * degrees.ring)
    held = 6 * own * dtype.itemsize  # Any request may ask for the step cache.
    return Need(held + 3 * whole * dtype.itemsize + own * (12 + 12 * dtype.itemsize), held)


def decoding(layout: Layout, arrangement: Arrangement, vae: Any, dtype: torch.dtype) -> Need:
    family, tile = layout.family, own_tile(vae)
    pixels = tile.size**2 if arrangement.tiling or arrangement.degrees.vae > 1 else family.most_pixels
    channels = vae.decoder.conv_out.in_channels * dtype.itemsize
    return Need(pixels * channels * 8, 0)
