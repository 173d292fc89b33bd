"""Video jobs of a tiny random model, through a lost worker, a shutdown, a kill and stalled uploads."""

import asyncio
import hashlib
import io
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx
import psutil
from PIL import Image

from benchmarks.servers import OMNIRT_SERVE, Server, serving
from benchmarks.soak.interference import stalling
from benchmarks.soak.ledger import Check, Ledger
from benchmarks.soak.probe import Probe
from omnirt.models.minimax_h3.tiny import write_minimax_h3

_VIDEOS = "/v1/videos"
_FIELDS = {"prompt": "A fox", "size": "64x32", "seconds": "4", "num_inference_steps": "40", "seed": "1"}
_FAULTS: dict[str, Callable[[Server], None]] = {
    "a lost worker": lambda server: Probe(server).workers()[0].kill(),
    "SIGTERM": lambda server: _stop(server, signal.SIGTERM),
    "SIGKILL": lambda server: _stop(server, signal.SIGKILL),
}


def soak_videos(ledger: Ledger, timeout_s: float) -> None:
    """Each fault meets one running and one queued job. All must end as the same file as one that met none."""
    with tempfile.TemporaryDirectory() as folder:
        (model := Path(folder, "model")).mkdir()
        write_minimax_h3(model)
        command = [*OMNIRT_SERVE, str(model), "--dtype", "float32", "--data-dir", folder, "--drain-timeout", "0"]
        pending: dict[str, str] = {}  # by job: the fault that it met
        expected = None
        for faults in (["a lost worker", "SIGTERM"], ["SIGKILL"], []):  # in each life of the server
            with serving(command) as server, _client(server) as client:
                expected = expected or _result(client, asyncio.run(_create_beside_stalled(server, client)), timeout_s)
                for fault in faults or [None]:
                    for job, met in pending.items():
                        same = _result(client, job, timeout_s) == expected
                        ledger.endings["video job", "finished" if same else "failed"] += 1
                        if not same:
                            ledger.fault(Check.KEPT, f"after {met}: {client.get(f'{_VIDEOS}/{job}').text}")
                    pending = _interrupt(server, client, fault, timeout_s) if fault else {}


def _interrupt(server: Server, client: httpx.Client, fault: str, timeout_s: float) -> dict[str, str]:
    jobs = [_create(client), _create(client)]
    _wait(client, jobs[0], lambda job: job["progress"] > 0, timeout_s)
    _FAULTS[fault](server)
    return dict.fromkeys(jobs, fault)


def _client(server: Server) -> httpx.Client:
    return httpx.Client(base_url=server.endpoint.url, timeout=60, trust_env=False)


def _create(client: httpx.Client) -> str:
    Image.new("RGB", (320, 256), "red").save(image := io.BytesIO(), "PNG")
    reply = client.post(_VIDEOS, data=_FIELDS, files={"input_reference": image.getvalue()})
    return str(reply.raise_for_status().json()["id"])


async def _create_beside_stalled(server: Server, client: httpx.Client) -> str:
    async with stalling(server.pid, urlsplit(server.endpoint.url).port or 80, 32, _VIDEOS):
        return await asyncio.to_thread(_create, client)


def _wait(client: httpx.Client, job: str, reached: Callable[[Any], bool], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while not reached(client.get(f"{_VIDEOS}/{job}").raise_for_status().json()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"a video job did not move within {timeout_s:g} s")
        time.sleep(0.05)


def _result(client: httpx.Client, job: str, timeout_s: float) -> str:
    """The checksum of its MP4, or else something that no other job has."""
    _wait(client, job, lambda job: job["status"] in ("completed", "failed"), timeout_s)
    reply = client.get(f"{_VIDEOS}/{job}/content")
    return hashlib.sha256(reply.content).hexdigest() if reply.is_success else job


def _stop(server: Server, number: signal.Signals) -> None:
    (process := psutil.Process(server.pid)).send_signal(number)
    while process.status() != psutil.STATUS_ZOMBIE:  # `serving` reaps it.
        time.sleep(0.05)
