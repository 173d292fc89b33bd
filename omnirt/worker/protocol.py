"""The messages between the engine and a worker."""

from msgspec import Struct

from omnirt.models.base import Hop
from omnirt.models.registry import Sources
from omnirt.runtime.messages import StageLoad, StageOutput, Update
from omnirt.runtime.scheduler import Capacity


class StageLaunch(Struct, frozen=True):
    dtype: str
    capacity: Capacity
    streams_input: bool  # its edge passes output on as it comes, not at the end of an answer


class Launch(Struct, frozen=True, tag=True):
    sources: Sources
    platform: str
    stages: list[StageLaunch]


class Start(Struct, frozen=True, tag=True):
    request_id: str
    route: list[Hop]
    playback_speed: float | None = None  # set when somebody listens to the audio as it comes


class Feed(Struct, frozen=True, tag=True):
    """More input for a route's first stage."""

    request_id: str
    update: Update


class Abort(Struct, frozen=True, tag=True):
    request_id: str


class Loaded(Struct, frozen=True, tag=True):
    stage: int
    seconds: float
    kernels: str


class Ready(Struct, frozen=True, tag=True):
    pass


class LoadFailed(Struct, frozen=True, tag=True):
    message: str


class Broken(Struct, frozen=True, tag=True):
    """A stage can serve nobody any more. The engine replaces the worker."""

    message: str


class Report(Struct, frozen=True, tag=True):
    """What a step gave. A failed finish ends its whole request; otherwise the last hop's finish does."""

    outputs: list[tuple[int, StageOutput]]
    requests: int
    loads: list[StageLoad]
    step: tuple[int, float] | None = None  # the stage that ran, and for how many seconds


Command = Launch | Start | Feed | Abort
Notice = Loaded | Ready | LoadFailed | Broken | Report
