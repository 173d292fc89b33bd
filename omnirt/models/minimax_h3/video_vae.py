"""diffusers' video VAE, a few clips a step and with their tiles spread over ranks. No whole video is held as floats."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

from omnirt.device.platform import Platform
from omnirt.errors import ConfigError
from omnirt.parallel.group import Group
from omnirt.parallel.tiles import spread
from omnirt.protocol.stage import OutputItem

_PIXEL_MEAN, _PIXEL_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_POSTERIOR_SEED = 42


def clips_a_step(tiles: int, ranks: int) -> int:
    """As many as keep every rank busy, unless that takes many more tiles than there are ranks."""
    return min(ranks // math.gcd(ranks, tiles), max(2, -(-ranks // tiles)))


class Tiling:
    """Of one size of picture. The only user of the VAE's private names."""

    def __init__(self, vae: Any, height: int, width: int) -> None:
        self._vae = vae
        rows = vae._split_tiles(height, vae.tile_sample_min_height, vae.tile_sample_min_overlap_height)
        columns = vae._split_tiles(width, vae.tile_sample_min_width, vae.tile_sample_min_overlap_width)
        self._spans = list(product(zip(*rows[:2], strict=True), zip(*columns[:2], strict=True)))
        self._across, self._overlaps = len(columns[0]), (rows[2], columns[2])

    def __len__(self) -> int:
        return len(self._spans)

    def cut(self, clip: Tensor, index: int, shrunk: int) -> Tensor:
        """The last two axes of `clip` are `shrunk` times smaller than the picture's."""
        down, across = (slice(start // shrunk, (start + length) // shrunk) for start, length in self._spans[index])
        return clip[..., down, across]

    def stitch(self, tiles: Sequence[Tensor], shrunk: int) -> Tensor:
        rows = [tiles[first : first + self._across] for first in range(0, len(tiles), self._across)]
        clip: Tensor = self._vae._stitch_tiles(rows, *([size // shrunk for size in axis] for axis in self._overlaps))
        return clip

    def fade(self, earlier: Tensor, later: Tensor) -> Tensor:
        faded: Tensor = self._vae._blend(earlier, later, self._vae.frame_overlap, dim=-3)
        return faded


class VideoVae:
    def __init__(self, vae: Any, platform: Platform, group: Group) -> None:
        self._vae, self._platform, self._group = vae, platform, group
        self._scale: int = vae.spatial_compression_ratio
        if tile := platform.vae_tile:
            if tile.size % self._scale or tile.overlap % self._scale or not 0 < tile.overlap < tile.size:
                raise ConfigError(
                    f"MiniMax-H3 cannot use the {platform.name} platform's {tile}: both must be multiples of "
                    f"{self._scale}, and the overlap above 0 and below the size"
                )
            vae.enable_tiling(tile.size, tile.size, tile.overlap, tile.overlap)
        self._latent_mean, self._latent_std = _channels(vae.config.latents_mean), _channels(vae.config.latents_std)
        self._pixel_mean, self._pixel_std = (platform.upload(_channels(one)) for one in (_PIXEL_MEAN, _PIXEL_STD))

    def encode(self, frames: Tensor) -> Generator[list[OutputItem], None, Tensor]:
        """[frames, height, width, 3] uint8 to [1, channels, latent frames, height, width], both on the host.

        A video is cut to 17n + 5 frames, and its last clip filled with its last frame.
        """
        from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution

        vae, tiling = self._vae, Tiling(self._vae, *frames.shape[1:3])
        length = vae.config.clip_length if len(frames) > 1 else 1
        if len(frames) > 1:
            frames = frames[: max(1, (len(frames) - vae.tokens_chunk_size) // length) * length + vae.tokens_chunk_size]

        def tile(clip: int, index: int) -> Tensor:
            pixels = tiling.cut(frames[clip * length :][:length].permute(3, 0, 1, 2)[None], index, 1)
            pixels = torch.cat([pixels, pixels[:, :, -1:].expand(-1, -1, length - pixels.shape[2], -1, -1)], dim=2)
            scaled = (self._platform.upload(pixels).float().div(255.0) - self._pixel_mean) / self._pixel_std
            moments: Tensor = vae.quant_conv(vae.encoder(scaled))
            return moments

        clips: list[Tensor] = []
        for batch in self._spread(tile, -(-len(frames) // length), len(tiling), everywhere=True):
            clips += self._platform.download(*(tiling.stitch(tiles, self._scale) for tiles in batch))()
            yield []
        moments = torch.cat(clips, dim=2)
        if length > 1:
            moments = moments[:, :, : moments.shape[2] - vae.config.token_drop]
        latents: Tensor = DiagonalGaussianDistribution(moments).sample(torch.Generator().manual_seed(_POSTERIOR_SEED))
        return (latents.half().float() - self._latent_mean) / self._latent_std  # rounded as its makers do

    def decode(self, latents: Tensor) -> Iterator[list[Tensor]]:
        """For each step, the frames that it finished: uint8 on the host, and none but on the group's first rank."""
        vae, tiling = self._vae, Tiling(self._vae, latents.shape[3] * self._scale, latents.shape[4] * self._scale)
        latents = (latents * self._latent_std + self._latent_mean).to(vae.post_quant_conv.weight.dtype)
        stride, overlap = vae.tokens_chunk_size, vae.token_overlap
        left = (latents.shape[2] - overlap) // stride

        def tile(clip: int, index: int) -> Tensor:
            own = tiling.cut(latents[:, :, clip * stride :][:, :, : stride + overlap], index, self._scale)
            pixels: Tensor = vae.decoder(vae.post_quant_conv(self._platform.upload(own.contiguous())))
            return pixels

        tail = None
        for batch in self._spread(tile, left, len(tiling), everywhere=False):
            finished = []
            while batch:
                parts = tiling.stitch(batch.pop(0), 1).split(stride * vae.temporal_compression_ratio, dim=2)
                body, end = (part[:, :, vae.frame_pre_padding :] for part in parts)
                finished.append(self._bytes(body if tail is None else tiling.fade(tail, body)))
                tail, left = end.clone(), left - 1
                if not left:
                    finished.append(self._bytes(tail))
                del parts, body, end
            yield list(self._platform.download(*finished)())

    def _spread(
        self, tile: Callable[[int, int], Tensor], clips: int, tiles: int, everywhere: bool
    ) -> Iterator[list[list[Tensor]]]:
        """For each step, the tiles of each of its clips."""

        def step(first: int, count: int) -> list[list[Tensor]]:
            done = spread(lambda at: tile(first + at // tiles, at % tiles), count * tiles, self._group, everywhere)
            return [done[at : at + tiles] for at in range(0, len(done), tiles)]

        together = clips_a_step(tiles, self._group.size)
        return (step(first, min(together, clips - first)) for first in range(0, clips, together))

    def _bytes(self, clip: Tensor) -> Tensor:
        """Only the first rank does this while the others wait, so it makes few copies."""
        pixels = (clip * self._pixel_std).add_(self._pixel_mean).clamp_(0, 1)
        return torch.stack(pixels.mul_(255).round_().to(torch.uint8)[0].unbind(), -1)


def _channels(values: Sequence[float]) -> Tensor:
    return torch.tensor(values).view(1, -1, 1, 1, 1)
