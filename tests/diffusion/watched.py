"""A platform that a test can watch and upset from outside, through files named for a rank's process."""

import os
import time
from pathlib import Path

import torch

from omnirt.platforms.cpu.platform import CpuPlatform

FOLDER = "OMNIRT_TEST_WATCHED"


class Watched(CpuPlatform):
    name = "watched"

    def dense_attention(self, *operands):
        folder, process = Path(os.environ[FOLDER]), os.getpid()
        with (folder / f"calls-{process}").open("ab") as calls:
            calls.write(b".")
        while (folder / "hold").exists():
            time.sleep(0.01)
        if (folder / f"raise-{process}").exists():
            raise torch.OutOfMemoryError("no room")
        return super().dense_attention(*operands)
