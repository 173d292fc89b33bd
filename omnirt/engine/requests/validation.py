"""Checks a client's data against a pydantic model or a limit, with errors that name the bad field."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from omnirt.errors import InvalidRequestError

ModelT = TypeVar("ModelT", bound=BaseModel)

_MAX_ERRORS = 100


def validate(model: type[ModelT], data: Any) -> ModelT:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        details = error.errors(include_url=False, include_context=False, include_input=False)[:_MAX_ERRORS]
        located = [(_field_path(data, detail["loc"], detail["type"] == "missing"), detail) for detail in details]
        # A union reports an error for each member. The deepest one is about the member that the client meant.
        first_field = [(path, detail) for path, detail in located if path.startswith(located[0][0])]
        path, detail = max(first_field, key=lambda pair: len(pair[0]))
        code = "missing_required_parameter" if detail["type"] == "missing" else "invalid_value"
        message = detail["msg"].removeprefix("Value error, ")[:300]
        raise InvalidRequestError(message[0].lower() + message[1:], path or None, code) from None


@contextmanager
def error_param(param: str) -> Iterator[None]:
    """Attribute any `InvalidRequestError` from a lower layer to the request field `param`."""
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(error.cause, param, error.code) from None


def context_length_error(cause: str) -> InvalidRequestError:
    return InvalidRequestError(f"{cause}; shorten the conversation", "messages", "context_length_exceeded")


def check_length(text: str, limit: int, param: str) -> None:
    if len(text) > limit:
        raise InvalidRequestError(f"{len(text)} characters exceed the limit of {limit}", param, "limit_exceeded")


def _field_path(data: Any, location: tuple[int | str, ...], missing: bool) -> str:
    """Join the steps of `location` that exist in `data`. The others are pydantic's names for union members."""
    path = ""
    for index, step in enumerate(location):
        last = index == len(location) - 1
        if isinstance(step, int) and isinstance(data, list | tuple):
            path, data = f"{path}[{step}]", data[step]
        elif isinstance(data, dict) and (step in data or (missing and last)):
            if location[index + 1 : index + 2] == (step,):  # A content part's tag is also the name of its field.
                continue
            path, data = f"{path}.{step}", data.get(step)
    return path.lstrip(".")[:200]
