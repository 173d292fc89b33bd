"""Builds the ASGI app from the one table of routes."""

from functools import partial

from starlette.exceptions import HTTPException
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router, WebSocketRoute
from starlette.types import ASGIApp

from omnirt.errors import InvalidRequestError
from omnirt.media.encode import CONTENT_TYPES
from omnirt.server.http.inbox import InboxSpace
from omnirt.server.http.responses import JSON, SSE, error_response
from omnirt.server.middleware import RequestGuardMiddleware
from omnirt.server.options import ServerOptions
from omnirt.server.playground import playground_routes
from omnirt.server.realtime.connection import RealtimeEndpoint
from omnirt.server.routes.chat import chat_completions
from omnirt.server.routes.chat_request import ChatRequest
from omnirt.server.routes.images import IMAGE_TYPES, ImageRequest, generate_images
from omnirt.server.routes.openapi import FORM, Post, openapi_route
from omnirt.server.routes.speech import SpeechRequest, create_speech
from omnirt.server.routes.speech_stream import stream_speech
from omnirt.server.routes.transcription import TRANSCRIPTIONS, TRANSLATIONS, TranscriptionForm, transcribe
from omnirt.server.routes.video_request import VideoForm
from omnirt.server.routes.videos import MP4, VIDEOS, VIDEOS_SYNC, VideoHandlers
from omnirt.server.routes.voices import VoiceForm, create_voice, delete_voice, list_voices
from omnirt.server.status import Lifecycle, StatusHandlers
from omnirt.services.runtime import Runtime


def create_app(runtime: Runtime, options: ServerOptions, lifecycle: Lifecycle) -> ASGIApp:
    engine = runtime.engine
    inbox_space = InboxSpace(engine.limits.max_upload_bytes)
    realtime = RealtimeEndpoint(engine, inbox_space)
    videos = VideoHandlers(engine, runtime.videos)
    status = StatusHandlers(engine, lifecycle, realtime.sessions.usage)
    audio_types, transcript_types = [*CONTENT_TYPES.values(), SSE], [JSON, "text/plain", SSE]
    routes = [
        Post("/v1/chat/completions", partial(chat_completions, engine, options), ChatRequest, returns=[JSON, SSE]),
        Post("/v1/audio/speech", partial(create_speech, engine, options), SpeechRequest, returns=audio_types),
        WebSocketRoute("/v1/audio/speech/stream", partial(stream_speech, engine, inbox_space)),
        Post(TRANSCRIPTIONS, partial(transcribe, engine), TranscriptionForm, [FORM], transcript_types),
        Post(TRANSLATIONS, partial(transcribe, engine, translate=True), TranscriptionForm, [FORM], transcript_types),
        WebSocketRoute("/v1/realtime", realtime.serve),
        WebSocketRoute("/v1/duplex", realtime.serve),
        Route("/v1/audio/voices", partial(list_voices, runtime.voices)),
        Post("/v1/audio/voices", partial(create_voice, runtime.voices), VoiceForm, [FORM]),
        Route("/v1/audio/voices/{name:voice_name}", partial(delete_voice, runtime.voices), methods=["DELETE"]),
        Post("/v1/images/generations", partial(generate_images, runtime.diffusion), ImageRequest, returns=IMAGE_TYPES),
        Post(VIDEOS, videos.create, VideoForm, [FORM, JSON]),
        Route(VIDEOS, videos.list),
        Post(VIDEOS_SYNC, videos.generate, VideoForm, [FORM, JSON], returns=[MP4]),
        Route("/v1/videos/{video_id}", videos.retrieve),
        Route("/v1/videos/{video_id}", videos.delete, methods=["DELETE"]),
        Route("/v1/videos/{video_id}/content", videos.download),
        Route("/v1/models", status.list_models),
        Route("/v1/models/{name:path}", status.retrieve_model),
        Route("/health", status.health),
        Route("/health/live", status.live),
        Route("/health/ready", status.ready),
        Route("/metrics", status.metrics),
        *playground_routes(),
    ]
    routes.append(openapi_route(routes))
    # Other exceptions are left to `RequestContext`, which knows whether the response has begun.
    router = ExceptionMiddleware(Router(routes), {HTTPException: _reject_unknown_route})
    return RequestGuardMiddleware(router, runtime, options, lifecycle)


async def _reject_unknown_route(request: Request, error: Exception) -> Response:
    code = "method_not_allowed" if isinstance(error, HTTPException) and error.status_code == 405 else "not_found"
    cause = f"there is no route {request.scope.get('method', 'WebSocket')} {request.url.path}"
    return error_response(InvalidRequestError(cause, code=code))
