"""The rules about a decoder that is split over ranks."""

import contextlib
import copy
from collections.abc import Iterator, Sequence

import pytest
import torch
from torch import Tensor

from omnirt.core.scheduler import SchedulerConfig
from omnirt.kernels.operands import KvLayer, PagedBatch
from omnirt.layers.decoder import Decoder
from omnirt.loader.weights import Weights
from omnirt.parallel.group import Group
from omnirt.protocol.stage import Append, EndInput, TokenInputs
from omnirt.runner.tensor_parallel import ShardWorker
from omnirt.testing.batch_rules import logit_bound
from omnirt.testing.driver import Driver
from omnirt.testing.probes import Actor
from omnirt.testing.ranks import ranks
from omnirt.testing.rig import Rig, tiny_decoder


class _Cramped(Decoder):
    """It runs out of memory part of the way through any pass that has more than `most_rows` rows."""

    most_rows = 2**30

    def __call__(self, hidden: Tensor, positions: Tensor, cache: Sequence[KvLayer], batch: PagedBatch) -> Tensor:
        if len(hidden) > self.most_rows:
            self.group.all_reduce(torch.ones_like(hidden))
            raise torch.OutOfMemoryError("no room")
        return super().__call__(hidden, positions, cache, batch)


@contextlib.contextmanager
def _split(rig: Rig, family: str, size: int, cramped_rank: int | None = None) -> Iterator[Driver]:
    checkpoint = tiny_decoder(family)
    config, scheduler_config = copy.copy(checkpoint.config), SchedulerConfig(4, 512, 4 * rig.block, 16, graphs=False)
    if family == "qwen3_moe" and rig.dtype is not torch.float32:
        config.num_experts_per_tok = config.num_experts  # Else rounding decides between two that are nearly tied.

    def shard(group: Group) -> Decoder:
        decoder = _Cramped(config, Weights(checkpoint, rig.platform, rig.dtype), group=group)
        if group.rank == cramped_rank:
            decoder.most_rows = 10
        return decoder

    def follow(group: Group) -> None:
        ShardWorker(shard(group), rig.platform, rig.dtype, scheduler_config).serve(contextlib.nullcontext())

    with ranks(size, follow) as group:
        yield Driver(Actor(rig.platform, shard(group)), rig.platform, scheduler_config, rig.dtype)


class SplitRules:
    @pytest.mark.parametrize(("family", "size"), [("qwen2", 4), ("qwen3_moe", 2)])  # Four ranks share two KV heads.
    def test_split_decoder_gives_one_ranks_result(self, rig: Rig, family: str, size: int) -> None:
        logits = []
        for count in (1, size):
            with _split(rig, family, count) as stage:
                for name, prompt in (("a", rig.prompt(rig.block + 1, picture=1)), ("b", rig.prompt(3, seed=1))):
                    stage.submit(name, Append(prompt), Append(TokenInputs([7])), hidden_from=0, max_tokens=1)
                stage.drain()
                logits.append(stage.model.logits(torch.cat([stage.hidden("a"), stage.hidden("b")])).cpu())
        bound = float(logits[0].abs().max()) * logit_bound(rig.dtype)
        torch.testing.assert_close(logits[1], logits[0], atol=bound, rtol=0)

    @pytest.mark.parametrize(("size", "rank"), [(1, 0), (2, 0), (2, 1)])
    def test_out_of_memory_on_any_rank_fails_only_what_does_not_fit_alone(self, rig: Rig, size: int, rank: int) -> None:
        with _split(rig, "qwen3", size, rank) as stage:
            for name, length in (("small", 7), ("large", 11), ("other", 6)):
                stage.submit(name, Append(rig.prompt(length)), EndInput(), max_tokens=2)
            stage.drain()
        assert stage.finish("large").reason == "error" and "OutOfMemoryError: no room" in stage.finish("large").message
        assert stage.tokens("small") == rig.alone(rig.prompt(7), max_tokens=2)
        assert (stage.finish("other").reason, stage.holds()) == ("length", (0, 0))
