"""Validated value types for deploy files and request bodies, with the spellings that each accepts."""

import re
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, StringConstraints

_DTYPE_ALIASES = {"float": "float32", "fp32": "float32", "half": "float16", "fp16": "float16", "bf16": "bfloat16"}


def _drop_nulls(value: object) -> object:
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value


def _reject_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    return value


def _parse_dtype(value: object) -> object:
    return _DTYPE_ALIASES.get(value.lower(), value.lower()) if isinstance(value, str) else value


def _parse_devices(value: object) -> str:
    parts = [str(part).strip() for part in (value if isinstance(value, list | tuple) else str(value).split(","))]
    if not parts or not all(re.fullmatch("[0-9]+", part) for part in parts):
        raise ValueError(f'should be device numbers such as "0" or "0,1", not {value!r}')
    numbers = [str(int(part)) for part in parts]
    if len(set(numbers)) < len(numbers):
        raise ValueError(f"should name each device once, not {value!r}")
    return ",".join(numbers)


def _to_text(value: object) -> object:
    return str(value).lower() if isinstance(value, int | float) else value


def _to_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


_Item = TypeVar("_Item")
_NUMERIC = BeforeValidator(_reject_boolean)

Integer = Annotated[int, _NUMERIC]
Count = Annotated[int, Field(ge=0), _NUMERIC]
Positive = Annotated[int, Field(gt=0), _NUMERIC]
Real = Annotated[float, Field(allow_inf_nan=False), _NUMERIC]
PositiveReal = Annotated[Real, Field(gt=0)]
Fraction = Annotated[Real, Field(gt=0, le=1)]
Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Text = Annotated[str, BeforeValidator(_to_text)]
DType = Annotated[Literal["auto", "float32", "bfloat16", "float16"], BeforeValidator(_parse_dtype)]
Devices = Annotated[str, BeforeValidator(_parse_devices)]
OneOrMore = Annotated[list[_Item], BeforeValidator(_to_list)]
Table = Annotated[dict[str, _Item], BeforeValidator(_drop_nulls)]


MAX_DEPTH = 100


def is_too_deep(data: object) -> bool:
    """Whether `data` nests beyond the limit. pydantic, `json` and `deepcopy` each fail at some greater depth."""
    level = [data]
    for _ in range(MAX_DEPTH):
        containers = [item for item in level if isinstance(item, dict | list)]
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
        if not level:
            return False
    return any(isinstance(item, dict | list) for item in level)


def as_dict(section: BaseModel) -> dict[str, Any]:
    """Return a section's fields and unknown keys. `dict(section)` would call an unknown key named `keys`."""
    return dict(iter(section))
