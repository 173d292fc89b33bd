"""What the engine tells a worker process before it loads."""

from msgspec import Struct

from omnirt.core.scheduler import SchedulerConfig
from omnirt.pipelines.builder import ModelSources
from omnirt.pipelines.diffusion import DiffusionConfig
from omnirt.protocol.worker import Host


class WorkerStageConfig(Struct, frozen=True):
    stage: int
    processes: list[int]  # the worker's processes that run it, by rank
    dtype: str
    scheduler_config: SchedulerConfig
    streams_input: bool  # it gets the previous stage's output as it comes, not at the end of an answer
    stall_timeout_s: float
    diffusion_config: DiffusionConfig | None = None  # of a diffusion stage
    int8: bool = False


class WorkerConfig(Struct, frozen=True):
    """The configuration of one worker process, which it reads from stdin."""

    sources: ModelSources
    platform: str
    stages: list[WorkerStageConfig]  # of all the worker's processes
    processes: int
    edge_timeout_s: float
    secret: str | None
    process: int = 0
    events_endpoint: str = ""  # the engine's endpoint for `WorkerEvent`s
    host: Host = Host()
