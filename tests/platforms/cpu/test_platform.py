import os
import platform as machine
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from torch.testing import assert_close

from omnirt.device.platform import KvShape
from omnirt.errors import ConfigError
from omnirt.kernels import reference
from omnirt.kernels.cpu import abi, library
from omnirt.kernels.cpu.linear import PackedLinear
from omnirt.kernels.operands import BatchLayout, KvLayer
from omnirt.platforms.cpu.host import share_cores, usable_cores, usable_memory
from omnirt.platforms.cpu.platform import CpuPlatform

MIB = 1 << 20
AMX, AVX512, AVX2 = library.INSTRUCTION_SETS
DTYPES = [torch.bfloat16, torch.float32, torch.float16]

needs_kernels = pytest.mark.skipif(
    not (sys.platform == "linux" and machine.machine() == "x86_64" and shutil.which("gcc") and AVX2.runs_here()),
    reason="the native kernels need x86-64 Linux, AVX2 and a compiler",
)


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("OMNIRT_CPU_KERNELS", "OMP_NUM_THREADS", "OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)
    torch.manual_seed(0)


def pretend_processor(monkeypatch, flags):
    monkeypatch.setattr(library, "processor_flags", lambda: flags)


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@needs_kernels
@pytest.mark.parametrize("best", [AVX512, AVX2], ids=lambda best: best.name)
def test_the_best_kernels_that_the_processor_has_are_chosen(monkeypatch, best):
    pretend_processor(monkeypatch, best.flags)
    platform = CpuPlatform()
    assert platform.describe(torch.bfloat16) == f"cpu, native {best.title} kernels"
    assert "take bfloat16, not float32" in platform.describe(torch.float32)
    assert list(platform.dtypes()) == DTYPES


@needs_kernels
@pytest.mark.skipif(not AMX.runs_here(), reason="the processor has no AMX")
@pytest.mark.parametrize(("signal_stack", "title"), [(1 << 16, "AMX"), (6000, "AVX-512 BF16")])
def test_amx_is_used_unless_linux_refuses_it(signal_stack, title):
    """Linux refuses a process whose signal stack has no room for the registers."""
    program = f"""
import ctypes, torch
from omnirt.platforms.cpu.platform import CpuPlatform
stack = ctypes.create_string_buffer({signal_stack})
assert not ctypes.CDLL(None).sigaltstack((ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack)), None)
print(CpuPlatform().describe(torch.bfloat16))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == f"cpu, native {title} kernels\n"


@needs_kernels
def test_a_slower_path_can_be_forced(monkeypatch):
    pretend_processor(monkeypatch, AVX512.flags)
    monkeypatch.setenv("OMNIRT_CPU_KERNELS", "avx2")
    assert "AVX2" in CpuPlatform().describe(torch.bfloat16)
    assert isinstance(CpuPlatform().linear(torch.ones(2, 2).bfloat16()), PackedLinear)
    monkeypatch.setenv("OMNIRT_CPU_KERNELS", "torch")
    assert "OMNIRT_CPU_KERNELS is torch" in CpuPlatform().describe(torch.bfloat16)
    assert not isinstance(CpuPlatform().linear(torch.ones(2, 2).bfloat16()), PackedLinear)


@pytest.mark.parametrize(
    ("value", "reason"), [("sse", "may be amx, avx512bf16, avx2 or torch"), ("avx512bf16", "processor")]
)
def test_a_path_that_cannot_be_forced_is_a_config_error(monkeypatch, value, reason):
    pretend_processor(monkeypatch, AVX2.flags)
    monkeypatch.setenv("OMNIRT_CPU_KERNELS", value)
    with pytest.raises(ConfigError, match=reason):
        CpuPlatform()


def test_an_old_processor_runs_on_torch_and_says_so(monkeypatch):
    pretend_processor(monkeypatch, frozenset({"sse2"}))
    assert "processor" in CpuPlatform().describe(torch.bfloat16)
    assert list(CpuPlatform().dtypes()) == [torch.float32, torch.bfloat16, torch.float16]


def test_an_install_without_a_compiler_runs_on_torch_and_says_so(monkeypatch):
    pretend_processor(monkeypatch, AVX512.flags)
    monkeypatch.setattr(library, "find_spec", lambda name: None)
    assert "no C compiler" in CpuPlatform().describe(torch.bfloat16)


@needs_kernels
def test_kernels_built_from_other_sources_are_not_called(monkeypatch):
    monkeypatch.setattr(abi, "ABI_VERSION", -1)
    assert "built from other sources" in CpuPlatform().describe(torch.bfloat16)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("head_dim", [32, 24])
def test_every_op_matches_the_reference_whichever_path_takes_it(dtype, head_dim):
    platform, close = CpuPlatform(), {"atol": 0.03, "rtol": 0.02}
    x, weight = torch.randn(5, 20).to(dtype), torch.randn(6 * head_dim, 20).to(dtype) / 4
    qkv = platform.linear(weight)(x)
    assert_close(qkv, reference.linear(x, weight), **close)
    assert_close(platform.rms_norm(x.float(), weight[0], 1e-5), reference.rms_norm(x.float(), weight[0], 1e-5))

    queries, keys, values = qkv.view(5, 3, 2, head_dim).unbind(1)
    batch = BatchLayout.of([([1], 0, 5)], 32).to_device(torch.clone)
    (cache,) = platform.allocate_kv(KvShape(1, 2, head_dim), 2, dtype)
    plain = KvLayer(cache.keys.clone(), cache.values.clone())
    platform.write_kv(keys, values, cache, batch)
    reference.write_kv(keys, values, plain, batch)
    expected = reference.paged_attention(queries, plain, batch, 0.2)
    assert_close(platform.paged_attention(queries, cache, batch, 0.2), expected, **close)
    for rows in (1, 5):
        operands = (queries[None, :rows], keys[None], values[None], 0.2)
        assert_close(platform.dense_attention(*operands), reference.dense_attention(*operands), **close)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_argmax_takes_the_first_largest(dtype):
    logits = torch.randn(4, 1001).to(dtype)
    logits[0, [500, 900]] = 9
    logits[1] = -torch.inf
    logits[2, 77] = torch.nan
    assert_close(CpuPlatform().argmax(logits), reference.argmax(logits))


def test_untouched_blocks_take_no_resident_memory():
    platform, process = CpuPlatform(), psutil.Process()
    before = process.memory_info().rss
    for layer in platform.allocate_kv(KvShape(layers=16, kv_heads=4, head_dim=64), 1024, torch.bfloat16):
        layer.keys[500] = layer.values[500] = 1
        assert process.memory_info().rss - before < 16 * MIB


def test_a_worker_gets_the_threading_that_the_user_left_unset(monkeypatch):
    assert CpuPlatform().worker_environment().keys() == {"OMP_NUM_THREADS", "GOMP_SPINCOUNT"}
    assert CpuPlatform().worker_environment()["OMP_NUM_THREADS"] == str(usable_cores())
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    monkeypatch.setenv("OMP_WAIT_POLICY", "active")
    assert CpuPlatform().worker_environment() == {}


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {}, 4),
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, 4),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "1600000 100000"}, 4),
        ("2:cpu,cpuacct:/outside", {"cpu,cpuacct/cpu.cfs_quota_us": 300, "cpu,cpuacct/cpu.cfs_period_us": 100}, 3),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 4),
    ],
)
def test_cores_are_physical_and_within_affinity_and_quota(monkeypatch, tmp_path, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3, 8, 9}, raising=False)
    siblings = {f"cpu{cpu}/topology/thread_siblings_list": f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)}
    write_files(tmp_path / "sys/devices/system/cpu", siblings)
    write_files(tmp_path / "sys/fs/cgroup", files)
    assert usable_cores(write_files(tmp_path, {"proc/self/cgroup": groups})) == cores


@pytest.mark.parametrize(
    ("shares", "count", "expected"),
    [
        ([0], 1, (None, 4)),
        ([0], 2, ({0, 8, 1, 9}, 2)),
        ([1], 2, ({2, 3}, 2)),
        ([1, 2], 4, ({1, 9, 2}, 2)),
        ([4], 5, (None, 1)),
    ],
)
def test_a_device_is_a_share_of_whole_cores_unless_they_are_too_few(monkeypatch, tmp_path, shares, count, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3, 8, 9}, raising=False)
    siblings = {f"cpu{cpu}/topology/thread_siblings_list": f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)}
    write_files(tmp_path / "sys/devices/system/cpu", siblings)
    assert share_cores(shares, count, tmp_path) == expected


@pytest.mark.parametrize(
    ("groups", "names", "prefix"),
    [
        ("0::/a/b", ("a/memory.max", "a/memory.current"), ""),
        ("4:memory:/a/b", ("memory/a/memory.limit_in_bytes", "memory/a/memory.usage_in_bytes"), "total_"),
    ],
)
def test_memory_honours_a_cgroup_limit_and_counts_file_pages_as_free(tmp_path, groups, names, prefix):
    limit, usage = names
    stat = f"anon {20 * MIB}\n{prefix}active_file {4 * MIB}\n{prefix}inactive_file {6 * MIB}"
    files = {limit: 100 * MIB, usage: 30 * MIB, Path(limit).with_name("memory.stat"): stat}
    write_files(tmp_path / "sys/fs/cgroup", files)
    assert usable_memory(write_files(tmp_path, {"proc/self/cgroup": groups})) == (80 * MIB, 100 * MIB)


def test_memory_without_a_limit_is_the_machines(tmp_path):
    write_files(tmp_path, {"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "max"})
    assert usable_memory(tmp_path)[1] == psutil.virtual_memory().total


@pytest.mark.parametrize("exact", [True, False], ids=["from bfloat16", "true float32"])
def test_float32_linear_loses_no_precision_whatever_its_weights(exact):
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (torch.randn(shape, generator=generator) for shape in ((5, 70), (33, 70), (33,)))
    weight = weight.bfloat16().float() if exact else weight
    expected = torch.nn.functional.linear(x.double(), weight.double(), bias.double()).float()
    torch.testing.assert_close(CpuPlatform().linear(weight, bias)(x), expected, atol=2e-5, rtol=0)
