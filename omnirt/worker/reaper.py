"""A process that waits for its worker to end, and then kills whatever the worker had started.

Neither the worker nor the server can be left to do that: both may be killed at once.
"""

import contextlib
import os
import sys
import time

import psutil


def start_reaper() -> None:
    """For a worker, which leads a session of its own. Its children must be spawned: a fork would hold the pipe."""
    read, _held_until_exit = os.pipe()
    command = [sys.executable, "-P", "-m", __name__, str(os.getpid())]
    os.posix_spawn(sys.executable, command, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, read, 0)])
    os.close(read)


def _kill_session(session: int) -> bool:
    """Whether anything was still alive."""
    found = False
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(process.pid) != session or process.pid == os.getpid():
                continue
            # Python's resource tracker removes the shared memory of the others, and then ends by itself.
            if process.status() != psutil.STATUS_ZOMBIE and "resource_tracker" not in " ".join(process.cmdline()):
                process.kill()
                found = True
    return found


if __name__ == "__main__":
    sys.stdin.buffer.read()
    while _kill_session(int(sys.argv[1])):
        time.sleep(0.05)
