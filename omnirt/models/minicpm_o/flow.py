"""Windows of codes to mel frames, each continuing a voice and the windows before it.

Nothing in a `Past` is ever written to. So all turns in one voice start from the same tensors, and a step that fails
leaves its streams as they were.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.loader.weights import Weights
from omnirt.models.common.token2wav.solver import TIMES, solve
from omnirt.models.common.token2wav.voices import Voice
from omnirt.models.minicpm_o.code2wav_config import (
    CODE_FRAMES,
    EXTRA_FRAMES,
    LOOK_AHEAD,
    MOST_FRAMES,
    SILENCE,
    FlowConfig,
)
from omnirt.models.minicpm_o.code2wav_layout import TAIL
from omnirt.models.minicpm_o.flow_dit import Dit
from omnirt.models.minicpm_o.flow_encoder import Encoder, EncoderPast
from omnirt.models.minicpm_o.flow_layers import aligned, key_mask

STEPS = len(TIMES) - 1


@dataclass(frozen=True, eq=False)
class Past:
    speaker: Tensor  # [bins]
    voice_frames: int
    encoder: EncoderPast
    entries: tuple[Tensor, ...]  # the transformer's keys and values, [steps, 2 * depth, frames, 2 * inner] a window
    tails: Tensor  # [steps, 2 * depth, TAIL, 2, width]

    @property
    def frames(self) -> int:
        return sum(window.shape[2] for window in self.entries)

    def trimmed(self) -> "Past":
        """As the makers do. The newest window comes first, so this keeps the newest frames and the voice's last."""
        if self.frames <= self.voice_frames + EXTRA_FRAMES:
            return self
        entries = *self._between(0, self.voice_frames), *self._between(self.frames - EXTRA_FRAMES, self.frames)
        return replace(self, encoder=self.encoder.trimmed(self.voice_frames), entries=entries)

    def _between(self, start: int, end: int) -> Iterator[Tensor]:
        for window in self.entries:
            if start < window.shape[2] and end > 0:
                yield window[:, :, max(start, 0) : end]
            start, end = start - window.shape[2], end - window.shape[2]


class Flow:
    def __init__(self, config: FlowConfig, weights: Weights) -> None:
        self._config, self._platform = config, weights.platform
        self._speaker = weights.linear("spk_embed_affine_layer")
        self._encoder, self._dit = Encoder(config, weights), Dit(config.decoder.estimator, weights)
        self._noise = torch.from_numpy(starting_noise(config.output_size)).to(self._platform.device)

    def prime(self, voice: Voice) -> Past:
        """What each turn in that voice starts from."""
        dit, upload = self._config.decoder.estimator, self._platform.upload
        speaker = self._speaker(upload(F.normalize(voice.speaker[None])))[0]
        tails = speaker.new_zeros(STEPS, 2 * dit.depth, TAIL, 2, dit.hidden_size)
        start = Past(speaker, len(voice.mel), self._encoder.start, (), tails)
        ((_, primed),) = self([(start, [*voice.tokens.tolist(), *[SILENCE] * LOOK_AHEAD], False)], upload(voice.mel))
        return primed

    def __call__(
        self, rows: Sequence[tuple[Past, Sequence[int], bool]], prompt: Tensor | None = None
    ) -> list[tuple[Tensor, Past]]:
        """For each past, window and whether that is the last: its mel, [frames, bins] on the device, and what next."""
        pasts = [past for past, _, _ in rows]
        counts = [len(window) - (0 if last else LOOK_AHEAD) for _, window, last in rows]
        content, encoded = self._encoder([window for _, window, _ in rows], counts, [past.encoder for past in pasts])
        speakers = torch.stack([past.speaker for past in pasts])[:, None].expand_as(content)
        conditions = torch.cat([content, speakers, torch.zeros_like(content) if prompt is None else prompt[None]], 2)
        solved = self._solve(conditions, [CODE_FRAMES * count for count in counts], pasts)
        return [
            (mel, replace(past, encoder=encoder, entries=(entries, *past.entries), tails=tails).trimmed())
            for past, encoder, (mel, entries, tails) in zip(pasts, encoded, solved, strict=True)
        ]

    def _solve(
        self, conditions: Tensor, lengths: Sequence[int], pasts: Sequence[Past]
    ) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Each row's mel, entries and tails."""
        dit, (rows, frames, _) = self._config.decoder.estimator, conditions.shape
        layers, width = 2 * dit.depth, 2 * dit.num_heads * dit.head_dim
        keys = aligned(frames + max(past.frames for past in pasts))
        mask = key_mask([(0, frames + past.frames) for past in pasts], keys)
        blank, pieces = conditions.new_zeros(()).expand(STEPS, layers, keys, width), []
        for own, past, length in zip(mask, pasts, lengths, strict=True):
            own[..., length:frames] = -torch.inf
            pieces += [blank[:, :, :frames], *past.entries, blank[:, :, frames + past.frames :]]
        mask = self._platform.upload(mask).expand(-1, -1, frames, -1).contiguous()
        conditions = torch.stack([conditions, torch.zeros_like(conditions)], 2)
        tails = torch.stack([past.tails for past in pasts], 2)
        new_entries = [conditions.new_empty(STEPS, layers, length, width) for length in lengths]
        new_tails = [torch.empty_like(past.tails) for past in pasts]

        def velocities(mel: Tensor, time: int) -> Sequence[Tensor]:
            entries = torch.cat([piece[time] for piece in pieces], 1).view(layers, rows, keys, 2, dit.num_heads, -1)
            inputs = torch.cat([mel[:, :, None].expand(-1, -1, 2, -1), conditions], 3)
            velocity, convolved = self._dit(inputs, time, entries, mask, tails[time])
            for row, length in enumerate(lengths):
                new_entries[row][time] = entries[:, row, :length].flatten(2)
                new_tails[row][time] = convolved[:, row, length : length + TAIL]
            return velocity.unbind(2)

        noise = torch.stack([self._noise[past.frames : past.frames + frames] for past in pasts])
        mels = solve(velocities, noise, self._config.decoder.inference_cfg_rate)
        return [(mels[row, :length], new_entries[row], new_tails[row]) for row, length in enumerate(lengths)]


def starting_noise(bins: int) -> np.ndarray:
    """[frames, bins]. The checkpoint does not hold it: the makers draw it once in each process."""
    return np.random.default_rng(0).standard_normal((MOST_FRAMES, bins), np.float32)
