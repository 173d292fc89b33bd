"""Opens the CUDA platform, or says in one line why it cannot run. It imports no kernels unless there is a GPU."""

import os
import shutil
import sysconfig
import warnings
from pathlib import Path

import torch

from omnirt.device.platform import Platform
from omnirt.errors import ConfigError, first_line

_MIN_CAPABILITY = (8, 0)  # for Triton, FlashAttention and bfloat16


def open_cuda() -> Platform:
    if torch.version.cuda is None:
        raise ConfigError(f"torch {torch.__version__} is built without CUDA; install a CUDA build, or use --device cpu")
    with warnings.catch_warnings(record=True) as caught:  # torch gives the driver's reason only as a warning.
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    if not available:
        raise ConfigError(_explain_no_gpu([first_line(warning.message) for warning in caught]))
    if (capability := torch.cuda.get_device_capability()) < _MIN_CAPABILITY:
        raise ConfigError(
            f"{torch.cuda.get_device_name()} has compute capability {capability[0]}.{capability[1]}, and omnirt needs "
            "8.0 (Ampere) or later; pick another GPU with CUDA_VISIBLE_DEVICES, or use --device cpu"
        )
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        raise ConfigError("Triton needs a C compiler to launch its kernels; install gcc and Python's headers")
    header = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    if not (header.exists() or os.environ.get("CPATH") or os.environ.get("C_INCLUDE_PATH")):
        raise ConfigError(f"Triton needs {header} to launch its kernels; install Python's headers (python3-dev)")
    try:
        from omnirt.platforms.cuda.platform import CudaPlatform
    except ImportError as error:
        raise ConfigError(f"Triton cannot be imported ({first_line(error)}); install omnirt's `cuda` extra") from error
    torch.backends.cudnn.allow_tf32 = False  # By default a float32 convolution keeps only ten bits.
    return CudaPlatform(torch.cuda)


def _explain_no_gpu(driver_warnings: list[str]) -> str:
    if driver_warnings:
        return f"CUDA cannot start ({driver_warnings[0]}); install an NVIDIA driver for CUDA {torch.version.cuda}"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"no GPU is visible with CUDA_VISIBLE_DEVICES={visible!r}; correct or unset it, or use --device cpu"
    return "no NVIDIA GPU or driver was found; check nvidia-smi (a container needs --gpus all), or use --device cpu"
