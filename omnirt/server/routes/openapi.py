"""GET /openapi.json: the HTTP routes, with the types that their bodies are validated by."""

from collections.abc import Sequence
from typing import Any, get_args

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core.core_schema import BeforeValidatorFunctionSchema
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from omnirt.config.values import OneOrMore
from omnirt.media.encode import CONTENT_TYPES
from omnirt.server.http.bodies import json_response
from omnirt.server.http.errors import ErrorBody
from omnirt.server.routes.chat_request import ChatRequest
from omnirt.server.routes.images import ImageFormat, ImageRequest
from omnirt.server.routes.speech import SpeechRequest
from omnirt.server.routes.transcription import TranscriptionForm
from omnirt.server.routes.video_request import VideoForm
from omnirt.server.routes.videos import MP4, SYNC, VIDEOS
from omnirt.server.routes.voices import VoiceForm

Json = dict[str, Any]

_JSON, _FORM, _EVENTS = "application/json", "multipart/form-data", "text/event-stream"
_SCHEMAS = "#/components/schemas/{model}"
# A body's type and encoding, and the encodings of its answers.
_BODIES: dict[str, tuple[type[BaseModel], str, list[str]]] = {
    "/v1/chat/completions": (ChatRequest, _JSON, [_JSON, _EVENTS]),
    "/v1/audio/speech": (SpeechRequest, _JSON, [*CONTENT_TYPES.values(), _EVENTS]),
    "/v1/audio/voices": (VoiceForm, _FORM, [_JSON]),
    "/v1/audio/transcriptions": (TranscriptionForm, _FORM, [_JSON, "text/plain", _EVENTS]),
    "/v1/audio/translations": (TranscriptionForm, _FORM, [_JSON, "text/plain", _EVENTS]),
    "/v1/images/generations": (ImageRequest, _JSON, [_JSON, *(f"image/{form}" for form in get_args(ImageFormat))]),
    VIDEOS: (VideoForm, _FORM, [_JSON]),
    SYNC: (VideoForm, _FORM, [MP4]),
}


class _AsValidated(GenerateJsonSchema):
    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        """pydantic leaves a bound that follows a validator in its own words, such as `ge`."""
        names = self.ValidationsMapping.numeric
        return {names.get(key, key): value for key, value in super().generate_inner(schema).items()}

    def function_before_schema(self, schema: BeforeValidatorFunctionSchema) -> JsonSchemaValue:
        shown = super().function_before_schema(schema)
        takes_one = schema["function"]["function"] is get_args(OneOrMore)[1].func
        return {"anyOf": [shown, shown["items"]]} if takes_one else shown


def openapi_route(routes: Sequence[BaseRoute]) -> Route:
    """It describes `routes` and itself."""

    async def openapi(request: Request) -> Response:
        return json_response(document)

    own = Route("/openapi.json", openapi)
    document = _document([route for route in (*routes, own) if isinstance(route, Route)])
    return own


def _document(routes: Sequence[Route]) -> Json:
    models: list[type[BaseModel]] = [ErrorBody, *(model for model, _, _ in _BODIES.values())]
    _, schemas = models_json_schema(
        [(model, "validation") for model in models], ref_template=_SCHEMAS, schema_generator=_AsValidated
    )
    paths: dict[str, Json] = {}
    for route in routes:
        for method in sorted((route.methods or {"GET"}) - {"HEAD"}):
            paths.setdefault(route.path_format, {})[method.lower()] = _operation(route, method)
    return {
        "openapi": "3.1.0",
        "info": {"title": "omnirt", "version": "v1"},
        "paths": paths,
        "security": [{}, {"key": []}],
        "components": {"schemas": schemas["$defs"], "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _operation(route: Route, method: str) -> Json:
    answer: Json = {"description": "The answer"}
    refusal = {"description": "A refusal", "content": _content(ErrorBody, _JSON)}
    operation: Json = {
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in route.param_convertors
        ],
        "responses": {"200": answer, "4XX": refusal, "5XX": {"description": "The server cannot answer"}},
    }
    if method == "POST":
        model, encoding, answers = _BODIES[route.path]
        operation["requestBody"] = {"required": True, "content": _content(model, encoding)}
        if model is VideoForm:
            operation["requestBody"]["content"] |= _content(model, _JSON)
        answer["content"] = {kind: {} for kind in answers}
    return operation


def _content(model: type[BaseModel], encoding: str) -> Json:
    return {encoding: {"schema": {"$ref": _SCHEMAS.format(model=model.__name__)}}}
