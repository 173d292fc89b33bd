"""The cut that talkers make before they draw. Unlike a chat model's, its top-p is of the mass before top-k."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from omnirt.device.platform import Platform
from omnirt.protocol.stage import SamplingParams


def nucleus(
    logits: Tensor, rows: Sequence[SamplingParams | None], platform: Platform, least_kept: int = 1
) -> tuple[Tensor, Tensor]:
    """The least logit that each row keeps and its greatest, both [rows, 1]. A row with None keeps all."""
    every, widest, settings = logits.shape[1], least_kept, []
    for params in rows:
        if params is None:
            settings.append([1, 1, 1, 0, math.inf])
            continue
        top_k = params.top_k if 0 < params.top_k < every else every
        widest = max(widest, top_k)
        settings.append([params.temperature, top_k, params.top_p if params.top_p < 1 else math.inf, params.min_p, 0])
    columns = platform.upload(torch.tensor(settings, dtype=torch.float32)).split(1, dim=1)
    temperature, top_k_each, top_p, min_p, slack = columns
    top, tokens = logits.topk(widest)
    shares = (logits / temperature).softmax(1).gather(1, tokens)
    kept = (shares.cumsum(1) - shares < top_p) & (shares >= min_p * shares[:, :1])
    count = torch.minimum(kept.sum(1, keepdim=True), top_k_each.long()).clamp_(min=least_kept)
    return top.gather(1, count - 1) - slack, top[:, :1].contiguous()
