"""Checks a caller's data against a pydantic type or a limit, and names the field that is wrong."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from omnirt.errors import InvalidRequestError

ModelT = TypeVar("ModelT", bound=BaseModel)

_MOST_PROBLEMS = 100


def validate(model: type[ModelT], data: Any) -> ModelT:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        # Of a union's complaints, the one that got furthest is about the form that the caller meant.
        found = error.errors(include_url=False, include_context=False, include_input=False)[:_MOST_PROBLEMS]
        problems = [(_path(data, p["loc"], p["type"] == "missing"), p) for p in found]
        path, problem = max(problems, key=lambda pair: len(pair[0]) if pair[0].startswith(problems[0][0]) else -1)
        code = "missing_required_parameter" if problem["type"] == "missing" else "invalid_value"
        message = problem["msg"].removeprefix("Value error, ")[:300]
        raise InvalidRequestError(message[0].lower() + message[1:], path or None, code) from None


def too_long(cause: str) -> InvalidRequestError:
    return InvalidRequestError(f"{cause}; shorten the conversation", "messages", "context_length_exceeded")


def check_length(text: str, limit: int, param: str) -> None:
    if len(text) > limit:
        raise InvalidRequestError(f"{len(text)} characters exceed the limit of {limit}", param, "limit_exceeded")


def _path(data: Any, location: tuple[int | str, ...], missing: bool) -> str:
    """The steps of `location` that exist in the data; the others are pydantic's names for a union's members."""
    path = ""
    for index, step in enumerate(location):
        last = index == len(location) - 1
        if isinstance(step, int) and isinstance(data, list | tuple):
            path, data = f"{path}[{step}]", data[step]
        elif isinstance(data, dict) and (step in data or (missing and last)):
            if location[index + 1 : index + 2] == (step,):  # A part's tag is also the name of its field.
                continue
            path, data = f"{path}.{step}", data.get(step)
    return path.lstrip(".")[:200]
