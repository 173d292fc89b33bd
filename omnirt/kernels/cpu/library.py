"""Finds the compiled kernels that this processor can run, and calls them."""

import ctypes
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import torch

from omnirt.errors import ConfigError
from omnirt.kernels.cpu import abi


@dataclass(frozen=True, slots=True)
class InstructionSet:
    """One build of the kernels, and the processor flags that it needs."""

    name: str
    title: str
    flags: frozenset[str]  # As /proc/cpuinfo spells them.

    def runs_here(self) -> bool:
        return self.flags <= processor_flags()


AVX2 = InstructionSet("avx2", "AVX2", frozenset({"avx2", "fma"}))
AVX512 = InstructionSet(
    "avx512bf16", "AVX-512 BF16", AVX2.flags | {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_bf16"}
)
AMX = InstructionSet("amx", "AMX", AVX512.flags | {"avx512vbmi", "amx_tile", "amx_bf16"})
INSTRUCTION_SETS = (AMX, AVX512, AVX2)
"""The fastest first."""


def processor_flags() -> frozenset[str]:
    """Read the flags from /proc/cpuinfo. The set is empty on anything but x86 Linux."""
    try:
        with Path("/proc/cpuinfo").open() as lines:
            return frozenset(next((line for line in lines if line.startswith("flags")), "").split()[2:])
    except OSError:
        return frozenset()


class Library:
    """The kernels for one instruction set. torch is loaded first, so they bind to its libgomp and share its threads."""

    def __init__(self, path: Path, title: str) -> None:
        self.title = title
        try:
            library = ctypes.CDLL(str(path))
        except OSError as error:
            raise ConfigError(f"the {title} kernels do not load ({error}); install omnirt again") from error
        if ctypes.c_int64.in_dll(library, "omnirt_abi_version").value != abi.ABI_VERSION:
            raise ConfigError(f"the {title} kernels were built from other sources; install omnirt again")
        self._kernels = {name: library[f"omnirt_{name}"] for name in abi.ARGUMENTS}
        for name, kernel in self._kernels.items():
            kernel.argtypes = (*abi.ARGUMENTS[name], ctypes.c_int64)
        self.call("start")

    def call(self, kernel: str, *arguments: object) -> None:
        if status := self._kernels[kernel](*arguments, torch.get_num_threads()):
            error, message = abi.FAILURES[status]
            raise error(message)


def load_library(instruction_set: InstructionSet) -> Library:
    """Load these kernels, or raise `ConfigError` with the reason that they cannot run."""
    title = instruction_set.title
    if not instruction_set.runs_here():
        raise ConfigError(f"the {title} kernels need Linux on an x86-64 processor that has those instructions")
    spec = find_spec(f"{__package__}._{instruction_set.name}")
    if spec is None or spec.origin is None:
        raise ConfigError(
            f"the {title} kernels were not built, because no C compiler with OpenMP and those instructions was found; "
            "install gcc 11 or later, then omnirt again"
        )
    return Library(Path(spec.origin), title)
