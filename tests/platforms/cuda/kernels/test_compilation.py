import json
import os
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

MULTIPLYING = {"_paged_attention", "_dense_attention", "_project"}


@pytest.fixture(scope="module", params=[80, pytest.param(90, marks=pytest.mark.extended)])
def capability(request):
    return request.param


@pytest.fixture(scope="module")
def report(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.triton_compile", str(capability)]
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_every_kernel_compiles(report, capability):
    compiled = {kernel["name"] for kernel in report["kernels"] if kernel["capability"] == capability}
    assert sorted(compiled) == sorted(report["declared"])


def test_shared_memory_fits_sm_86(report):
    assert [kernel for kernel in report["kernels"] if kernel["shared"] > 99 * 1024] == []


def test_other_batches_compile_nothing_new(report):
    assert report["late"] == []


def test_grids_fit_cuda(report):
    assert [grid for grid in report["grids"] if grid[0] >= 2**31 or max(grid[1:], default=0) > 65535] == []


def test_half_types_use_tensor_cores_and_float32_does_not(report):
    for kernel in report["kernels"]:
        expected = kernel["name"] in MULTIPLYING and kernel["dtype"] != "torch.float32"
        assert ("mma" in kernel["instructions"]) == expected, kernel


def test_no_kernel_uses_tf32_atomics_or_approximate_sines(report):
    assert [kernel for kernel in report["kernels"] if set(kernel["instructions"]) - {"mma"}] == []
