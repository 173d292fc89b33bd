"""Probes and refusals in each phase. The server runs in this process, on a runtime whose loading the test holds up."""

import asyncio
import signal
import threading

import httpx

from omnirt.engine.engine import Engine
from omnirt.engine.planning.deployment import resolve_deployment
from omnirt.media.fetch import UrlPolicy
from omnirt.platforms.discovery import load_platform
from omnirt.server import run
from omnirt.server.options import ServerOptions
from omnirt.services.runtime import Runtime

PATHS = ("/health/live", "/health/ready", "/health", "/v1/models", "/metrics")


class PausedRuntime(Runtime):
    closed = False

    def __init__(self, model):
        deployment, sources = resolve_deployment(str(model), None, "cpu", {})
        super().__init__(sources, deployment, load_platform("cpu"), policy=UrlPolicy())
        self.downloaded, self.starting, self.started = threading.Event(), asyncio.Event(), asyncio.Event()

    def download(self):
        self.downloaded.wait(60)

    async def start(self):
        self.starting.set()
        await self.started.wait()

    async def aclose(self):
        self.closed = True


async def test_probes_follow_loading_a_fault_and_a_drain_that_a_second_signal_ends(tiny_model, monkeypatch):
    async def statuses():
        responses = [await http.get(path) for path in PATHS]
        assert all(response.is_success or response.headers["retry-after"] for response in responses)
        assert [(await http.get(path)).status_code for path in ("/", "/playground/main.js")] == [200, 200]
        return [response.status_code for response in responses]

    async def begin_request():
        reader, writer = await asyncio.open_connection(*address)
        writer.write(b"GET /v1/models HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 1\r\n\r\n")
        await reader.readuntil(b"Continue\r\n\r\n")
        return reader, writer

    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr(Engine, "problem", None)
    runtime, ready = PausedRuntime(tiny_model), asyncio.Event()
    with run.bind("127.0.0.1", 0) as listener:
        address = listener.getsockname()
        serving = asyncio.create_task(run.serve(runtime, ServerOptions(drain_timeout_s=3600), listener, ready.set))
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{address[1]}", trust_env=False, timeout=60) as http:
            assert await statuses() == [200, 503, 503, 503, 503]
            runtime.downloaded.set()
            await runtime.starting.wait()
            assert await statuses() == [200, 503, 503, 503, 503]
            runtime.started.set()
            await ready.wait()
            assert await statuses() == [200] * 5
            runtime.engine.problem = "a worker is down"
            assert await statuses() == [200, 503, 503, 200, 200]
            runtime.engine.problem = None

            finishing, stuck = await begin_request(), await begin_request()
            signal.raise_signal(signal.SIGTERM)
            while (probe := await http.get("/health/ready")).is_success:
                pass
            assert probe.json() == {"status": "unready", "reason": "the server is shutting down"}
            assert await statuses() == [200, 503, 503, 503, 200]
            assert (await http.get("/v1/models")).headers["connection"] == "close"
            finishing[1].write(b" ")
            assert await finishing[0].readline() == b"HTTP/1.1 200 OK\r\n" and not runtime.closed
            signal.raise_signal(signal.SIGTERM)
            assert (await stuck[0].read()).startswith(b"HTTP/1.1 503")
            await serving
    assert runtime.closed
    for _, writer in (finishing, stuck):
        writer.close()
