"""H3's video and audio VAEs. Both take and return host tensors."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import product
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from omnirt.device.platform import Platform
from omnirt.errors import ConfigError
from omnirt.parallel.group import Group
from omnirt.parallel.sharding import map_tiles
from omnirt.protocol.outputs import OutputItem

_PIXEL_MEAN, _PIXEL_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_POSTERIOR_SEED = 42


def clips_per_step(tiles: int, ranks: int) -> int:
    """Return how many clips keep every rank busy, capped so that a step has not many more tiles than ranks."""
    return min(ranks // math.gcd(ranks, tiles), max(2, math.ceil(ranks / tiles)))


class TileGrid:
    """The VAE's tiles for one frame size. Only this class uses the VAE's private methods."""

    def __init__(self, vae: Any, height: int, width: int) -> None:
        self._vae = vae
        rows = vae._split_tiles(height, vae.tile_sample_min_height, vae.tile_sample_min_overlap_height)
        columns = vae._split_tiles(width, vae.tile_sample_min_width, vae.tile_sample_min_overlap_width)
        # Each of the two is (starts, lengths, overlaps).
        self._spans = list(product(zip(*rows[:2], strict=True), zip(*columns[:2], strict=True)))
        self._columns, self._overlaps = len(columns[0]), (rows[2], columns[2])

    def __len__(self) -> int:
        return len(self._spans)

    def crop(self, clip: Tensor, index: int, scale: int) -> Tensor:
        """Return one tile of `clip`, whose height and width are `scale` times smaller than the frame's."""
        y, x = (slice(start // scale, (start + length) // scale) for start, length in self._spans[index])
        return clip[..., y, x]

    def stitch(self, tiles: Sequence[Tensor], scale: int) -> Tensor:
        rows = [tiles[start : start + self._columns] for start in range(0, len(tiles), self._columns)]
        clip: Tensor = self._vae._stitch_tiles(rows, *([size // scale for size in axis] for axis in self._overlaps))
        return clip

    def blend_frames(self, earlier: Tensor, later: Tensor) -> Tensor:
        blended: Tensor = self._vae._blend(earlier, later, self._vae.frame_overlap, dim=-3)
        return blended


class VideoVae:
    """Runs a few clips per step with their tiles split over ranks, so that no whole video is held as floats."""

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
        self._latent_mean, self._latent_std = map(_per_channel, (vae.config.latents_mean, vae.config.latents_std))
        self._pixel_mean, self._pixel_std = (platform.upload(_per_channel(x)) for x in (_PIXEL_MEAN, _PIXEL_STD))

    def encode(self, frames: Tensor) -> Generator[list[OutputItem], None, Tensor]:
        """Encode [frames, height, width, 3] uint8 to [1, channels, latent frames, height, width].

        A video is cut to 17n + 5 frames, and its last clip is padded with its last frame.
        """
        from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution

        vae, grid = self._vae, TileGrid(self._vae, *frames.shape[1:3])
        length = vae.config.clip_length if len(frames) > 1 else 1
        if len(frames) > 1:
            frames = frames[: max(1, (len(frames) - vae.tokens_chunk_size) // length) * length + vae.tokens_chunk_size]

        def encode_tile(clip: int, index: int) -> Tensor:
            pixels = grid.crop(rearrange(frames[clip * length :][:length], "f h w c -> c f h w")[None], index, 1)
            pixels = torch.cat([pixels, pixels[:, :, -1:].expand(-1, -1, length - pixels.shape[2], -1, -1)], dim=2)
            normalized = (self._platform.upload(pixels).float().div(255.0) - self._pixel_mean) / self._pixel_std
            moments: Tensor = vae.quant_conv(vae.encoder(normalized))
            return moments

        clips: list[Tensor] = []
        for batch in self._run_tiles(encode_tile, math.ceil(len(frames) / length), len(grid), everywhere=True):
            clips += self._platform.download(*(grid.stitch(tiles, self._scale) for tiles in batch))()
            yield []
        moments = torch.cat(clips, dim=2)
        if length > 1:
            moments = moments[:, :, : moments.shape[2] - vae.config.token_drop]
        latents: Tensor = DiagonalGaussianDistribution(moments).sample(torch.Generator().manual_seed(_POSTERIOR_SEED))
        return (latents.half().float() - self._latent_mean) / self._latent_std  # MiniMax rounds to float16 here.

    def decode(self, latents: Tensor) -> Iterator[list[Tensor]]:
        """Yield the uint8 clips that each step finishes. Only the group's first rank gets any."""
        vae, grid = self._vae, TileGrid(self._vae, latents.shape[3] * self._scale, latents.shape[4] * self._scale)
        latents = (latents * self._latent_std + self._latent_mean).to(vae.post_quant_conv.weight.dtype)
        stride, overlap = vae.tokens_chunk_size, vae.token_overlap
        remaining = (latents.shape[2] - overlap) // stride

        def decode_tile(clip: int, index: int) -> Tensor:
            tile = grid.crop(latents[:, :, clip * stride :][:, :, : stride + overlap], index, self._scale)
            pixels: Tensor = vae.decoder(vae.post_quant_conv(self._platform.upload(tile.contiguous())))
            return pixels

        tail = None  # the previous clip's frames that overlap the next
        for batch in self._run_tiles(decode_tile, remaining, len(grid), everywhere=False):
            finished = []
            while batch:
                chunks = grid.stitch(batch.pop(0), 1).split(stride * vae.temporal_compression_ratio, dim=2)
                body, end = (chunk[:, :, vae.frame_pre_padding :] for chunk in chunks)
                finished.append(self._to_uint8(body if tail is None else grid.blend_frames(tail, body)))
                tail = end.clone()
                remaining -= 1
                if not remaining:
                    finished.append(self._to_uint8(tail))
                del chunks, body, end
            yield list(self._platform.download(*finished)())

    def _run_tiles(
        self, run_tile: Callable[[int, int], Tensor], clips: int, tiles: int, everywhere: bool
    ) -> Iterator[list[list[Tensor]]]:
        """For each step, yield `run_tile(clip, index)` for every tile of the step's clips, grouped by clip."""

        def step(first: int, count: int) -> list[list[Tensor]]:
            flat = map_tiles(lambda i: run_tile(first + i // tiles, i % tiles), count * tiles, self._group, everywhere)
            return [flat[start : start + tiles] for start in range(0, len(flat), tiles)]

        batch_size = clips_per_step(tiles, self._group.size)
        return (step(first, min(batch_size, clips - first)) for first in range(0, clips, batch_size))

    def _to_uint8(self, clip: Tensor) -> Tensor:
        """The other ranks wait while the first does this, so it works in place where it can."""
        pixels = (clip * self._pixel_std).add_(self._pixel_mean).clamp_(0, 1)
        return torch.stack(pixels.mul_(255).round_().to(torch.uint8)[0].unbind(), -1)


def _per_channel(values: Sequence[float]) -> Tensor:
    return torch.tensor(values).view(1, -1, 1, 1, 1)


class AudioVae:
    """Runs the mono audio VAE on the two stereo channels as a batch."""

    def __init__(self, vae: Any, platform: Platform) -> None:
        self._vae, self._platform = vae, platform
        for module in vae.modules():
            if hasattr(module, "weight_g"):
                _fold_weight_norm(module, platform)
        self._mean, self._std = (torch.tensor(x)[:, None] for x in (vae.config.latents_mean, vae.config.latents_std))

    def encode(self, audio: Tensor) -> Tensor:
        """Encode [2, samples] to the DiT's audio tokens."""
        posterior = self._vae.encode(self._platform.upload(audio)[:, None], return_dict=False)[0]
        (latents,) = self._platform.download(posterior.mode().float())()
        return rearrange((latents - self._mean) / self._std, "stereo channels time -> (stereo time) channels")

    def decode(self, latents: Tensor) -> Tensor:
        """Decode [2, channels, latents] to [2, samples]."""
        audio = self._vae.decode(self._platform.upload(latents * self._std + self._mean), return_dict=False)[0]
        return self._platform.download(audio[:, 0].float())()[0]


def _fold_weight_norm(module: Any, platform: Platform) -> None:
    """Fold it once, on the host: not every device has the op, and each call would make a second copy of the weight."""
    on_host = platform.download(module.weight_g.detach(), module.weight_v.detach())()
    module.weight_g, module.weight_v = (nn.Parameter(x, requires_grad=False) for x in on_host)
    nn.utils.remove_weight_norm(module)
    module.weight = nn.Parameter(platform.upload(module.weight.detach()), requires_grad=False)
