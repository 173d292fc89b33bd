"""One request in the workers: its legs, and the mailbox in which their output arrives."""

import asyncio
from collections import deque
from collections.abc import Callable, Container
from dataclasses import dataclass

from omnirt.engine.planning.placement import Replica
from omnirt.engine.workers.client import WorkerClient
from omnirt.errors import EngineError
from omnirt.protocol.stage import RequestClass, StageOutput, Update
from omnirt.protocol.worker import AbortRequest, FinishRequest, ReclassifyRequest, UpdateRequest


@dataclass(eq=False, slots=True)
class SubRequest:
    name: str
    client: WorkerClient
    replicas: list[Replica]
    handle: "RequestHandle"
    live: bool = False


class RequestHandle:
    def __init__(self, replicas: list[Replica], forget: Callable[[SubRequest], None]) -> None:
        self.replicas = {replica.stage: replica for replica in replicas}
        self.sub_requests: list[SubRequest] = []  # those that have not ended
        self._forget = forget
        # An `asyncio.Queue` makes ten calls for each token.
        self._mailbox = deque[tuple[int, StageOutput] | EngineError]()
        self._loop = asyncio.get_running_loop()
        self._readers: list[asyncio.Future[None]] = []
        self._ahead: list[tuple[int, StageOutput]] = []
        self.broken = False  # some stage has finished or failed, so it takes no more input
        self.answered_epoch: int | None = None  # in which the last stage has ended a turn, read or not
        self.on_end: Callable[[], None] = lambda: None  # when nothing of it is left in any worker

    async def next(self, past: Container[int] = ()) -> tuple[int, StageOutput]:
        """Each stage's output comes in order, and ends with its finish unless the journey fails.

        The stages in `past` have ended a turn that others have not, and their output waits until they are left out.
        """
        for index, (stage, _) in enumerate(self._ahead):
            if stage not in past:
                return self._ahead.pop(index)
        while True:
            while not self._mailbox:
                self._readers.append(reader := self._loop.create_future())
                await reader
            if isinstance(mail := self._mailbox.popleft(), EngineError):
                raise mail
            if mail[0] not in past or (mail[1].finish and mail[1].finish.failed):
                return mail
            self._ahead.append(mail)

    def feed(self, update: Update) -> None:
        if not self.broken:
            self.sub_requests[0].client.send(UpdateRequest(self.sub_requests[0].name, update))

    def reclassify(self, request_class: RequestClass) -> None:
        for leg in self.sub_requests:
            leg.client.send(ReclassifyRequest(leg.name, request_class))

    def deliver(self, leg: SubRequest, stage: int, output: StageOutput) -> None:
        self._post((stage, output))
        if output.finish:
            self.broken = True
            if output.finish.failed:
                self.close()
            elif stage == leg.replicas[-1].stage:
                for earlier in self.sub_requests[: self.sub_requests.index(leg)]:
                    earlier.client.send(FinishRequest(earlier.name))
        elif output.turn and stage == max(self.replicas):
            self.answered_epoch = output.epoch

    def ended(self, leg: SubRequest) -> None:
        self.sub_requests.remove(leg)
        self._forget(leg)
        if not self.sub_requests:
            self.on_end()

    def fail(self, error: EngineError) -> None:
        self._post(error)
        self.close()

    def close(self) -> None:
        """Nothing of the request stays in any worker."""
        self.broken = True
        for leg in list(self.sub_requests):
            leg.client.send(AbortRequest(leg.name))
            self.ended(leg)

    def _post(self, mail: tuple[int, StageOutput] | EngineError) -> None:
        self._mailbox.append(mail)
        while self._readers:
            if not (reader := self._readers.pop()).cancelled():
                reader.set_result(None)
