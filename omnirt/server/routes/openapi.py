"""GET /openapi.json, derived from the routes and the pydantic models of their bodies."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, get_args

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core.core_schema import BeforeValidatorFunctionSchema
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from omnirt.config.values import OneOrMore
from omnirt.server.http.responses import JSON, ErrorBody, json_response

Json = dict[str, Any]

FORM = "multipart/form-data"
_SCHEMAS = "#/components/schemas/{model}"


class Post(Route):
    """A POST route that declares its body's model, and the media types that it accepts and returns."""

    def __init__(
        self,
        path: str,
        handler: Callable[[Request], Awaitable[Response]],
        body: type[BaseModel],
        accepts: Sequence[str] = (JSON,),
        returns: Sequence[str] = (JSON,),
    ) -> None:
        super().__init__(path, handler, methods=["POST"])
        self.body, self.accepts, self.returns = body, accepts, returns


class _SchemaGenerator(GenerateJsonSchema):
    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        """Translate `ge` and the like, which pydantic leaves as they are when they follow a validator."""
        names = self.ValidationsMapping.numeric
        return {names.get(key, key): value for key, value in super().generate_inner(schema).items()}

    def function_before_schema(self, schema: BeforeValidatorFunctionSchema) -> JsonSchemaValue:
        json_schema = super().function_before_schema(schema)
        accepts_single = schema["function"]["function"] is get_args(OneOrMore)[1].func
        return {"anyOf": [json_schema, json_schema["items"]]} if accepts_single else json_schema


def openapi_route(routes: Sequence[BaseRoute]) -> Route:
    """Return the route whose document describes `routes` and itself."""

    async def openapi(request: Request) -> Response:
        return json_response(document)

    own_route = Route("/openapi.json", openapi)
    document = _document([route for route in (*routes, own_route) if isinstance(route, Route)])
    return own_route


def _document(routes: Sequence[Route]) -> Json:
    models: list[type[BaseModel]] = [ErrorBody, *(route.body for route in routes if isinstance(route, Post))]
    _, schemas = models_json_schema(
        [(model, "validation") for model in models], ref_template=_SCHEMAS, schema_generator=_SchemaGenerator
    )
    paths: dict[str, Json] = {}
    for route in routes:
        for method in sorted((route.methods or {"GET"}) - {"HEAD"}):
            paths.setdefault(route.path_format, {})[method.lower()] = _operation(route)
    return {
        "openapi": "3.1.0",
        "info": {"title": "omnirt", "version": "v1"},
        "paths": paths,
        "security": [{}, {"key": []}],
        "components": {"schemas": schemas["$defs"], "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _operation(route: Route) -> Json:
    success: Json = {"description": "The answer"}
    rejection = {"description": "A refusal", "content": _content(ErrorBody, [JSON])}
    operation: Json = {
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in route.param_convertors
        ],
        "responses": {"200": success, "4XX": rejection, "5XX": {"description": "The server cannot answer"}},
    }
    if isinstance(route, Post):
        operation["requestBody"] = {"required": True, "content": _content(route.body, route.accepts)}
        success["content"] = {media_type: {} for media_type in route.returns}
    return operation


def _content(model: type[BaseModel], media_types: Sequence[str]) -> Json:
    return {media_type: {"schema": {"$ref": _SCHEMAS.format(model=model.__name__)}} for media_type in media_types}
