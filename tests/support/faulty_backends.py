"""Backends with deliberate faults, which the contract must catch."""

import math
import os

import torch
import torch.nn.functional as F

from omnirt import ConfigError
from omnirt.backend import ModelRunner, TorchCollectives
from omnirt.testing.reference import ReferencePlatform


class Faulty(ReferencePlatform):
    name = "faulty"


class OverridesAFinalMethod(Faulty):
    def runner_class(self):
        class Faster(ModelRunner):
            def finish_step(self, step):
                pass

        return Faster


class PatchesAFinalMethod(Faulty):
    def runner_class(self):
        class Faster(ModelRunner):
            def __init__(self, *arguments):
                super().__init__(*arguments)
                self.abort = lambda request_id: ModelRunner.abort(self, request_id)

        return Faster


class SkipsAKvRelease(Faulty):
    def runner_class(self):
        class Hoarding(ModelRunner):
            def __init__(self, *arguments):
                super().__init__(*arguments)
                free = self._kv_cache_manager.pool.free
                self._kv_cache_manager.pool.free = lambda blocks: free(blocks[:-1])

        return Hoarding


class InvertsAMask(Faulty):
    def paged_attention(self, queries, cache, batch, scale):
        layout, outputs = batch.host, []
        for index, (blocks, length) in enumerate(zip(layout.block_tables, layout.context_lengths, strict=True)):
            own = queries[layout.query_starts[index] : layout.query_starts[index + 1]].transpose(0, 1)
            keys, values = (part[blocks].flatten(0, 1)[:length].transpose(0, 1) for part in (cache.keys, cache.values))
            hidden = torch.ones(own.shape[1], length, dtype=torch.bool).triu(length - own.shape[1] + 1)
            mask = self.mask(hidden) if own.shape[1] > 1 else None
            outputs.append(F.scaled_dot_product_attention(own, keys, values, mask, scale=scale, enable_gqa=True))
        return torch.cat(outputs, dim=1).transpose(0, 1)

    def mask(self, hidden):
        return hidden  # SDPA wants what is visible.


class KeepsTheMask(InvertsAMask):
    def mask(self, hidden):
        return ~hidden


class LosesItsSecondDevice(KeepsTheMask):
    def device_count(self):
        if os.environ.get("FAULTY_DEVICE") == "1":
            raise ConfigError("device 1 is off")
        return 1 if "FAULTY_DEVICE" in os.environ else 2

    def visibility(self, devices):
        return {"FAULTY_DEVICE": str(devices[0])}


class LogsInBaseTwo(Faulty):
    def dense_attention_with_lse(self, queries, keys, values, scale):
        output, lse = super().dense_attention_with_lse(queries, keys, values, scale)
        return output, lse / math.log(2)


class _Reversing(TorchCollectives):
    def all_to_all(self, received, sent, received_sizes, sent_sizes):
        super().all_to_all(received, sent, received_sizes, sent_sizes)
        received.copy_(torch.cat(received.split(received_sizes)[::-1]))


class ReversesAnExchangeToo(LogsInBaseTwo):
    def collectives(self, mesh):
        return _Reversing(mesh)
