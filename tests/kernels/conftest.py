import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from omnirt.kernels import cpu
from omnirt.kernels.cpu.abi import BLOCK
from omnirt.kernels.cpu.library import AVX2, INSTRUCTION_SETS, Library, load_library
from omnirt.kernels.operands import BatchLayout, KvLayer


@pytest.fixture(scope="session", params=INSTRUCTION_SETS, ids=lambda instruction_set: instruction_set.name)
def library(request, tmp_path_factory):
    """Each instruction set: as installed where the processor has it, else built over emulated intrinsics."""
    if sys.platform != "linux" or platform.machine() != "x86_64" or not shutil.which("gcc"):
        pytest.skip("the native kernels need x86-64 Linux and a compiler")
    if request.param.runs_here() and (request.param is AVX2 or not os.environ.get("OMNIRT_EMULATE_KERNELS")):
        return load_library(request.param)
    if not AVX2.runs_here():
        pytest.skip("the processor has no AVX2")
    source = Path(cpu.__file__).with_name(f"{request.param.name}.c")
    built = tmp_path_factory.mktemp("kernels") / "emulated.so"
    flags = ["-Og", "-mavx2", "-fopenmp", "-fno-strict-aliasing", "-Wno-psabi", "-shared", "-fPIC"]
    flags += os.environ.get("CFLAGS", "").split()
    subprocess.run(["gcc", *flags, "-I", Path(__file__).with_name("emulation"), source, "-o", built, "-lm"], check=True)
    return Library(built, "emulated")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


class Pages:
    """Scattered blocks for sequences of the given final lengths. Block 0, which pads the tables, is unused."""

    def __init__(self, lengths):
        counts = [-(-length // BLOCK) for length in lengths]
        self.blocks = sum(counts) + 1
        self.tables = [table.tolist() for table in (torch.randperm(sum(counts)) + 1).split(counts)]

    def poisoned_cache(self, kv_heads, head_dim, dtype=torch.bfloat16):
        return KvLayer(*(torch.full((self.blocks, BLOCK, kv_heads, head_dim), torch.nan, dtype=dtype) for _ in "kv"))

    def batch(self, spans):
        """`spans` maps a sequence to the start and end of its new tokens."""
        layout = BatchLayout.of([(self.tables[sequence], *span) for sequence, span in spans.items()], BLOCK)
        return layout.to_device(torch.clone)


@pytest.fixture
def make_pages():
    return Pages
