"""The stages that the contract's tests run, on the platform under test."""

import atexit
import random
from functools import cache
from typing import Any

import torch

from omnirt.core.scheduler import SchedulerConfig
from omnirt.device.platform import Platform
from omnirt.layers.decoder import Decoder
from omnirt.loader.checkpoint import Checkpoint
from omnirt.loader.weights import Weights
from omnirt.models.causal_lm.tiny import write_decoder
from omnirt.protocol.stage import Append, EndInput, MultiModalItem, TokenInputs, Update
from omnirt.runner.interfaces import StageModel
from omnirt.scratch import Scratch
from omnirt.testing.driver import Driver
from omnirt.testing.probes import Actor


@cache
def tiny_decoder(family: str = "qwen3") -> Checkpoint:
    atexit.register((folder := Scratch()).close)
    return Checkpoint(str(write_decoder(folder.path, family)))


class Rig:
    def __init__(self, platform: Platform, dtype: torch.dtype | None = None) -> None:
        """Without a dtype, float32 if the platform has it."""
        self.platform = platform
        self.dtype = dtype or (torch.float32 if torch.float32 in platform.dtypes() else platform.dtypes()[0])
        self.block = platform.block_size
        checkpoint = tiny_decoder()
        self._decoder = Decoder(checkpoint.config, Weights(checkpoint, platform, self.dtype))
        self.vocabulary, self.width = self._decoder.embedding.shape

    def actor(self, slots: int = 8, rows: int = 512, blocks: int = 64, context: int | None = None) -> Driver:
        scheduler_config = SchedulerConfig(
            slots, rows, context or min(blocks * self.block, max(8 * self.block, 256)), blocks
        )
        return Driver(Actor(self.platform, self._decoder), self.platform, scheduler_config, self.dtype)

    def stepwise(self, model: StageModel, slots: int = 8) -> Driver:
        return Driver(model, self.platform, SchedulerConfig(slots, 512), self.dtype)

    def prompt(self, length: int, seed: int = 0, picture: int | None = None) -> TokenInputs:
        """Random tokens. `picture` picks the content of a media item that covers all of them but two."""
        token_ids = random.Random(seed).choices(range(self.vocabulary), k=length)
        if picture is None:
            return TokenInputs(token_ids)
        return TokenInputs(
            token_ids, [MultiModalItem(self.noise(length - 2, picture), bytes([picture]), 1, length - 2)]
        )

    def noise(self, rows: int, seed: int) -> torch.Tensor:
        return torch.randn(rows, self.width, generator=torch.Generator().manual_seed(seed))

    def alone(self, *updates: TokenInputs | Update, **sampling: Any) -> list[int]:
        """The tokens of a request that has a fresh stage to itself."""
        stage = self.actor()
        stage.submit(
            "alone", *(Append(u) if isinstance(u, TokenInputs) else u for u in updates), EndInput(), **sampling
        )
        stage.drain()
        assert not stage.finish("alone").failed
        return stage.tokens("alone")
