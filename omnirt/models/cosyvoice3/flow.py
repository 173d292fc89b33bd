"""Speech tokens to mel frames, in the voice of a reference.

Each chunk runs the reference and all tokens so far again. Keeping the keys and values of every time and layer instead
would take 90 MB for each second of each request at the real size, and save no launches. The last chunk has the block
mask like the others, so the frames do not depend on where the chunks were cut.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from msgspec import Struct
from torch import Tensor

from omnirt.loader.weights import Weights
from omnirt.models.common.token2wav.solver import TIMES, solve
from omnirt.models.cosyvoice3.config import FlowConfig
from omnirt.models.cosyvoice3.dit import Dit

MOST_FRAMES = 6000  # of a reference and one piece of speech together: two minutes

_NOISE_FRAMES = 15_000  # The noise is not in the checkpoint, and its values depend on the shape that it is drawn in.
_FRAME_MULTIPLE = 16  # Attention kernels copy a mask whose rows are not aligned.


class Conditioning(Struct, frozen=True):
    tokens: Tensor  # [reference] int64
    mel: Tensor  # [2 * reference, bins]
    speaker: Tensor  # [speaker width]


class Flow:
    def __init__(self, config: FlowConfig, weights: Weights) -> None:
        self._config, self._platform = config, weights.platform
        self._embedding = F.pad(weights["input_embedding.weight"], (0, 0, 0, 1))  # The last row is for padding.
        self._speaker = weights.linear("spk_embed_affine_layer")
        self._ahead, self._behind = (
            (weights[f"pre_lookahead_layer.{name}.weight"], weights[f"pre_lookahead_layer.{name}.bias"])
            for name in ("conv1", "conv2")
        )
        self._dit = Dit(config.decoder.estimator, weights, TIMES[:-1])
        noise = torch.randn(config.output_size, _NOISE_FRAMES, generator=torch.Generator().manual_seed(0))
        self._noise = noise[:, :MOST_FRAMES].T.contiguous().to(self._platform.device)

    def __call__(self, rows: Sequence[tuple[Conditioning, Tensor, int]]) -> list[Tensor]:
        """For each voice, tokens and count: the mel of that many of the tokens, [frames, bins] on the host."""
        config, upload = self._config, self._platform.upload
        lengths = [len(voice.mel) + count * config.token_mel_ratio for voice, _, count in rows]
        frames = -(-max(lengths) // _FRAME_MULTIPLE) * _FRAME_MULTIPLE
        width = -(-frames // config.token_mel_ratio) + config.pre_lookahead_layer.pre_lookahead_len
        token_ids = torch.full((len(rows), width), config.vocab_size)
        prompts = torch.zeros(len(rows), frames, config.output_size)
        for row, (voice, tokens, _) in enumerate(rows):
            known = torch.cat([voice.tokens, tokens])[:width]
            token_ids[row, : len(known)] = known
            prompts[row, : len(voice.mel)] = voice.mel
        speakers = self._speaker(upload(F.normalize(torch.stack([voice.speaker for voice, _, _ in rows]))))
        content = self._content(upload(token_ids))[:, :frames]
        conditions = torch.cat([upload(prompts), content, speakers[:, None].expand(-1, frames, -1)], 2)
        (mel,) = self._platform.download(self._solve(conditions, upload(torch.tensor(lengths * 2))))()
        return [each[len(voice.mel) : end] for each, (voice, _, _), end in zip(mel, rows, lengths, strict=True)]

    def _content(self, token_ids: Tensor) -> Tensor:
        embedded = F.embedding(token_ids, self._embedding).transpose(1, 2)
        ahead = F.leaky_relu(F.conv1d(embedded, *self._ahead))
        content = F.conv1d(F.pad(ahead, (2, 0)), *self._behind).float() + embedded[:, :, : ahead.shape[2]]
        return content.transpose(1, 2).repeat_interleave(self._config.token_mel_ratio, 1)

    def _solve(self, conditions: Tensor, lengths: Tensor) -> Tensor:
        """The second half of the batch is the first without its conditions, for guidance."""
        batch, frames, _ = conditions.shape
        guidance = self._config.decoder.cfm_params.content.inference_cfg_rate
        conditions = torch.cat([conditions, torch.zeros_like(conditions)])
        sight, mel = self._dit.sight(lengths, frames), self._noise[:frames].expand(batch, -1, -1)

        def velocities(mel: Tensor, time: int) -> Sequence[Tensor]:
            return self._dit(torch.cat([mel.repeat(2, 1, 1), conditions], 2), time, sight).chunk(2)

        return solve(velocities, mel, guidance)
