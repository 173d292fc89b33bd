"""How fast the cores can read memory, by a plain loop that shares nothing with omnirt's kernels."""

import os
import subprocess
import tempfile
from pathlib import Path


def read_rate(size: int) -> float:
    """Bytes a second, over a buffer of `size` bytes, on every core that this process may use."""
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "bandwidth"), Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-O3", "-march=native", "-fopenmp", source, "-o", program], check=True)
        command = [program, str(size), str(len(os.sched_getaffinity(0)))]
        return float(subprocess.check_output(command, env={**os.environ, "OMP_PROC_BIND": "true"}))
