"""`omnirt tiny`."""

from importlib import import_module
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from omnirt.errors import ConfigError


def tiny(
    family: Annotated[
        Literal["qwen3-omni", "minicpm-o", "cosyvoice3", "minimax-h3", "qwen-image", "flux", "wan"],
        Argument(help="qwen3-omni, minicpm-o, cosyvoice3, minimax-h3, qwen-image, flux or wan."),
    ],
    folder: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder.")],
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Of the weights.")] = 0,
) -> None:
    """Write a small random checkpoint in a family's real layout. It makes noise, through the real model's code."""
    from omnirt.platforms.discovery import hide_broken_backends

    hide_broken_backends()
    name = family.replace("-", "_")
    try:
        if folder.exists() and any(folder.iterdir()):
            raise ConfigError(f"{folder} is not empty; give a new folder, so that no checkpoint is overwritten")
        folder.mkdir(parents=True, exist_ok=True)
        package = "diffusers_adapter" if name in ("qwen_image", "flux", "wan") else name
        getattr(import_module(f"omnirt.models.{package}.tiny"), f"write_{name}")(folder, seed)
    except OSError as error:
        raise ConfigError(f"cannot write to {folder}: {error.strerror}") from error
    print(f"Wrote {folder}. Try: omnirt serve {folder}")
