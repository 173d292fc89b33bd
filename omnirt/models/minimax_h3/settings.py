"""A checkpoint's JSON files as structs."""

from typing import TypeVar

import msgspec

from omnirt.errors import ConfigError
from omnirt.loader.checkpoint import Checkpoint

T = TypeVar("T")


def settings(checkpoint: Checkpoint, name: str, kind: type[T]) -> T:
    try:
        return msgspec.convert(checkpoint.json(name), kind)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{name} of {checkpoint.source} is not valid: {error}") from error
