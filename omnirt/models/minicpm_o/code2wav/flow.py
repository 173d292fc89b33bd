"""The flow: windows of codes to mel frames, each of which continues a voice and the windows before it.

A `FlowCache` is never written to. So all turns in one voice start from the same tensors, and a failed step leaves its
requests as they were.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.loader.weights import Weights
from omnirt.models.common.token2wav.flow import MASK_ALIGNMENT, STEPS, round_up, solve_euler
from omnirt.models.common.token2wav.voices import VoiceFeatures
from omnirt.models.minicpm_o.code2wav.config import (
    CODE_FRAMES,
    CONV_CACHE,
    EXTRA_FRAMES,
    LOOK_AHEAD,
    MAX_FRAMES,
    SILENCE,
    FlowConfig,
)
from omnirt.models.minicpm_o.code2wav.networks import ConformerCache, StreamingDiT, UpsampleConformer, key_mask


@dataclass(frozen=True, eq=False)
class FlowCache:
    """What the flow keeps of a voice and of a turn's earlier windows."""

    speaker: Tensor  # [bins]
    voice_frames: int
    encoder: ConformerCache
    kv: tuple[Tensor, ...]  # the DiT's, newest window first; each is [steps, 2 * depth, frames, 2 * inner]
    conv: Tensor  # [steps, 2 * depth, CONV_CACHE, 2, width]

    @property
    def frames(self) -> int:
        return sum(window.shape[2] for window in self.kv)

    def trim(self) -> "FlowCache":
        """Keep the newest frames and the voice's last ones, as the reference code does."""
        if self.frames <= self.voice_frames + EXTRA_FRAMES:
            return self
        kv = *self._slice_kv(0, self.voice_frames), *self._slice_kv(self.frames - EXTRA_FRAMES, self.frames)
        return replace(self, encoder=self.encoder.trim(self.voice_frames), kv=kv)

    def _slice_kv(self, start: int, end: int) -> Iterator[Tensor]:
        for window in self.kv:
            if start < window.shape[2] and end > 0:
                yield window[:, :, max(start, 0) : end]
            start, end = start - window.shape[2], end - window.shape[2]


class Flow:
    """Conditions the DiT on encoded codes and a speaker, and solves from fixed noise."""

    def __init__(self, config: FlowConfig, weights: Weights) -> None:
        self._config, self._platform = config, weights.platform
        self._speaker = weights.linear("spk_embed_affine_layer")
        self._encoder = UpsampleConformer(config, weights)
        self._dit = StreamingDiT(config.decoder.estimator, weights)
        # The checkpoint does not hold the noise: the reference code samples it once in each process.
        noise = np.random.default_rng(0).standard_normal((MAX_FRAMES, config.output_size), np.float32)
        self._noise = torch.from_numpy(noise).to(self._platform.device)

    def prefill(self, voice: VoiceFeatures) -> FlowCache:
        """Run the voice's prompt, and return the cache that each turn in that voice starts from."""
        dit, upload = self._config.decoder.estimator, self._platform.upload
        speaker = self._speaker(upload(F.normalize(voice.speaker[None])))[0]
        conv = speaker.new_zeros(STEPS, 2 * dit.depth, CONV_CACHE, 2, dit.hidden_size)
        empty = FlowCache(speaker, len(voice.mel), self._encoder.empty_cache, (), conv)
        ((_, cache),) = self([(empty, [*voice.tokens.tolist(), *[SILENCE] * LOOK_AHEAD], False)], upload(voice.mel))
        return cache

    def __call__(
        self, batch: Sequence[tuple[FlowCache, Sequence[int], bool]], prompt: Tensor | None = None
    ) -> list[tuple[Tensor, FlowCache]]:
        """For each (cache, codes, is last), the mel, [frames, bins] on the device, and the next cache."""
        caches = [cache for cache, _, _ in batch]
        counts = [len(codes) - (0 if last else LOOK_AHEAD) for _, codes, last in batch]
        content, encoder_caches = self._encoder([codes for _, codes, _ in batch], counts, [c.encoder for c in caches])
        speakers = torch.stack([cache.speaker for cache in caches])[:, None].expand_as(content)
        conditions = torch.cat([content, speakers, torch.zeros_like(content) if prompt is None else prompt[None]], 2)
        results = self._solve(conditions, [CODE_FRAMES * count for count in counts], caches)
        return [
            (mel, replace(cache, encoder=encoder, kv=(kv, *cache.kv), conv=conv).trim())
            for cache, encoder, (mel, kv, conv) in zip(caches, encoder_caches, results, strict=True)
        ]

    def _solve(
        self, conditions: Tensor, lengths: Sequence[int], caches: Sequence[FlowCache]
    ) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Each sequence's mel, new KV and convolution cache."""
        dit = self._config.decoder.estimator
        batch, frames, _ = conditions.shape
        layers, width = 2 * dit.depth, 2 * dit.num_heads * dit.head_dim
        keys = round_up(frames + max(cache.frames for cache in caches), MASK_ALIGNMENT)
        mask = key_mask([(0, frames + cache.frames) for cache in caches], keys)
        # Each sequence's keys are room for the new frames, then its cache, then padding.
        zeros, kv_parts = conditions.new_zeros(()).expand(STEPS, layers, keys, width), []
        for row_mask, cache, length in zip(mask, caches, lengths, strict=True):
            row_mask[..., length:frames] = -torch.inf
            kv_parts += [zeros[:, :, :frames], *cache.kv, zeros[:, :, frames + cache.frames :]]
        mask = self._platform.upload(mask).expand(-1, -1, frames, -1).contiguous()
        conditions = torch.stack([conditions, torch.zeros_like(conditions)], 2)
        conv = torch.stack([cache.conv for cache in caches], 2)
        new_kv = [conditions.new_empty(STEPS, layers, length, width) for length in lengths]
        new_conv = [torch.empty_like(cache.conv) for cache in caches]

        def velocities(mel: Tensor, step: int) -> Sequence[Tensor]:
            kv = torch.cat([part[step] for part in kv_parts], 1).view(layers, batch, keys, 2, dit.num_heads, -1)
            inputs = torch.cat([mel[:, :, None].expand(-1, -1, 2, -1), conditions], 3)
            velocity, conv_inputs = self._dit(inputs, step, kv, mask, conv[step])
            for row, length in enumerate(lengths):
                new_kv[row][step] = kv[:, row, :length].flatten(2)
                new_conv[row][step] = conv_inputs[:, row, length : length + CONV_CACHE]
            return velocity.unbind(2)

        noise = torch.stack([self._noise[cache.frames : cache.frames + frames] for cache in caches])
        mels = solve_euler(velocities, noise, self._config.decoder.inference_cfg_rate)
        return [(mels[row, :length], new_kv[row], new_conv[row]) for row, length in enumerate(lengths)]
