"""Tracks which replicas are up, balances requests over them, and hands their output to each request's handle."""

import asyncio
import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from omnirt.engine.observability.metrics import Metrics
from omnirt.engine.planning.memory import MemoryPlan
from omnirt.engine.planning.placement import Replica
from omnirt.engine.workers.executor import Executor
from omnirt.engine.workers.handle import RequestHandle, SubRequest
from omnirt.engine.workers.process import ProcessSpec
from omnirt.engine.workers.supervisor import Supervisor, WorkerSpec
from omnirt.errors import UnavailableError
from omnirt.protocol.stage import RequestClass, StageRequest
from omnirt.protocol.worker import AddRequest, Heartbeat, Peer, StageLoaded, StepReport, StreamCost, WorkerEvent

logger = logging.getLogger(__name__)

ReplicaAffinity = dict[int, Replica]
"""The replica that a session uses for each stage. The session keeps it for as long as it is up."""


class WorkerPool:
    """All the workers of a deployment."""

    def __init__(
        self,
        plan: MemoryPlan,
        executor: Executor,
        processes: Sequence[Sequence[ProcessSpec]],
        init_timeout_s: float,
        metrics: Metrics,
        readiness_stages: Sequence[int],
        on_stream_cost: Callable[[int, StreamCost | None], None],
    ) -> None:
        """`processes` has a list for each worker of the plan. The pool is ready while all `readiness_stages` are up."""
        self._stages, self._workers = plan.stages, plan.placement.workers
        self._metrics, self._readiness_stages, self._on_stream_cost = metrics, readiness_stages, on_stream_cost
        self._replicas = [plan.placement.replicas(stage) for stage in range(len(plan.stages))]
        self._supervisors: list[Supervisor] = []
        self._supervisor_of: dict[Replica, Supervisor] = {}
        self._process_of: dict[Replica, int] = {}  # the index, within its worker, of the replica's first process
        for index, worker in enumerate(self._workers):
            spec = WorkerSpec(index, self._describe(worker.replicas), processes[index], init_timeout_s)
            supervisor = Supervisor(executor, spec, partial(self._handle_event, index), self._handle_state_change)
            self._supervisors.append(supervisor)
            for replica in worker.replicas:
                self._supervisor_of[replica] = supervisor
                self._process_of[replica] = worker.processes.index(replica.devices[0])
        self._sub_requests: dict[str, SubRequest] = {}
        self._load = Counter[Replica]()  # open sub-requests
        self._live_load = Counter[Replica]()
        self._last_chosen = Counter[Replica]()
        self._serials = itertools.count(1)
        self._state_changed = asyncio.Event()

    @property
    def problem(self) -> str | None:
        """Why the pool is not ready, or None if it is."""
        return self._outage(self._readiness_stages)

    @property
    def all_down(self) -> bool:
        return len(self.down_stages()) == len(self._replicas)

    def down_stages(self) -> list[int]:
        return [stage for stage in range(len(self._replicas)) if not self._healthy_replicas(stage)]

    def health(self) -> list[dict[str, Any]]:
        statuses = []
        for replica in itertools.chain(*self._replicas):
            supervisor, name = self._supervisor_of[replica], self._stages[replica.stage].name
            state = {"status": "down", "reason": supervisor.problem} if supervisor.problem else {"status": "up"}
            identity = {"stage": replica.stage, "name": name, "replica": replica.index, "devices": replica.devices}
            statuses.append(identity | state | {"restarts": supervisor.restarts})
        return statuses

    async def start(self) -> None:
        await asyncio.gather(*(supervisor.start() for supervisor in self._supervisors))

    async def aclose(self) -> None:
        await asyncio.gather(*(supervisor.aclose() for supervisor in self._supervisors))

    def add_request(
        self,
        stage_requests: Sequence[StageRequest],
        playback_speed: float | None,
        request_class: RequestClass,
        request_id: str | None,
        affinity: ReplicaAffinity,
    ) -> RequestHandle:
        """Choose a replica for each stage, and send each process its part of the request."""
        if outage := self._outage(request.stage for request in stage_requests):
            raise UnavailableError(outage)
        live = request_class is RequestClass.LIVE
        replicas: list[Replica] = []
        for request in stage_requests:
            replicas.append(self._choose_replica(request.stage, affinity, replicas[-1] if replicas else None, live))
        handle = RequestHandle(replicas, self._remove)
        by_process = itertools.groupby(replicas, lambda each: (self._supervisor_of[each], self._process_of[each]))
        for (supervisor, process), group in by_process:
            sub_request = SubRequest(str(next(self._serials)), supervisor.clients[process], list(group), handle, live)
            handle.sub_requests.append(sub_request)
            self._sub_requests[sub_request.id] = sub_request
            self._load.update(sub_request.replicas)
            self._live_load.update(sub_request.replicas if live else ())
        chain = handle.sub_requests
        try:
            for index, sub_request in enumerate(chain):
                own = [request for request in stage_requests if handle.replicas[request.stage] in sub_request.replicas]
                source = _peer(chain[index - 1], -1) if index else None
                sink = _peer(chain[index + 1], 0) if index + 1 < len(chain) else None
                serial = int(sub_request.id)
                sub_request.client.send(
                    AddRequest(sub_request.id, own, playback_speed, serial, source, sink, request_id, request_class)
                )
        except BaseException:
            handle.abort()
            raise
        return handle

    async def wait_until_up(self, stages: Sequence[int], timeout_s: float) -> bool:
        """Wait until each of `stages` has a replica. Return False at once if one is not expected back in time."""
        deadline = time.monotonic() + timeout_s
        while self._outage(stages):
            back_by = max(
                min(self._supervisor_of[each].expected_ready_at for each in self._replicas[stage]) for stage in stages
            )
            if back_by > deadline:
                return False
            try:
                await asyncio.wait_for(self._state_changed.wait(), deadline - time.monotonic())
            except TimeoutError:
                return False
        return True

    def _healthy_replicas(self, stage: int) -> list[Replica]:
        return [replica for replica in self._replicas[stage] if not self._supervisor_of[replica].problem]

    def _outage(self, stages: Iterable[int]) -> str | None:
        """Explain why one of `stages` has no replica up. Return None if each has one."""
        down = [self._replicas[stage][0] for stage in stages if not self._healthy_replicas(stage)]
        if not down:
            return None
        supervisor = self._supervisor_of[down[0]]
        affected = [replica for replica in down if self._supervisor_of[replica] is supervisor]
        return f"{self._describe(affected)}: {supervisor.problem}"

    def _choose_replica(self, stage: int, affinity: ReplicaAffinity, upstream: Replica | None, live: bool) -> Replica:
        """Live load counts first, because each replica has memory for only its share of the sessions."""

        def cost(replica: Replica) -> tuple[int, int, bool, int]:
            other_device = upstream is None or upstream.devices[0] != replica.devices[0]
            return live * self._live_load[replica], self._load[replica], other_device, self._last_chosen[replica]

        healthy = self._healthy_replicas(stage)
        if affinity.get(stage) not in healthy:
            affinity[stage] = min(healthy, key=cost)
            self._last_chosen[affinity[stage]] = 1 + max(self._last_chosen.values(), default=0)
        return affinity[stage]

    def _remove(self, sub_request: SubRequest) -> None:
        del self._sub_requests[sub_request.id]
        self._load.subtract(sub_request.replicas)
        self._live_load.subtract(sub_request.replicas if sub_request.live else ())

    def _handle_event(self, worker: int, process: int, event: WorkerEvent) -> None:
        device = self._workers[worker].processes[process]
        if isinstance(event, StepReport):
            self._metrics.record_report(device, event)
            for stage, output in event.outputs:
                if sub_request := self._sub_requests.get(output.request_id):
                    sub_request.handle.deliver(sub_request, stage, output)
            for sub_request_id in event.ended:
                if sub_request := self._sub_requests.get(sub_request_id):
                    sub_request.handle.remove(sub_request)
            if event.stream_cost or event.ended:
                self._on_stream_cost(device, event.stream_cost)
        elif isinstance(event, Heartbeat):
            self._metrics.record_memory(device, event.resident_bytes)
        elif isinstance(event, StageLoaded):
            self._log_loaded(device, event)

    def _log_loaded(self, device: int, event: StageLoaded) -> None:
        stage, replicas = self._stages[event.stage], self._replicas[event.stage]
        index = next(replica.index for replica in replicas if replica.devices[0] == device)
        replica = f" (replica {index})" if len(replicas) > 1 else ""
        kernels = f" ({event.kernels})" if event.kernels else ""
        logger.info("Loaded %s %s%s in %.1f s%s", stage.name, stage.model, replica, event.seconds, kernels)

    def _handle_state_change(self, supervisor: Supervisor) -> None:
        worker = self._workers[self._supervisors.index(supervisor)]
        self._metrics.record_worker_state(worker, not supervisor.problem, supervisor.restarts)
        if supervisor.problem:
            for lost in [each for each in self._sub_requests.values() if each.client in supervisor.clients]:
                if lost.id in self._sub_requests:  # Failing a request removes its other sub-requests too.
                    lost.handle.fail(UnavailableError(f"{self._describe(lost.replicas)}: {supervisor.problem}"))
        self._state_changed.set()
        self._state_changed = asyncio.Event()

    def _describe(self, replicas: Iterable[Replica]) -> str:
        return ", ".join(
            f"stage {replica.stage} ({self._stages[replica.stage].name})"
            + (f" replica {replica.index}" if len(self._replicas[replica.stage]) > 1 else "")
            for replica in replicas
        )


def _peer(sub_request: SubRequest, position: int) -> Peer:
    """The address of a sub-request's first (0) or last (-1) stage."""
    assert sub_request.client.address is not None
    return Peer(sub_request.client.address, sub_request.id, sub_request.replicas[position].stage)
