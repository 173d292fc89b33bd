"""A platform that a test observes and injects faults into, through files named after each rank's process id."""

import os
import sys
import time
from pathlib import Path

import torch

from omnirt.platforms.cpu.platform import CpuPlatform

FOLDER = "OMNIRT_TEST_WATCHED"


class Watched(CpuPlatform):
    name = "watched"

    def confinement(self, *devices):
        if Path(os.environ[FOLDER], "inattentive").exists():  # The server then checks its workers less often.
            sys.modules["omnirt.engine.workers.supervisor"]._TICK_S = 4
        return super().confinement(*devices)

    def _inject_faults(self, fault):
        folder, process = Path(os.environ[FOLDER]), os.getpid()
        with (folder / f"calls-{process}").open("ab") as calls:
            calls.write(b".")
        while (folder / "hold").exists():
            time.sleep(0.01)
        if (folder / f"{fault}-{process}").exists():
            raise torch.OutOfMemoryError("no room")

    def dense_attention(self, *operands):
        self._inject_faults("raise")
        return super().dense_attention(*operands)

    def dense_attention_with_lse(self, *operands):
        self._inject_faults("raise-ring")
        return super().dense_attention_with_lse(*operands)
