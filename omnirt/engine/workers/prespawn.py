"""Starts a single-device worker early, so that it imports its libraries while the server does."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from omnirt.config.schema import Deployment
from omnirt.engine.workers.process import Processes, SpawnOptions
from omnirt.platforms.cpu.host import thread_environment

if TYPE_CHECKING:
    from omnirt.device.platform import Platform


@contextmanager
def prespawn_worker() -> Iterator[Processes]:
    """Start a worker process now, so that it imports its libraries while the server imports its own.

    The platform is unknown until torch is imported, so this guesses one CPU device. A wrong guess costs a CPU second.
    """
    processes = Processes()
    try:
        processes.start([SpawnOptions(0, thread_environment(), None, Path.cwd())])
        yield processes
    finally:
        processes.kill()


def adopt_or_dismiss(processes: Processes, deployment: Deployment, platform: "Platform") -> None:
    """Correct the guess of `prespawn_worker`: keep the process, restart it for the real platform, or kill it."""
    stages = deployment.stages or [deployment.stage(0)]
    if deployment.executor == "local" and all(stage.devices == "0" for stage in stages):
        confinement = platform.confinement([0], [0])
        processes.start([SpawnOptions(0, confinement.environment, confinement.cpus, Path.cwd())])
    else:
        processes.kill()
