"""Finding a platform, and the one line that says why it cannot run."""

import os
import subprocess
import sys
import sysconfig
import warnings
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch

from omnirt.errors import ConfigError
from omnirt.platforms import discovery
from omnirt.platforms.discovery import load_platform
from omnirt.testing.emulation.registration import registered
from omnirt.testing.reference import ReferencePlatform
from tests.support.server import OMNIRT, Server

no_accelerator = pytest.mark.skipif(
    torch.version.cuda is not None or find_spec("torch_npu") is not None, reason="a device's packages are installed"
)


@no_accelerator
def test_platform_of_another_package_is_found_by_its_entry_point():
    with registered("reference", "omnirt.testing.reference:ReferencePlatform"):
        assert isinstance(load_platform("reference"), ReferencePlatform)
        assert isinstance(load_platform("auto"), ReferencePlatform)


def test_unknown_device_lists_the_known_ones():
    with pytest.raises(ConfigError, match=r"no platform named 'abacus'.*auto, cpu, cuda, npu"):
        load_platform("abacus")


@no_accelerator
@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("no_such_package:Platform", "the acme platform failed to start (ModuleNotFoundError"),
        ("omnirt.device.platform:Platform", "abstract"),
        ("omnirt.testing.reference:ReferencePlatform", "registered as 'acme', so its `name` must be that"),
    ],
)
def test_broken_package_is_named_and_auto_goes_on_without_it(target, cause, caplog):
    with registered("acme", target):
        with pytest.raises(ConfigError) as refusal:
            load_platform("acme")
        assert load_platform("auto").name == "cpu"
    assert cause in str(refusal.value) and caplog.messages == [f"Not using acme: {refusal.value}"]


@no_accelerator
def test_auto_explains_an_unused_device_only_on_a_machine_that_has_one(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(discovery, "_DRIVER_FILES", {"cuda": tmp_path / "absent", "npu": tmp_path})
    assert load_platform("auto").name == "cpu"
    assert len(caplog.messages) == 1 and caplog.messages[0].startswith("Not using npu: torch_npu is not installed")


@no_accelerator
@pytest.mark.parametrize("command", ["serve", pytest.param("check", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("device", "cause"), [("cuda", "is built without CUDA; install a CUDA"), ("npu", "torch_npu is not installed; ")]
)
def test_absent_device_is_one_line_and_never_an_emulation(command, device, cause):
    done = subprocess.run([*OMNIRT, command, "--device", device], capture_output=True, text=True)
    lines = [line for line in done.stderr.splitlines() if not line.endswith("Starting omnirt")]
    assert (done.returncode, done.stdout, len(lines)) == (1, "", 1) and cause in lines[0]


@pytest.fixture
def without_cann(tmp_path):
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object file\\nand more')")
    (info := tmp_path / "torch_npu-2.13.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: torch_npu\nVersion: 2.13.0\n")
    (info / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    environment.pop("TORCH_DEVICE_BACKEND_AUTOLOAD", None)
    return environment


def test_torch_npu_without_cann_does_not_stop_a_server_on_the_cpu(without_cann, tiny_model):
    with patch.dict(os.environ, without_cann, clear=True), Server(tiny_model) as server:
        assert server.chat("Hi", max_tokens=1).usage.completion_tokens == 1 and "Traceback" not in server.log


@pytest.mark.extended
def test_torch_npu_without_cann_does_not_stop_the_python_api(without_cann, tiny_model):
    script = (
        "import sys; from omnirt import Omni, Sampling\n"
        "with Omni(sys.argv[1], device='cpu') as omni:\n"
        "    print(omni.chat([{'role': 'user', 'content': 'Hi'}], sampling=Sampling(max_tokens=2)).finish_reason)"
    )
    done = subprocess.run([sys.executable, "-c", script, tiny_model], capture_output=True, text=True, env=without_cann)
    assert done.stdout == "length\n", done.stderr


def test_torch_npu_without_cann_is_one_line_although_torch_would_load_it(without_cann):
    done = subprocess.run([*OMNIRT, "check", "--device", "npu"], capture_output=True, text=True, env=without_cann)
    (line,) = done.stderr.splitlines()
    assert "cannot be imported (libhccl.so: cannot open shared object file); source CANN's set_env.sh" in line


def old_driver():
    warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old\nPlease update", stacklevel=1)
    return False


@pytest.fixture
def gpu(monkeypatch):
    """torch as a CUDA build that finds one GPU, until a test takes something away."""
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    answers = {"is_available": True, "device_count": 1, "get_device_capability": (8, 0), "get_device_name": "Tesla"}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("CPATH", "headers")  # This machine need not have Python's.
    return monkeypatch


@pytest.mark.parametrize(
    ("name", "answer", "environment", "cause"),
    [
        ("is_available", old_driver, {}, r"is too old\); install an NVIDIA driver for CUDA 13.0$"),
        ("is_available", lambda: False, {}, "no NVIDIA GPU or driver was found; check nvidia-smi"),
        ("is_available", lambda: False, {"CUDA_VISIBLE_DEVICES": "7"}, "with CUDA_VISIBLE_DEVICES='7'; correct"),
        ("get_device_capability", lambda: (7, 5), {}, "Tesla has compute capability 7.5, and omnirt needs 8.0"),
        ("is_available", lambda: True, {"PATH": "", "CC": ""}, "Triton needs a C compiler"),
    ],
)
def test_cuda_that_cannot_run_names_the_cause(gpu, name, answer, environment, cause):
    gpu.setattr(torch.cuda, name, answer)
    for variable, value in environment.items():
        gpu.setenv(variable, value)
    with pytest.raises(ConfigError, match=cause):
        load_platform("cuda")


def test_cuda_without_pythons_headers_names_them(gpu, tmp_path):
    gpu.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    for variable in ("CPATH", "C_INCLUDE_PATH"):
        gpu.delenv(variable, raising=False)
    with pytest.raises(ConfigError, match=r"needs .*Python.h .*python3-dev"):
        load_platform("cuda")


def test_cuda_without_triton_names_the_extra(gpu):
    gpu.setitem(sys.modules, "triton", None)
    with pytest.raises(ConfigError, match=r"Triton cannot be imported .*`cuda` extra"):
        load_platform("cuda")


def test_auto_takes_a_gpu_and_numbers_it_among_those_visible(gpu):
    gpu.setattr(torch.cuda, "device_count", lambda: 2)
    platform = load_platform("auto")
    assert (platform.device, platform.collective_backend) == (torch.device("cuda:0"), "nccl")
    assert platform.visibility([1]) == {"CUDA_VISIBLE_DEVICES": "1"}
    gpu.setenv("CUDA_VISIBLE_DEVICES", "5, GPU-ab12")
    assert platform.visibility([1, 0]) == {"CUDA_VISIBLE_DEVICES": "GPU-ab12,5"}
    with pytest.raises(ConfigError, match="cuda device 2 is asked for and 2 are visible"):
        platform.visibility([2])


def test_gpu_worker_puts_cudnns_attention_last_unless_the_user_chose(gpu):
    variable = "TORCH_CUDNN_SDPA_DEPRIORITIZED"
    gpu.delenv(variable, raising=False)
    assert load_platform("cuda").worker_environment() == {variable: "1"}
    gpu.setenv(variable, "0")
    assert load_platform("cuda").worker_environment() == {variable: "0"}
