"""Whether the process lives, and whether it should be sent work."""

from collections.abc import Callable

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from omnirt.engine.engine import Engine
from omnirt.server.http.access import PROBES
from omnirt.server.http.bodies import json_response
from omnirt.server.lifecycle import Lifecycle


def health_routes(engine: Engine, lifecycle: Lifecycle, sessions: Callable[[], object]) -> list[Route]:
    def verdict(good: str, bad: str, **detail: object) -> Response:
        if problem := lifecycle.problem or engine.problem:
            return json_response({"status": bad, "reason": problem, **detail}, {"Retry-After": "1"}, 503)
        return json_response({"status": good, **detail})

    async def health(request: Request) -> Response:
        replicas = engine.health()
        good = "healthy" if all(replica["status"] == "up" for replica in replicas) else "degraded"
        return verdict(good, "unhealthy", sessions=sessions(), replicas=replicas)

    async def live(request: Request) -> Response:
        return json_response({"status": "alive"})

    async def ready(request: Request) -> Response:
        return verdict("ready", "unready")

    return [Route(path, answer) for path, answer in zip(PROBES, (health, live, ready), strict=True)]
