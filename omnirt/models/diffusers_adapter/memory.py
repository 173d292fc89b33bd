"""What the largest request that `review` accepts needs of one rank's device, beside the weights."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from omnirt.models.common.diffusion.shapes import WIDEST
from omnirt.models.diffusers_adapter.decoding import own_tile
from omnirt.models.diffusers_adapter.layout import FRAMES_A_LATENT, PATCH, Layout
from omnirt.pipelines.diffusion import DiffusionConfig

# A decoder's peak, and what it holds between frames, in its last activations: counted on the meta device, rounded up.
_STILL, _VIDEO, _PATCHED_VIDEO = (10, 0), (56, 26), (90, 30)


@dataclass(frozen=True, slots=True)
class Need:
    peak: int
    held: int  # between its steps


def denoising(layout: Layout, diffusion_config: DiffusionConfig, config: Any, dtype: torch.dtype) -> Need:
    family, ranks = layout.family, diffusion_config.parallel_config.ulysses * diffusion_config.parallel_config.ring
    rows = min(family.most_rows, family.most_pixels // (layout.scale * PATCH) ** 2 * _latent_frames(layout))
    rows += max(reader.tokens for reader in family.readers)
    width = config.num_attention_heads * config.attention_head_dim
    inner = config.get("ffn_dim", 4 * width) // diffusion_config.parallel_config.tensor
    own = math.ceil(rows / ranks)
    block = own * ((6 * width + 2 * inner) * dtype.itemsize + 8 * width)  # Norms and rotations are float32.
    stream = own * width * dtype.itemsize
    shared = stream * (2 * ranks + 6) if ranks > 1 else 0  # the rows before they are shared out, and those in transit
    cache = stream * 2 * 2 * len(layout.denoisers)  # Any request may ask for it: two streams a guidance branch.
    return Need(block + shared + cache + 2 * stream, cache)


def decoding(layout: Layout, diffusion_config: DiffusionConfig, vae: Any, dtype: torch.dtype) -> Need:
    family, patch = layout.family, vae.config.get("patch_size") or 1
    plane = vae.decoder.conv_out.in_channels * dtype.itemsize // patch**2  # of the last activation, for each pixel
    peak, held = _STILL if family.medium == "image" else _VIDEO if patch == 1 else _PATCHED_VIDEO
    if not diffusion_config.tiling and diffusion_config.parallel_config.vae == 1:
        return Need(family.most_pixels * plane * peak, family.most_pixels * plane * held)
    tile = own_tile(vae)
    line = tile.size * 3 * dtype.itemsize * _latent_frames(layout) * FRAMES_A_LATENT  # of a decoded tile
    columns = math.ceil(math.sqrt(family.most_pixels * WIDEST) / (tile.size - tile.overlap))
    edges = (columns + 1) * tile.overlap * line
    return Need(
        tile.size**2 * plane * peak + (diffusion_config.parallel_config.vae + 3) * tile.size * line + edges, edges
    )


def _latent_frames(layout: Layout) -> int:
    return round(layout.family.most_seconds * layout.family.fps) // FRAMES_A_LATENT + 1
