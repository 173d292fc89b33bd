"""Workers on a Ray cluster. Ray places and starts them; requests and tensors go by omnirt's own sockets."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from omnirt import logs, scratch
from omnirt.device.platform import Platform
from omnirt.engine.planning.placement import Placement, Worker
from omnirt.engine.workers.executor import DeviceMemory, Executor, measure_memory
from omnirt.engine.workers.process import ProcessSpec, run_worker
from omnirt.errors import ConfigError, OmnirtError, first_line
from omnirt.platforms.discovery import load_platform
from omnirt.protocol.worker import Host

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
try:
    import ray
    from ray.exceptions import RayError
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
except ImportError as error:
    raise ConfigError("--executor ray needs Ray: pip install '.[ray]' in a clone") from error

_STOPPING_S = 5.0


class WorkerHost:
    """The actor. Ray shows it only its worker's cards, and the worker's processes end with it."""

    def __init__(self, platform: str, devices: list[int]) -> None:
        scratch.sweep()
        self._platform_name, self._devices = platform, devices

    async def rooms(self) -> list[DeviceMemory] | OmnirtError:
        host = f"the host {ray.util.get_node_ip_address()} ({ray.get_runtime_context().get_node_id()[:6]})"
        try:
            return measure_memory(load_platform(self._platform_name), range(len(self._devices)), self._devices, host)
        except OmnirtError as error:
            return ConfigError(f"on {host}: {error}")

    async def run(self, jobs: Sequence[ProcessSpec], devices_by_node: dict[str, list[int]], spans_hosts: bool) -> str:
        platform, node = load_platform(self._platform_name), ray.get_runtime_context().get_node_id()
        in_use = sorted({*self._devices, *devices_by_node.get(node, ())})
        if platform.dedicated_memory:
            jobs = [replace(job, devices=[self._devices.index(device) for device in job.devices]) for job in jobs]
        host = Host(node, ray.util.get_node_ip_address() if spans_hosts else None)
        return await run_worker(jobs, [platform.confinement(job.devices, in_use) for job in jobs], host)


class RayExecutor(Executor):
    def __init__(self, platform: Platform, timeout_s: float, progress: Callable[[str], None]) -> None:
        super().__init__(platform)
        self._timeout_s, self._progress = timeout_s, progress
        self._workers: list[Worker] = []
        self._actors: dict[int, Any] = {}
        self._group: Any = None
        self._joined = not ray.is_initialized()
        if self._joined:
            try:
                ray.init(os.environ.get("RAY_ADDRESS") or "auto", logging_level=logging.WARNING)
            except (ConnectionError, RuntimeError, ValueError) as error:
                raise ConfigError(
                    f"cannot join a Ray cluster ({first_line(error)}); run `ray start` here, or set RAY_ADDRESS"
                ) from error

    def place(self, layout: Placement) -> dict[int, DeviceMemory]:
        self._workers, resource = layout.workers, self._platform.ray_resource
        bundles = [{resource: float(len(worker.devices))} for worker in layout.workers]
        self._group = ray.util.placement_group(bundles, strategy="SPREAD")
        wanted = f"{resource} in groups of {', '.join(str(len(worker.devices)) for worker in layout.workers)}"
        self._progress(f"Asking Ray for {wanted}")
        if not self._group.wait(self._timeout_s):
            free = ray.available_resources().get(resource, 0)
            raise ConfigError(
                f"Ray found no room in {self._timeout_s:g} s for {wanted}, each on one node, and has {free:g} free; "
                "add nodes, or use fewer devices"
            )
        if sum(node["Alive"] for node in ray.nodes()) > 1:
            self.ip = ray.util.get_node_ip_address()
        try:
            found = ray.get([self._actor(n).rooms.remote() for n in range(len(bundles))], timeout=self._timeout_s)
        except RayError as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise ConfigError(f"a worker's actor did not start ({cause}); install omnirt on every node") from error
        if refusal := next((rooms for rooms in found if isinstance(rooms, OmnirtError)), None):
            raise refusal
        pairs = zip(layout.workers, found, strict=True)
        return {device: room for worker, rooms in pairs for device, room in zip(worker.devices, rooms, strict=True)}

    async def run(self, worker: int, jobs: Sequence[ProcessSpec]) -> str:
        shared = {name: os.environ[name] for name in [logs.FORMAT_VARIABLE] if name in os.environ}
        jobs = [replace(job, environment=shared | job.environment) for job in jobs]
        neighbours = await asyncio.to_thread(self._devices_by_node)
        call = self._actor(worker).run.remote(jobs, neighbours, self.ip is not None)
        ending: asyncio.Future[str] = asyncio.wrap_future(call.future())
        ending.add_done_callback(lambda done: done.cancelled() or done.exception())
        try:
            return await asyncio.shield(ending)
        except RayError as error:
            return f"was lost with its Ray actor ({first_line(error)})"
        finally:
            actor = self._actors.pop(worker)
            if not ending.done():  # Asked first, so that it tidies up.
                ray.cancel(call)
                await asyncio.wait([ending], timeout=_STOPPING_S)
            ray.kill(actor)

    def close(self) -> None:
        if self._group is not None:
            with contextlib.suppress(RayError):
                ray.util.remove_placement_group(self._group)
        if self._joined:
            ray.shutdown()
        self._group, self._joined = None, False

    def _actor(self, worker: int) -> Any:
        """Ray moves the bundle of a node that is lost, and the next actor follows it."""
        if worker not in self._actors:
            counts = dict(self._group.bundle_specs[worker])
            self._actors[worker] = (
                ray.remote(WorkerHost)
                .options(
                    num_cpus=counts.pop("CPU", 0),
                    num_gpus=counts.pop("GPU", 0),
                    resources=counts,
                    scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, worker),
                )
                .remote(self._platform.name, self._workers[worker].devices)
            )
        return self._actors[worker]

    def _devices_by_node(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for worker, node in ray.util.placement_group_table(self._group)["bundles_to_node_id"].items():
            found.setdefault(node, []).extend(self._workers[worker].devices)
        return found
