"""The emulated HCCL refuses what the real one does."""

import pytest
import torch
import torch.distributed as dist

from omnirt.testing.emulation import npu
from omnirt.testing.emulation.npu import LimitError

pytestmark = pytest.mark.skipif(not npu.installed(), reason="a real NPU is present")


@pytest.fixture(scope="module", autouse=True)
def _one_rank():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device="npu")


@pytest.mark.parametrize(
    ("attempt", "rule"),
    [
        (lambda: dist.all_reduce(ones(2, 3).T), "contiguous"),
        (lambda: dist.all_reduce(ones(2, dtype=torch.uint8)), "dtype"),
        (lambda: dist.all_to_all_single(ones(0), ones(0), [0], [0]), "empty tensor"),
        (lambda: dist.all_to_all_single(same := ones(2), same), "in place"),
        (lambda: dist.all_to_all_single(ones(2), torch.ones(2)), "on the NPU"),
        (lambda: dist.gather(ones(2), [ones(2)]), "not emulated"),
    ],
)
def test_collective_outside_the_limits_is_refused(attempt, rule):
    with pytest.raises(LimitError, match=rule):
        attempt()


def test_tensor_on_the_host_is_refused():
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(2))


def test_workers_wait_for_each_other_for_as_long_as_hccl_allows_unless_told_otherwise(platform, monkeypatch):
    monkeypatch.delenv("HCCL_EXEC_TIMEOUT", raising=False)
    monkeypatch.setenv("HCCL_CONNECT_TIMEOUT", "300")
    environment = platform.confinement([0], [0, 1]).environment
    assert (environment["HCCL_EXEC_TIMEOUT"], environment["HCCL_CONNECT_TIMEOUT"]) == ("0", "300")
