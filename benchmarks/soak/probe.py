"""The server as its operator sees it: /health, /metrics and its processes."""

import json
from collections import Counter
from contextlib import suppress

import psutil
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from benchmarks.servers import Server

_GAUGES = (
    "kv_blocks_used",
    "num_requests_running",
    "num_requests_waiting",
    "stage_running_requests",
    "stage_waiting_requests",
)


class Probe:
    def __init__(self, server: Server) -> None:
        self._endpoint, self._root = server.endpoint, psutil.Process(server.pid)

    async def healthy(self) -> bool:
        return bool(json.loads(await self._get("/health"))["status"] == "healthy")

    async def held(self) -> dict[str, float]:
        """Whatever is not zero of all that an idle server holds none of."""
        samples = await self._samples()
        held = {name: sum(sample.value for sample in samples[f"omnirt_{name}"]) for name in _GAUGES}
        held["sessions"] = json.loads(await self._get("/health"))["sessions"]["active"]
        return {name: value for name, value in held.items() if value}

    async def ended(self) -> Counter[str]:
        """Requests so far: "success", and each reason for failing."""
        samples, ended = await self._samples(), Counter[str]()
        for name in ("omnirt_requests_success_total", "omnirt_requests_failed_total"):
            for sample in samples.get(name, ()):
                ended[sample.labels.get("reason", "success")] += int(sample.value)
        return ended

    def workers(self) -> list[psutil.Process]:
        workers = []
        for child in self._root.children():
            with suppress(psutil.NoSuchProcess):
                if "omnirt.worker" in child.cmdline():
                    workers.append(child)
        return sorted(workers, key=lambda worker: worker.pid)

    def resident(self) -> Counter[str]:
        """Bytes in the server and all its descendants, by their job."""
        workers, resident = self.workers(), Counter[str]()
        for process in (self._root, *self._root.children(recursive=True)):
            job = "server" if process == self._root else "workers" if process in workers else "other children"
            with suppress(psutil.NoSuchProcess):
                resident[job] += process.memory_info().rss
        return resident

    def files(self) -> int:
        """Descriptors and shared-memory mappings that the server and its workers hold."""
        return sum(
            process.num_fds() + sum(mapped.path.startswith("/dev/shm/") for mapped in process.memory_maps())
            for process in (self._root, *self.workers())
        )

    async def _samples(self) -> dict[str, list[Sample]]:
        samples: dict[str, list[Sample]] = {}
        for family in text_string_to_metric_families((await self._get("/metrics")).decode()):
            for sample in family.samples:
                samples.setdefault(sample.name, []).append(sample)
        return samples

    async def _get(self, route: str) -> bytes:
        if (reply := await self._endpoint.exchange(route)).failure:
            raise TimeoutError(f"{route}: {reply.failure}")
        return reply.body
