"""OpenAI's error envelope, and the status for each of our errors."""

import logging
from typing import Any

import msgspec
from pydantic import BaseModel
from starlette.responses import Response

from omnirt.errors import EngineError, InvalidRequestError, OverloadedError, StorageError, UnavailableError

logger = logging.getLogger(__name__)

_STATUS_OF_CODE = {
    "too_large": 413,
    "invalid_api_key": 401,
    "origin_not_allowed": 403,
    "host_not_allowed": 403,
    "client_timeout": 408,
    "headers_too_large": 431,
    "not_found": 404,
    "video_not_ready": 404,
    "video_failed": 422,
    "method_not_allowed": 405,
}


class _Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorBody(BaseModel):
    error: _Error


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    param, message = None, str(error)
    if isinstance(error, InvalidRequestError):
        status, kind, code, param = (
            _STATUS_OF_CODE.get(error.code, 400),
            "invalid_request_error",
            error.code,
            error.param,
        )
    elif isinstance(error, OverloadedError):
        status, kind, code = 429, "rate_limit_error", "resource_exhausted"
    elif isinstance(error, StorageError):
        status, kind, code = 503 if isinstance(error, UnavailableError) else 507, "server_error", "storage_error"
    elif isinstance(error, EngineError):
        status, kind, code = 503 if isinstance(error, UnavailableError) else 500, "server_error", "engine_error"
    else:
        logger.error("a request failed", exc_info=error)
        status, kind, code, message = 500, "server_error", "internal_error", "an internal error; see the server's log"
    message = message.encode(errors="replace").decode()
    return status, ErrorBody(error=_Error(message=message, type=kind, param=param, code=code)).model_dump()


def error_response(error: Exception) -> Response:
    status, body = describe(error)
    headers = {"Retry-After": "1"} if status in (429, 503) else {}
    return Response(msgspec.json.encode(body), status, headers, "application/json")
