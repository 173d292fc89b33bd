"""The model registry: finds the family that serves a checkpoint, without importing any family's code.

Each package under `omnirt.models` declares a `FAMILY` in its `__init__.py`. The command line reads these declarations
for its help, so neither they nor this module may import torch.
"""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from omnirt.errors import ConfigError

if TYPE_CHECKING:
    from omnirt.loader.checkpoint import Checkpoint

FamilyRole = Literal["asr", "llm", "tts", "omni", "diffusion"]

DIFFUSERS_INDEXES = ("modular_model_index.json", "model_index.json")


@dataclass(frozen=True)
class DefaultDeployment:
    """The deploy file that a model gets when it is served alone, without `--deploy-config`."""

    path: Path
    use_platform_sections: bool = True  # False if they were planned for a model of another size


@dataclass(frozen=True, kw_only=True)
class Family:
    """A model family: which checkpoints it serves, and where its code is.

    The role decides which class `target` must extend, and how it is constructed:

    - asr: `ASRSpec(checkpoint)`
    - llm: `ChatSpec(checkpoint)`, or `ChatSpec(checkpoint, engine_args)` for an external engine
    - tts: `TTSPipeline(checkpoint, pronunciations)`
    - omni: `OmniPipeline(checkpoint, default_voice)`
    - diffusion: `DiffusionSpec(checkpoint)`
    """

    name: str  # as error messages show it
    role: FamilyRole
    target: str  # "module:Class", imported when a checkpoint needs it
    model_types: tuple[str, ...] = ()  # the values of `model_type` in config.json that it serves
    # Recognises a checkpoint by its other files. Unless the second argument is true, it must download none.
    matches: "Callable[[Checkpoint, bool], bool] | None" = None
    fallback: bool = False  # tried after the other families of its role
    engine: str = "omnirt"  # A family for an external engine is selected by a stage's `engine` setting instead.
    requires: Mapping[str, str] = field(default_factory=dict)  # modules that `target` imports, and their pip extras
    deployment: "DefaultDeployment | Callable[[Checkpoint], DefaultDeployment] | None" = None
    tiny: Mapping[str, str] = field(default_factory=dict)  # `omnirt tiny NAME` calls "module:function"(folder, seed)
    example: str | None = None  # a hub id to suggest in error messages

    def create(self, checkpoint: "Checkpoint", *args: object) -> Any:
        """Import `target` and construct it."""
        for module, extra in self.requires.items():
            if find_spec(module) is None:
                raise ConfigError(f"{checkpoint.source} needs {module}: pip install '.[{extra}]' in a clone")
        return pkgutil.resolve_name(self.target)(checkpoint, *args)


@cache
def all_families() -> tuple[Family, ...]:
    """Every declared family, in the order in which they are tried."""
    root = import_module("omnirt.models")
    packages = [import_module(f"{root.__name__}.{module.name}") for module in pkgutil.iter_modules(root.__path__)]
    families: list[Family] = [package.FAMILY for package in packages if hasattr(package, "FAMILY")]
    return tuple(sorted(families, key=lambda family: (get_args(FamilyRole).index(family.role), family.fallback)))


def find_family(checkpoint: "Checkpoint") -> Family | None:
    """The family that serves a checkpoint, if any does."""
    # Cached files come first: a model that has no config.json must start without asking the hub for one.
    if family := _match_files(checkpoint, download=False):
        return family
    if model_type := checkpoint.json("config.json", required=False).get("model_type"):
        return next((family for family in all_families() if model_type in family.model_types), None)
    return _match_files(checkpoint, download=True)


def family_for_engine(engine: str) -> Family:
    return next(family for family in all_families() if family.engine == engine)


def diffusers_class(checkpoint: "Checkpoint", download: bool, indexes: Sequence[str] = DIFFUSERS_INDEXES) -> str | None:
    """The pipeline class that a diffusers checkpoint names, or None if it has none of these index files."""
    for index in indexes:
        if checkpoint.find(index, download):
            return str(checkpoint.json(index).get("_class_name"))
    return None


def _match_files(checkpoint: "Checkpoint", download: bool) -> Family | None:
    return next((family for family in all_families() if family.matches and family.matches(checkpoint, download)), None)
