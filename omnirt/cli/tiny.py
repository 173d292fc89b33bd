"""`omnirt tiny`: writes a small random checkpoint of a model family."""

import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from omnirt.errors import ConfigError
from omnirt.pipelines.registry import all_families

_WRITERS = {name: writer for family in all_families() for name, writer in family.tiny.items()}

if TYPE_CHECKING:
    _FamilyName = str
else:
    _FamilyName = Literal[*_WRITERS]  # Typer takes an argument's choices from its type.


def tiny(
    family: Annotated[_FamilyName, Argument(help=f"One of {', '.join(_WRITERS)}.")],
    folder: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder.")],
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="The seed of the random weights.")] = 0,
) -> None:
    """Write a small random checkpoint in a family's real layout. It runs the real model's code, and outputs noise."""
    from omnirt.platforms.discovery import hide_broken_backends

    hide_broken_backends()
    try:
        if folder.exists() and any(folder.iterdir()):
            raise ConfigError(f"{folder} is not empty; give a new folder, so that no checkpoint is overwritten")
        folder.mkdir(parents=True, exist_ok=True)
        pkgutil.resolve_name(_WRITERS[family])(folder, seed)
    except OSError as error:
        raise ConfigError(f"cannot write to {folder}: {error.strerror}") from error
    print(f"Wrote {folder}. Try: omnirt serve {folder}")
