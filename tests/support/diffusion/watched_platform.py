"""A platform that a test can watch and upset from outside, through files named for a rank's process."""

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
        if Path(os.environ[FOLDER], "inattentive").exists():  # The server then looks at its workers less often.
            sys.modules["omnirt.engine.workers.supervisor"]._TICK_S = 4
        return super().confinement(*devices)

    def _obey(self, order):
        folder, process = Path(os.environ[FOLDER]), os.getpid()
        with (folder / f"calls-{process}").open("ab") as calls:
            calls.write(b".")
        while (folder / "hold").exists():
            time.sleep(0.01)
        if (folder / f"{order}-{process}").exists():
            raise torch.OutOfMemoryError("no room")

    def dense_attention(self, *operands):
        self._obey("raise")
        return super().dense_attention(*operands)

    def dense_attention_with_lse(self, *operands):
        self._obey("raise-ring")
        return super().dense_attention_with_lse(*operands)
