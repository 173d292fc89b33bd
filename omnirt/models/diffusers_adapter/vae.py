"""Decodes latents to pixels with any of the adapter's VAEs: at once, or in tiles that are split over ranks."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from omnirt.device.platform import VaeTile
from omnirt.errors import ConfigError
from omnirt.parallel.sharding import map_tiles
from omnirt.pipelines.diffusion import LoadContext
from omnirt.protocol.outputs import Frames
from omnirt.runner.denoising import StepIterator

_FRAMES_PER_ITEM = 8


def default_tile(vae: Any) -> VaeTile:
    """Return the tile that diffusers' `enable_tiling` uses."""
    if _is_causal(vae):
        return VaeTile(vae.tile_sample_min_height, vae.tile_sample_min_height - vae.tile_sample_stride_height)
    return VaeTile(vae.tile_sample_min_size, int(vae.tile_sample_min_size * vae.tile_overlap_factor))


def _is_causal(vae: Any) -> bool:
    """True for Wan's causal video VAE, and for Qwen-Image's, which derives from it."""
    return hasattr(vae, "temperal_upsample")


class VaeDecoder:
    """Calls the VAE's submodules directly: its `decode` keeps a video's state on the module and cannot be paused."""

    def __init__(self, vae: Any, scale: int, context: LoadContext) -> None:
        """A latent covers `scale` pixels a side."""
        self._vae, self._scale, self._platform, self._mesh = vae, scale, context.platform, context.mesh
        self._patch = vae.config.get("patch_size") or 1  # Wan 2.2's decoder outputs patches of pixels as channels.
        tiling = context.diffusion_config.tiling or context.mesh.vae.size > 1
        self._tile = tile = (context.platform.vae_tile or default_tile(vae)) if tiling else None
        if tile and (tile.size % scale or tile.overlap % scale or not 0 <= tile.overlap < tile.size):
            raise ConfigError(f"this VAE needs tiles and a smaller overlap in multiples of {scale} pixels, not {tile}")

    def decode(self, latents: Tensor) -> StepIterator:
        """Yield the frames of `latents`, which are [1, channels, frames, height, width] on the host."""
        tile = self._tile if self._tile and max(latents.shape[-2:]) * self._scale > self._tile.size else None
        if self._mesh.world.rank >= (self._mesh.vae.size if tile else 1):
            return
        latents = self._platform.upload(self._denormalize(latents.to(self._vae.dtype)))
        if tile:
            yield from self._decode_tiled(latents, tile)
            return
        for chunk in self._decode_chunks(latents):
            yield [Frames(self._to_pixels(chunk))]

    def _denormalize(self, latents: Tensor) -> Tensor:
        config = self._vae.config
        if not _is_causal(self._vae):
            shifted: Tensor = latents / config.scaling_factor + (config.shift_factor or 0.0)
            return shifted
        mean, std = (latents.new_tensor(x).view(-1, 1, 1, 1) for x in (config.latents_mean, config.latents_std))
        return latents / std.reciprocal() + mean  # rounds as diffusers does

    def _decode_chunks(self, latents: Tensor) -> Iterator[Tensor]:
        """Yield [channels, frames, height, width] for each latent frame."""
        vae = self._vae
        if not _is_causal(vae):
            image = latents[:, :, 0]
            yield vae.decoder(vae.post_quant_conv(image) if vae.post_quant_conv else image).transpose(0, 1)
            return
        convolutions = sum(isinstance(module, torch.nn.Conv3d) for module in vae.decoder.modules())
        cache = [None] * convolutions if latents.shape[2] > 1 else None  # It would triple one image's memory.
        for index, frame in enumerate(latents.split(1, 2)):
            kwargs = {"first_chunk": not index} if "is_residual" in vae.config else {}
            yield vae.decoder(vae.post_quant_conv(frame), feat_cache=cache, feat_idx=[0], **kwargs)[0]

    def _decode_tiled(self, latents: Tensor, tile: VaeTile) -> StepIterator:
        """Decode one tile on each rank per step. The device keeps only the borders that later tiles blend with."""
        group, (height, width) = self._mesh.vae, latents.shape[-2:]
        size, stride = tile.size // self._scale, (tile.size - tile.overlap) // self._scale
        overlap, crop = tile.overlap // self._patch, (tile.size - tile.overlap) // self._patch
        corners = list(product(range(0, height, stride), range(0, width, stride)))
        bottom_borders: dict[int, Tensor] = {}  # by column
        right_border = pixels = None
        for start in range(0, len(corners), group.size):
            batch = corners[start : start + group.size]

            def decode(index: int, batch: list[tuple[int, int]] = batch) -> Tensor:
                top, left = batch[index]
                return torch.cat(list(self._decode_chunks(latents[..., top : top + size, left : left + size])), 1)

            for (top, left), decoded in zip(
                batch, map_tiles(decode, len(batch), group, everywhere=False), strict=False
            ):
                if top:
                    _blend(bottom_borders[left], decoded, -2)
                if left and right_border is not None:
                    _blend(right_border, decoded, -1)
                bottom_borders[left], right_border = _border(decoded, -2, overlap), _border(decoded, -1, overlap)
                block = self._to_pixels(decoded[..., :crop, :crop])
                if pixels is None:
                    pixels = block.new_empty(len(block), height * self._scale, width * self._scale, block.shape[-1])
                y, x = top * self._scale, left * self._scale
                pixels[:, y : y + block.shape[1], x : x + block.shape[2]] = block
            yield []
        for frames in () if pixels is None else pixels.split(_FRAMES_PER_ITEM):
            yield [Frames(frames.clone())]

    def _to_pixels(self, decoded: Tensor) -> Tensor:
        """Return [frames, height, width, 3] uint8 on the host."""
        quantized = (decoded * 0.5 + 0.5).clamp(0, 1).float().mul(255).round().to(torch.uint8)
        (patches,) = self._platform.download(quantized)()
        return rearrange(patches, "(c pw ph) f h w -> f (h ph) (w pw) c", ph=self._patch, pw=self._patch).contiguous()


def _border(tile: Tensor, dim: int, overlap: int) -> Tensor:
    extent = min(tile.shape[dim], overlap)
    return tile.narrow(dim, tile.shape[dim] - extent, extent).clone()


def _blend(previous: Tensor, tile: Tensor, dim: int) -> None:
    """Cross-fade the end of `previous` into the start of `tile`, in place."""
    if extent := min(previous.shape[dim], tile.shape[dim]):
        weight = (torch.arange(extent, device=tile.device) / extent).view(-1, *[1] * (-1 - dim))
        start = tile.narrow(dim, 0, extent)
        start.copy_(previous.narrow(dim, previous.shape[dim] - extent, extent) * (1 - weight) + start * weight)
