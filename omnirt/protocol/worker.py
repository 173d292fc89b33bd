from msgspec import Struct

from omnirt.protocol.stage import RequestClass, StageLoad, StageOutput, StageRequest, Update


class StreamCost(Struct, frozen=True, array_like=True):
    """What a process has spent on listeners since their first sound, and the speech that it has sent them for it."""

    busy_s: float
    speech_s: float


PULSE_S = 0.5


class Host(Struct, frozen=True):
    """Where a worker runs."""

    name: str = "local"
    ip: str | None = None  # set only when the deployment spans hosts
    folder: str = ""
    shared_folder: str | None = None  # in shared memory


class Address(Struct, frozen=True):
    """Of a process's inbox."""

    endpoint: str
    host: Host


class Peer(Struct, frozen=True):
    """The leg before or after another, and its stage at their edge."""

    address: Address
    sub_request_id: str
    stage: int


class AddRequest(Struct, frozen=True, tag=True):
    """A leg: those hops of a request's route that follow each other in one process."""

    sub_request_id: str
    stage_requests: list[StageRequest]
    playback_speed: float | None = None  # set when somebody listens to the audio as it comes
    serial: int = 0  # it rises from one `AddRequest` to the next
    source: Peer | None = None
    sink: Peer | None = None
    request_id: str | None = None  # for the log
    request_class: RequestClass = RequestClass.BATCH


class UpdateRequest(Struct, frozen=True, tag=True):
    """More input for a route's first stage."""

    sub_request_id: str
    update: Update


class FinishRequest(Struct, frozen=True, tag=True):
    """A later stage has finished, so end the leg; its stages report their counts."""

    sub_request_id: str


class ReclassifyRequest(Struct, frozen=True, tag=True):
    """The request has turned out to be one of many."""

    sub_request_id: str
    request_class: RequestClass


class AbortRequest(Struct, frozen=True, tag=True):
    sub_request_id: str


class StageChunk(Struct, frozen=True, tag=True, array_like=True):
    sub_request_id: str
    serial: int  # of the sender's `AddRequest`; the receiver's is the next
    index: int
    output: StageOutput


class Ack(Struct, frozen=True, tag=True, array_like=True):
    sub_request_id: str
    received: int  # outputs so far
    taken: int  # those of them that no longer wait for the stage
    backlog: int  # the updates that do
    buffered_s: float | None  # the sound that the listener has left
    queued_s: float  # and that which waits to be voiced


class ChunkBatch(Struct, frozen=True, tag=True):
    messages: list[StageChunk | Ack]


class StageLoaded(Struct, frozen=True, tag=True):
    stage: int
    seconds: float
    kernels: str


class WorkerReady(Struct, frozen=True, tag=True):
    address: Address


class WorkerFailed(Struct, frozen=True, tag=True):
    """The process can serve nobody. The engine ends its worker."""

    message: str


class Heartbeat(Struct, frozen=True, tag=True):
    resident_bytes: int


class Transfer(Struct, frozen=True, array_like=True):
    stage: int  # whose output it was
    size: int
    seconds: float


class StepReport(Struct, frozen=True, tag=True):
    """What a step gave. A failed finish ends its leg."""

    outputs: list[tuple[int, StageOutput]]
    requests: int  # whose last leg is here
    loads: dict[int, StageLoad]
    step: tuple[int, float] | None = None  # the stage that ran, and for how many seconds
    ended: list[str] = []  # legs that have finished, and whose output has arrived
    transfers: list[Transfer] = []
    stream_cost: StreamCost | None = None


WorkerCommand = AddRequest | UpdateRequest | FinishRequest | ReclassifyRequest | AbortRequest | ChunkBatch
WorkerEvent = StageLoaded | WorkerReady | WorkerFailed | Heartbeat | StepReport  # Each is sent with its number, from 0.
