"""The routes."""

import time
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router, WebSocketRoute
from starlette.types import ASGIApp

from omnirt.errors import InvalidRequestError
from omnirt.server.http.bodies import json_response
from omnirt.server.http.errors import error_response
from omnirt.server.http.inbox import InboxSpace
from omnirt.server.lifecycle import Lifecycle
from omnirt.server.middleware import AdmissionMiddleware
from omnirt.server.options import ServerOptions
from omnirt.server.playground import playground_routes
from omnirt.server.realtime.route import Realtime
from omnirt.server.routes.chat import chat_completions
from omnirt.server.routes.health import health_routes
from omnirt.server.routes.images import images
from omnirt.server.routes.openapi import openapi_route
from omnirt.server.routes.speech import speech
from omnirt.server.routes.speech_stream import speech_stream
from omnirt.server.routes.transcription import TRANSCRIPTIONS, TRANSLATIONS, transcription
from omnirt.server.routes.videos import video_routes
from omnirt.server.routes.voices import voice_routes
from omnirt.services.runtime import Runtime


def create_app(runtime: Runtime, options: ServerOptions, lifecycle: Lifecycle) -> ASGIApp:
    engine = runtime.engine
    card = {"id": engine.info.name, "object": "model", "created": int(time.time()), "owned_by": "omnirt"}
    card["tasks"] = sorted(engine.info.tasks)
    inbox_space = InboxSpace(engine.limits.max_upload_bytes)
    realtime = Realtime(engine, inbox_space)

    async def models(request: Request) -> Response:
        return json_response({"object": "list", "data": [card]})

    async def model(request: Request) -> Response:
        return json_response(card)

    async def metrics(request: Request) -> Response:
        return Response(engine.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    async def unrouted(request: Request, error: Exception) -> Response:
        code = "method_not_allowed" if isinstance(error, HTTPException) and error.status_code == 405 else "not_found"
        return error_response(
            InvalidRequestError(
                f"there is no route {request.scope.get('method', 'WebSocket')} {request.url.path}", code=code
            )
        )

    routes = [
        Route("/v1/chat/completions", partial(chat_completions, engine, options), methods=["POST"]),
        Route("/v1/audio/speech", partial(speech, engine, options), methods=["POST"]),
        WebSocketRoute("/v1/audio/speech/stream", partial(speech_stream, engine, inbox_space)),
        Route(TRANSCRIPTIONS, partial(transcription, engine, False), methods=["POST"]),
        Route(TRANSLATIONS, partial(transcription, engine, True), methods=["POST"]),
        WebSocketRoute("/v1/realtime", realtime.serve),
        WebSocketRoute("/v1/duplex", realtime.serve),
        *voice_routes(runtime.voices),
        Route("/v1/images/generations", partial(images, runtime.diffusion), methods=["POST"]),
        *video_routes(engine, runtime.videos),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        *health_routes(engine, lifecycle, realtime.registry.usage),
        Route("/metrics", metrics),
        *playground_routes(),
    ]
    routes.append(openapi_route(routes))
    # Any other exception is left to the gate, which knows whether the response has begun.
    routed = ExceptionMiddleware(Router(routes), {HTTPException: unrouted})
    return AdmissionMiddleware(routed, runtime, options, lifecycle)
