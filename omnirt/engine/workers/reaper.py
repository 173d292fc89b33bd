"""`python -m omnirt.engine.workers.reaper SESSIONS FOLDER...` kills a worker's process tree once stdin closes.

It is a separate process because the worker may be stuck, and the worker and the server may both be killed at once.
"""

import contextlib
import os
import shutil
import sys
import time

import psutil


def _kill(sessions: set[int]) -> bool:
    """Kill every process in these sessions, and return whether there was any."""
    found = False
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(process.pid) not in sessions or process.status() == psutil.STATUS_ZOMBIE:
                continue
            # Python's resource tracker removes the shared memory of the others, and then ends by itself.
            if "resource_tracker" not in " ".join(process.cmdline()):
                process.kill()
                found = True
    return found


if __name__ == "__main__":
    sys.stdin.buffer.read()
    while _kill({int(session) for session in sys.argv[1].split(",")}):
        time.sleep(0.05)
    for folder in sys.argv[2:]:
        shutil.rmtree(folder, ignore_errors=True)
