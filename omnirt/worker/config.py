from msgspec import Struct

from omnirt.core.scheduler import SchedulerConfig
from omnirt.pipelines.diffusion import DiffusionConfig
from omnirt.pipelines.registry import Sources
from omnirt.protocol.worker import Host


class WorkerStageConfig(Struct, frozen=True):
    stage: int
    processes: list[int]  # of the worker, by rank
    dtype: str
    scheduler_config: SchedulerConfig
    streams_input: bool  # its edge passes output on as it comes, not at the end of an answer
    stall_timeout_s: float
    diffusion_config: DiffusionConfig | None = None  # of a diffusion stage
    int8: bool = False


class WorkerConfig(Struct, frozen=True):
    """All that a process is told before it loads. It comes on stdin."""

    sources: Sources
    platform: str
    stages: list[WorkerStageConfig]  # the whole worker's
    processes: int
    edge_timeout_s: float
    secret: str | None
    process: int = 0
    notices: str = ""  # the engine's endpoint
    host: Host = Host()
