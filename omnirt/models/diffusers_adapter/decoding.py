"""Latents to pixels, for the VAEs of all the families: whole, or in tiles that are spread over ranks."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

from omnirt.device.platform import VaeTile
from omnirt.errors import ConfigError
from omnirt.parallel.tiles import spread
from omnirt.pipelines.diffusion import LoadContext
from omnirt.protocol.stage import Frames
from omnirt.runner.denoising import StepIterator

_FRAMES_AN_ITEM = 8


def own_tile(vae: Any) -> VaeTile:
    """What diffusers' `enable_tiling` gives."""
    if _is_causal(vae):
        return VaeTile(vae.tile_sample_min_height, vae.tile_sample_min_height - vae.tile_sample_stride_height)
    return VaeTile(vae.tile_sample_min_size, int(vae.tile_sample_min_size * vae.tile_overlap_factor))


def _is_causal(vae: Any) -> bool:
    """Wan's is, and Qwen-Image's, which is made from it."""
    return hasattr(vae, "temperal_upsample")


class Decoder:
    """It calls the VAE's parts, since the VAE's own `decode` keeps a video's state on the module and cannot be left."""

    def __init__(self, vae: Any, scale: int, studio: LoadContext) -> None:
        """`scale` is in pixels to each side of a latent."""
        self._vae, self._scale, self._platform, self._mesh = vae, scale, studio.platform, studio.mesh
        self._patch = vae.config.get("patch_size") or 1  # pixels to each side of a place in the decoder's output
        tiling = studio.diffusion_config.tiling or studio.mesh.vae.size > 1
        self._tile = tile = (studio.platform.vae_tile or own_tile(vae)) if tiling else None
        if tile and (tile.size % scale or tile.overlap % scale or not 0 <= tile.overlap < tile.size):
            raise ConfigError(f"this VAE needs tiles and a smaller overlap in multiples of {scale} pixels, not {tile}")

    def strokes(self, latents: Tensor) -> StepIterator:
        """`latents` are [1, channels, frames, height, width], on the host."""
        tile = self._tile if self._tile and max(latents.shape[-2:]) * self._scale > self._tile.size else None
        if self._mesh.whole.rank >= (self._mesh.vae.size if tile else 1):
            return
        latents = self._platform.upload(self._unscaled(latents.to(self._vae.dtype)))
        if tile:
            yield from self._tiled(latents, tile)
            return
        for piece in self._pieces(latents):
            yield [Frames(self._pixels(piece))]

    def _unscaled(self, latents: Tensor) -> Tensor:
        config = self._vae.config
        if not _is_causal(self._vae):
            shifted: Tensor = latents / config.scaling_factor + (config.shift_factor or 0.0)
            return shifted
        mean, std = (latents.new_tensor(each).view(-1, 1, 1, 1) for each in (config.latents_mean, config.latents_std))
        return latents / std.reciprocal() + mean  # as diffusers rounds

    def _pieces(self, latents: Tensor) -> Iterator[Tensor]:
        """For each frame of latents, [channels, frames, height, width]."""
        vae = self._vae
        if not _is_causal(vae):
            still = latents[:, :, 0]
            yield vae.decoder(vae.post_quant_conv(still) if vae.post_quant_conv else still).transpose(0, 1)
            return
        convolutions = sum(isinstance(module, torch.nn.Conv3d) for module in vae.decoder.modules())
        past = [None] * convolutions if latents.shape[2] > 1 else None  # It would be two thirds of a still's memory.
        for index, frame in enumerate(latents.split(1, 2)):
            first = {"first_chunk": not index} if "is_residual" in vae.config else {}
            yield vae.decoder(vae.post_quant_conv(frame), feat_cache=past, feat_idx=[0], **first)[0]

    def _tiled(self, latents: Tensor, tile: VaeTile) -> StepIterator:
        """A tile on each rank a step. Of those that are done, the device keeps only edges for others to blend with."""
        group, (height, width) = self._mesh.vae, latents.shape[-2:]
        size, stride = tile.size // self._scale, (tile.size - tile.overlap) // self._scale
        overlap, kept = tile.overlap // self._patch, (tile.size - tile.overlap) // self._patch
        corners = list(product(range(0, height, stride), range(0, width, stride)))
        above: dict[int, Tensor] = {}
        beside = pixels = None
        for start in range(0, len(corners), group.size):
            some = corners[start : start + group.size]

            def decode(index: int, some: list[tuple[int, int]] = some) -> Tensor:
                top, left = some[index]
                return torch.cat(list(self._pieces(latents[..., top : top + size, left : left + size])), 1)

            for (top, left), made in zip(some, spread(decode, len(some), group, everywhere=False), strict=False):
                if top:
                    _blend(above[left], made, -2)
                if left and beside is not None:
                    _blend(beside, made, -1)
                above[left], beside = _end(made, -2, overlap), _end(made, -1, overlap)
                done = self._pixels(made[..., :kept, :kept])
                if pixels is None:
                    pixels = done.new_empty(len(done), height * self._scale, width * self._scale, done.shape[-1])
                pixels[:, top * self._scale :, left * self._scale :][:, : done.shape[1], : done.shape[2]] = done
            yield []
        for frames in () if pixels is None else pixels.split(_FRAMES_AN_ITEM):
            yield [Frames(frames.clone())]

    def _pixels(self, decoded: Tensor) -> Tensor:
        """[frames, height, width, 3] on the host. Wan 2.2's channels hold a patch of pixels, column by column."""
        levels = (decoded * 0.5 + 0.5).clamp(0, 1).float().mul(255).round().to(torch.uint8)
        patches: Tensor = self._platform.download(levels)()[0].unflatten(0, (-1, self._patch, self._patch))
        return patches.permute(3, 4, 2, 5, 1, 0).flatten(3, 4).flatten(1, 2).contiguous()


def _end(tile: Tensor, dim: int, overlap: int) -> Tensor:
    extent = min(tile.shape[dim], overlap)
    return tile.narrow(dim, tile.shape[dim] - extent, extent).clone()


def _blend(before: Tensor, tile: Tensor, dim: int) -> None:
    """Fade from the end of `before` into the beginning of `tile`."""
    if extent := min(before.shape[dim], tile.shape[dim]):
        weight = (torch.arange(extent, device=tile.device) / extent).view(-1, *[1] * (-1 - dim))
        edge = tile.narrow(dim, 0, extent)
        edge.copy_(before.narrow(dim, before.shape[dim] - extent, extent) * (1 - weight) + edge * weight)
