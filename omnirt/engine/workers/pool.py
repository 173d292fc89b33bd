"""All workers: which replicas are up, which of them a request gets, and whose output is whose."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from omnirt.engine.observability.metrics import Metrics
from omnirt.engine.planning.placement import Placement, Replica
from omnirt.engine.requests.stream_admission import StreamAdmission
from omnirt.engine.workers.executor import Executor
from omnirt.engine.workers.handle import RequestHandle, SubRequest
from omnirt.engine.workers.process import ProcessSpec
from omnirt.engine.workers.supervisor import Supervisor, WorkerSpec
from omnirt.errors import UnavailableError
from omnirt.pipelines.diffusion import DiffusionSpec
from omnirt.protocol.stage import RequestClass, StageRequest
from omnirt.protocol.worker import AddRequest, Heartbeat, Peer, StageLoaded, StepReport, WorkerEvent

ReplicaAffinity = dict[int, Replica]
"""By stage, the replicas that a session has used. It keeps them for as long as they are up."""


class WorkerPool:
    def __init__(
        self,
        layout: Placement,
        executor: Executor,
        jobs: Sequence[Sequence[ProcessSpec]],
        init_timeout_s: float,
        metrics: Metrics,
        on_loaded: Callable[[Replica, StageLoaded], None],
    ) -> None:
        self._layout, self._metrics, self._on_loaded = layout, metrics, on_loaded
        self._replicas = [layout.replicas(stage) for stage in range(len(layout.specs))]
        self._supervisors: list[Supervisor] = []
        self._places: dict[Replica, tuple[Supervisor, int]] = {}  # with the index of its first process
        for index, (worker, own) in enumerate(zip(layout.workers, jobs, strict=True)):
            assignment = WorkerSpec(index, self._title(worker.replicas), own, init_timeout_s)
            self._supervisors.append(Supervisor(executor, assignment, partial(self._hear, index), self._changed))
            for replica in worker.replicas:
                self._places[replica] = self._supervisors[-1], worker.processes.index(replica.devices[0])
        self._sub_requests: dict[str, SubRequest] = {}
        self._load = Counter[Replica]()  # its legs
        self._live_load = Counter[Replica]()
        self._last_chosen = Counter[Replica]()
        self._serials = itertools.count(1)
        self._change = asyncio.Event()
        self.streams = StreamAdmission()

    @property
    def problem(self) -> str | None:
        """Why the server is not ready. A diffusion stage takes minutes to load, so a cascade beside it goes on."""
        stages = range(len(self._replicas))
        cascade = [stage for stage in stages if not isinstance(self._layout.specs[stage], DiffusionSpec)]
        return self._lacking(cascade or stages)

    @property
    def all_down(self) -> bool:
        return len(self.down()) == len(self._replicas)

    def down(self) -> list[int]:
        """The stages that have no replica."""
        return [stage for stage in range(len(self._replicas)) if not self._up(stage)]

    def health(self) -> list[dict[str, Any]]:
        found = []
        for replica in itertools.chain(*self._replicas):
            supervisor, name = self._places[replica][0], self._layout.specs[replica.stage].name
            state = {"status": "down", "reason": supervisor.problem} if supervisor.problem else {"status": "up"}
            where = {"stage": replica.stage, "name": name, "replica": replica.index, "devices": replica.devices}
            found.append(where | state | {"restarts": supervisor.restarts})
        return found

    async def start(self) -> None:
        await asyncio.gather(*(supervisor.start() for supervisor in self._supervisors))

    async def aclose(self) -> None:
        await asyncio.gather(*(supervisor.aclose() for supervisor in self._supervisors))

    def open(
        self,
        stage_requests: Sequence[StageRequest],
        playback_speed: float | None,
        request_class: RequestClass,
        request_id: str | None,
        home: ReplicaAffinity,
    ) -> RequestHandle:
        if problem := self._lacking(hop.stage for hop in stage_requests):
            raise UnavailableError(problem)
        chosen: list[Replica] = []
        live = request_class is RequestClass.LIVE
        for hop in stage_requests:
            chosen.append(self._choose(hop.stage, home, chosen[-1] if chosen else None, live))
        handle, serials = RequestHandle(chosen, self._forget), []
        for (supervisor, process), replicas in itertools.groupby(chosen, self._places.__getitem__):
            serials.append(next(self._serials))
            handle.sub_requests.append(
                leg := SubRequest(str(serials[-1]), supervisor.clients[process], list(replicas), handle, live)
            )
            self._sub_requests[leg.name] = leg
            self._load.update(leg.replicas)
            self._live_load.update(leg.replicas if live else ())
        sub_requests = handle.sub_requests
        try:
            for serial, before, leg, after in zip(
                serials, [None, *sub_requests], sub_requests, [*sub_requests[1:], None], strict=False
            ):
                route = [hop for hop in stage_requests if handle.replicas[hop.stage] in leg.replicas]
                source, sink = _peer(before, -1), _peer(after, 0)
                leg.client.send(
                    AddRequest(leg.name, route, playback_speed, serial, source, sink, request_id, request_class)
                )
        except BaseException:
            handle.close()
            raise
        return handle

    async def recovered(self, stages: Sequence[int], patience_s: float) -> bool:
        """Wait until each of `stages` has a replica. False at once if one cannot be expected back in time."""
        deadline = time.monotonic() + patience_s
        while self._lacking(stages):
            back_by = max(min(self._places[each][0].back_by for each in self._replicas[stage]) for stage in stages)
            if back_by > deadline:
                return False
            try:
                await asyncio.wait_for(self._change.wait(), deadline - time.monotonic())
            except TimeoutError:
                return False
        return True

    def _up(self, stage: int) -> list[Replica]:
        return [replica for replica in self._replicas[stage] if not self._places[replica][0].problem]

    def _lacking(self, stages: Iterable[int]) -> str | None:
        down = [self._replicas[stage][0] for stage in stages if not self._up(stage)]
        if not down:
            return None
        supervisor = self._places[down[0]][0]
        return f"{self._title(each for each in down if self._places[each][0] is supervisor)}: {supervisor.problem}"

    def _choose(self, stage: int, home: ReplicaAffinity, before: Replica | None, live: bool) -> Replica:
        """Each replica has room for its share of the sessions, so those are spread whatever else runs."""

        def cost(replica: Replica) -> tuple[int, int, bool, int]:
            apart = before is None or before.devices[0] != replica.devices[0]
            return live * self._live_load[replica], self._load[replica], apart, self._last_chosen[replica]

        if home.get(stage) not in (up := self._up(stage)):
            home[stage] = min(up, key=cost)
            self._last_chosen[home[stage]] = 1 + max(self._last_chosen.values(), default=0)
        return home[stage]

    def _forget(self, leg: SubRequest) -> None:
        del self._sub_requests[leg.name]
        self._load.subtract(leg.replicas)
        self._live_load.subtract(leg.replicas if leg.live else ())

    def _hear(self, worker: int, process: int, notice: WorkerEvent) -> None:
        device = self._layout.workers[worker].processes[process]
        if isinstance(notice, StepReport):
            self._metrics.report(device, notice)
            for stage, output in notice.outputs:
                if leg := self._sub_requests.get(output.request_id):
                    leg.handle.deliver(leg, stage, output)
            for name in notice.ended:
                if leg := self._sub_requests.get(name):
                    leg.handle.ended(leg)
            if notice.stream_cost or notice.ended:
                self.streams.note(device, notice.stream_cost)
        elif isinstance(notice, Heartbeat):
            self._metrics.resident(device, notice.resident_bytes)
        elif isinstance(notice, StageLoaded):
            self._on_loaded(next(each for each in self._replicas[notice.stage] if each.devices[0] == device), notice)

    def _changed(self, supervisor: Supervisor) -> None:
        worker = self._layout.workers[self._supervisors.index(supervisor)]
        self._metrics.worker(worker, not supervisor.problem, supervisor.restarts)
        if supervisor.problem:
            for leg in [leg for leg in self._sub_requests.values() if leg.client in supervisor.clients]:
                if leg.name in self._sub_requests:
                    leg.handle.fail(UnavailableError(f"{self._title(leg.replicas)}: {supervisor.problem}"))
        self._change.set()
        self._change = asyncio.Event()

    def _title(self, replicas: Iterable[Replica]) -> str:
        return ", ".join(
            f"stage {each.stage} ({self._layout.specs[each.stage].name})"
            + (f" replica {each.index}" if len(self._replicas[each.stage]) > 1 else "")
            for each in replicas
        )


def _peer(leg: SubRequest | None, end: int) -> Peer | None:
    if leg is None:
        return None
    assert leg.client.address is not None
    return Peer(leg.client.address, leg.name, leg.replicas[end].stage)
