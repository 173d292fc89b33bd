"""Starts the worker of a deployment on one device at once, so that it imports its libraries while the server does."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from omnirt.config.schema import Deployment
from omnirt.engine.workers.process import Processes, ProcessPlacement
from omnirt.platforms.cpu.host import thread_environment

if TYPE_CHECKING:
    from omnirt.device.platform import Platform


@contextmanager
def prespawn_worker() -> Iterator[Processes]:
    """Only torch can tell which platform it will be, so this is a guess. A wrong one costs a second of one core."""
    early = Processes()
    try:
        early.start([ProcessPlacement(0, thread_environment(), None, Path.cwd())])
        yield early
    finally:
        early.dismiss()


def adopt_or_dismiss(early: Processes, deployment: Deployment, platform: "Platform") -> None:
    stages = deployment.stages or [deployment.stage(0)]
    if deployment.executor == "local" and all(stage.devices == "0" for stage in stages):
        confinement = platform.confinement([0], [0])
        early.start([ProcessPlacement(0, confinement.environment, confinement.cpus, Path.cwd())])
    else:
        early.dismiss()
