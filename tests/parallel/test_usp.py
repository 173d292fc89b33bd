"""Ulysses and ring attention, on real processes where possible."""

import itertools
import time
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from omnirt.parallel.mesh import ParallelConfig
from omnirt.parallel.sharding import gather_sequence, shard_lengths, shard_sequence
from omnirt.parallel.usp import usp_attention
from omnirt.platforms.cpu.platform import CpuPlatform
from omnirt.testing.ranks import run_on_mesh
from tests.support.ranks import on_processes

MESHES = [ParallelConfig(ulysses=4), ParallelConfig(ring=4), ParallelConfig(ulysses=2, ring=2)]


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def exact(qkv, scale):
    return F.scaled_dot_product_attention(*qkv.double().transpose(2, 3), scale=scale).transpose(1, 2)


class InfiniteLseForNoKeys(CpuPlatform):
    """Returns a log-sum-exp of +inf for no keys, as FlashAttention does."""

    def dense_attention_with_lse(self, queries, keys, values, scale):
        output, lse = super().dense_attention_with_lse(queries, keys, values, scale)
        return output, lse if keys.numel() else -lse


def match_every_shape(mesh):
    group, platform = mesh.sequence, InfiniteLseForNoKeys()
    uneven = [[0, 0, 5, 2], [3, 0, 0, 0], [1, 9, 0, 4]]
    for lengths, heads in itertools.product(
        [*(shard_lengths(tokens, group) for tokens in (1, 3, 8, 37)), *uneven], (1, 4, 7)
    ):
        qkv = noise(3, 2, sum(lengths), heads, 8)
        actual = usp_attention(*qkv.split(lengths, 2)[group.rank], 0.5, lengths, mesh, platform)
        expected = exact(qkv, 0.5).split(lengths, 1)[group.rank]
        assert actual.shape == expected.shape and ((actual - expected).abs() < 1e-5).all(), (lengths, heads)
    return mesh.sequence.all_gather(torch.tensor(group.rank)).tolist()


@pytest.mark.parametrize("parallel_config", MESHES, ids=str)
def test_any_token_and_head_count_matches_single_rank_attention(parallel_config):
    assert on_processes(parallel_config, match_every_shape) == [[0, 1, 2, 3]] * 4


def attend(qkv, scale, mesh):
    group, length = mesh.sequence, qkv.shape[2]
    own = usp_attention(*shard_sequence(qkv, 2, group), scale, shard_lengths(length, group), mesh, CpuPlatform())
    return gather_sequence(own, 1, length, group)


def test_ring_merges_scores_that_would_overflow():
    qkv = noise(3, 1, 19, 2, 8)
    actual = run_on_mesh(ParallelConfig(ring=3), partial(attend, qkv, 100.0))[0]
    torch.testing.assert_close(actual, exact(qkv, 100.0).float(), atol=1e-4, rtol=0)


def test_long_ring_in_bfloat16_is_about_as_accurate_as_one_rank():
    qkv = noise(3, 1, 96, 2, 16).bfloat16()
    qkv[2] += 4
    one, many = (run_on_mesh(ParallelConfig(ring=ring), partial(attend, qkv, 0.25))[0] for ring in (1, 16))
    errors = [(each - exact(qkv, 0.25)).square().mean().sqrt() for each in (one, many)]
    assert many.dtype is torch.bfloat16 and errors[1] < 1.3 * errors[0]


class Recorder(TorchDispatchMode):
    """Records each collective, and the live bytes allocated under it at each attention call."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Else each rank would import it.

    def __init__(self, inputs):
        super().__init__()
        self.events, self.held, self._inputs, self._storages = [], [], inputs.untyped_storage(), weakref.WeakSet()
        self._sent = weakref.WeakSet()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d":
            self.events.append(op.overloadpacket.__name__.strip("_"))
            if self.events[-1] == "alltoall_base":
                self._sent.add(args[1].untyped_storage())
        elif "attention" in str(op):
            self.events.append("attend")
            deadline = time.monotonic() + 5
            while self._sent and time.monotonic() < deadline:  # Gloo's thread frees it only after waking ours.
                time.sleep(0.001)
            self.held.append(sum(each.nbytes() for each in self._storages if each is not self._inputs))
        result = op(*args, **kwargs or {})
        for each in result if isinstance(result, tuple | list) else [result]:
            if isinstance(each, torch.Tensor):
                self._storages.add(each.untyped_storage())
        return result


def record(mesh):
    qkv, ring = noise(3, 1, 16, 4, 64), mesh.ring.device
    with Recorder(qkv) as seen:
        if ring:
            start = ring.shift

            def shift(received, sent):
                wait = start(received, sent)
                return lambda: (seen.events.append("wait"), wait())

            ring.shift = shift
        usp_attention(*qkv, 1.0, [16] * 4, mesh, CpuPlatform())
    return seen.events, max(seen.held) / qkv[0].nbytes


RING_STEP = ["send", "recv", "attend", "wait"]


@pytest.mark.parametrize(
    ("parallel_config", "events", "max_held"),
    [
        (MESHES[0], ["alltoall_base", "attend", "alltoall_base"], 3),
        # Two blocks of keys and values, and the result so far; after Ulysses, the queries too.
        (MESHES[1], [*RING_STEP * 3, "attend"], 5.1),
        (MESHES[2], ["alltoall_base", *RING_STEP, "attend", "alltoall_base"], 6.1),
    ],
)
def test_collectives_are_few_overlap_attention_and_hold_at_most_two_kv_buffers(parallel_config, events, max_held):
    for seen, held in on_processes(parallel_config, record):
        assert seen == events and max_held - 1 < held <= max_held
