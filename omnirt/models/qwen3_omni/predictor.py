"""The code predictor: a small decoder that draws a frame's other codes, one after another, from its first."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.device.platform import KvShape
from omnirt.kernels.operands import BatchLayout, KvLayer, PagedBatch
from omnirt.layers.decoder import Decoder
from omnirt.loader.weights import Weights
from omnirt.protocol.stage import SamplingParams
from omnirt.runner.interfaces import Backbone
from omnirt.runner.sampler import SamplerState

_PREFIX = "talker.code_predictor."
_TOP_K, _TOP_P = 50, 0.8
_NOISE_STREAM = 1  # The first code's is 0.
MOST_ROWS = 64  # in one pass; each has a block of the cache


class Predictor:
    def __init__(self, talker_config: Any, weights: Weights) -> None:
        config, self._platform = talker_config.code_predictor_config, weights.platform
        self._decoder = Decoder(config, weights, f"{_PREFIX}model.", embeds=False)
        self.groups: int = talker_config.num_code_groups
        shape, others = (config.vocab_size, config.hidden_size), range(self.groups - 1)
        self._heads = [weights.linear(f"{_PREFIX}lm_head.{group}", shape=shape) for group in others]
        first_shape = talker_config.text_config.vocab_size, config.hidden_size
        tables = [
            weights.tensor("talker.model.codec_embedding.weight", *first_shape),
            *(weights.tensor(f"{_PREFIX}model.codec_embedding.{group}.weight", *shape) for group in others),
        ]
        # One table for all groups, and a last row of zeros for rows that have no code of some group.
        self.table = torch.cat([*tables, tables[0].new_zeros(1, config.hidden_size)])
        self.starts: list[int] = np.cumsum([0, *map(len, tables)]).tolist()
        self._blocks = -(-self.groups // self._platform.block_size)
        self._cache: list[KvLayer] = self._platform.allocate_kv(
            self._decoder.kv_shape, MOST_ROWS * self._blocks, weights.dtype
        )
        self._passes: dict[int, list[tuple[Tensor, PagedBatch]]] = {}
        self._predict: Callable[..., Tensor] = self._run

    def capture(self, sizes: Sequence[int], can_capture: Callable[[Backbone, KvShape], bool]) -> None:
        if can_capture(self._decoder, self._decoder.kv_shape):
            self._predict = self._platform.graphed(self._run)
            for size in (size for size in reversed(sizes) if size <= MOST_ROWS):
                first = self._platform.upload(torch.zeros(size, dtype=torch.int64))
                self(F.embedding(first, self.table), first, [SamplerState(SamplingParams(temperature=0))] * size)

    def __call__(self, hidden: Tensor, first: Tensor, samplers: Sequence[SamplerState]) -> Tensor:
        """[rows, groups] codes, from the talker's normalised states and the first codes. The host waits for nothing."""
        size = (self.groups - 1) * _TOP_K
        noise = [np.zeros(size, np.float32) if each.greedy else each.noise(size, _NOISE_STREAM) for each in samplers]
        draws = self._platform.upload(torch.from_numpy(np.stack(noise)).view(len(samplers), -1, _TOP_K))
        parts = zip(*(tensor.split(MOST_ROWS) for tensor in (hidden.to(self.table.dtype), first, draws)), strict=True)
        return torch.cat([self._predict(*part) for part in parts])

    def _run(self, hidden: Tensor, first: Tensor, noise: Tensor) -> Tensor:
        """It starts on an empty cache and its lengths never change, so a graph may hold it."""
        decoder, codes = self._decoder, [first]
        rows = torch.stack([hidden, F.embedding(first, self.table)], dim=1).flatten(0, 1)
        for group, (positions, batch) in enumerate(self._layouts(len(first))):
            if group:
                rows = F.embedding(codes[-1] + self.starts[group], self.table)
            states = decoder(rows, positions, self._cache, batch)
            logits = self._heads[group](decoder.normalize(states if group else states[1::2].contiguous()).float())
            best, candidates = logits.topk(_TOP_K)
            shares = best.softmax(1)
            scores = (best + noise[:, group]).masked_fill(shares.cumsum(1) - shares >= _TOP_P, -torch.inf)
            codes.append(candidates.gather(1, scores.argmax(1, keepdim=True))[:, 0])
        return torch.stack(codes, dim=1)

    def _layouts(self, rows: int) -> list[tuple[Tensor, PagedBatch]]:
        if rows not in self._passes:
            platform, passes = self._platform, []
            tables = torch.arange(rows * self._blocks).view(rows, -1).tolist()
            for start, end in [(0, 2), *((at, at + 1) for at in range(2, self.groups))]:
                layout = BatchLayout.of([(table, start, end) for table in tables], platform.block_size)
                positions = platform.upload(torch.arange(start, end).repeat(rows))
                passes.append((positions, layout.to_device(platform.upload)))
            self._passes[rows] = passes
        return self._passes[rows]
