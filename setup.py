"""Builds the native CPU kernels. They are optional: without them omnirt installs, and runs on torch's ops."""

import platform
import sys
from pathlib import Path

from setuptools import Extension, setup

KERNELS = Path("omnirt/kernels/cpu")
FLAGS = ["-std=gnu11", "-O2", "-g0", "-fopenmp", "-fno-strict-aliasing", "-fno-math-errno", "-fvisibility=hidden"]
AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512bf16"]
INSTRUCTION_SETS = {"avx2": AVX2, "avx512bf16": AVX512, "amx": [*AVX512, "-mavx512vbmi", "-mamx-tile", "-mamx-bf16"]}

# Plain shared libraries for ctypes, not Python modules. There is one for each instruction set, so that a compiler too
# old for one still builds the other.
libraries = [
    Extension(
        f"omnirt.kernels.cpu._{name}",
        sources=[str(KERNELS / f"{name}.c")],
        depends=sorted(str(header) for header in KERNELS.glob("*.h")),
        extra_compile_args=[*FLAGS, *flags],
        extra_link_args=["-fopenmp"],
        libraries=["m"],
        optional=True,
    )
    for name, flags in INSTRUCTION_SETS.items()
]

setup(ext_modules=libraries if sys.platform == "linux" and platform.machine() == "x86_64" else [])
