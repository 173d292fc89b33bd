"""The one way from a deploy file and flags to a `Deployment`."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from functools import reduce
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from omnirt.compat import vllm_omni
from omnirt.config.document import plain, read_document
from omnirt.config.ignored_keys import Kind, dotted
from omnirt.config.layers import Layer, Settings, checked_stage, flatten, merge_deeply, merge_files, merge_stage
from omnirt.config.schema import PIPELINE_WIDE, Deployment
from omnirt.errors import ConfigError

_PACKAGE = Path(__file__).parents[1]
_BUNDLED = ("config/deployments/*.yaml", "models/*/*.yaml")


def bundled(name: str) -> Path:
    """The deploy file of that name that ships with omnirt."""
    files = {file.stem: file for pattern in _BUNDLED for file in sorted(_PACKAGE.glob(pattern))}
    if (file := files.get(name.removesuffix(".yaml"))) is None:
        raise ConfigError(f"no bundled deployment is named {name!r}; choose from: {', '.join(files)}")
    return file


def load_deployment(
    path: str | Path | None = None,
    *,
    device: str = "cpu",
    overrides: Mapping[str, object] | None = None,
    every_stage: Mapping[str, object] | None = None,
    by_stage: Mapping[int, Settings] | None = None,
    stage_overrides: str | Mapping[Any, Any] | None = None,
    refuse: tuple[Kind, ...] = ("unknown",),
) -> Deployment:
    """Resolve a deployment. Later wins: base files, the file, its section for `device`, flags, `stage_overrides`.

    `overrides` are top-level keys and `every_stage` are stage keys; in both, None means that the flag was not given.
    `by_stage` holds the flags that are for one stage. `refuse` says which keys without effect are errors.
    """
    files = [] if path is None else _read_chain(_expanded(path))
    layers = [*files, *_platform_layers(files, device.partition(":")[0])]
    settings: Settings = reduce(merge_files, (layer.settings for layer in layers), {})

    top, each = _given(overrides or {}), flatten(_given(every_stage or {}))
    # Clearing a stage's own value lets a pipeline-wide flag reach it.
    reaching = dict.fromkeys(key for key in PIPELINE_WIDE if key in top) | each
    settings = merge_deeply(settings, top)
    settings["stage_defaults"] = flatten(merge_stage(settings.get("stage_defaults") or {}, reaching))
    stages = {key: merge_stage(stage, reaching) for key, stage in (settings.get("stages") or {}).items()}
    layers.append(Layer("flags", top | {"stage_defaults": each, "stages": dict.fromkeys(stages if each else (), each)}))

    for layer in (Layer("flags", {"stages": dict(by_stage or {})}), _stage_overrides(stage_overrides or {})):
        layers.append(layer)
        stages = merge_files({"stages": stages}, layer.settings)["stages"]
    stage_ids = sorted(stages)
    settings["stages"] = [flatten(stages[stage_id]) | {"stage_id": stage_id} for stage_id in stage_ids]
    _take_video_limits(settings)
    try:
        deployment = Deployment.model_validate(settings)
    except ValidationError as error:
        problems = dict.fromkeys(_explain(problem, layers, stage_ids) for problem in error.errors())
        raise ConfigError("\n".join(problems)) from None
    if refused := [found for found in deployment.without_effect() if found.kind in refuse]:
        lines = (_blame(_sources(layers, found.path)[-1:], found.path, found.reason) for found in refused)
        raise ConfigError("\n".join(dict.fromkeys(lines)))
    return deployment


def _take_video_limits(settings: Settings) -> None:
    """vLLM-Omni says at a stage which frames are taken from a video. Here that is one of the `limits`."""
    for section in (*settings["stages"], settings["stage_defaults"], settings):
        video, limits = vllm_omni.video_limits(section.get("media_io_kwargs")), settings.get("limits")
        if video and isinstance(limits, dict | None):
            settings["limits"] = video | _given(limits or {})


def _read_chain(path: Path, overlays: tuple[Path, ...] = ()) -> list[Layer]:
    """The file's layer, after those of the files that it inherits from."""
    settings = read_document(path)
    if "stage_args" in settings:
        raise ConfigError(
            f"{path}: stage_args: this schema is obsolete; list the stages under `stages`, "
            "each with its stage_id, devices and engine settings"
        )
    _index_stages(settings, f"{path}: ")
    if settings.get("stage_defaults") is not None:
        checked_stage(settings["stage_defaults"], f"{path}: stage_defaults")
    for name, section in _mapping(settings.get("platforms"), f"{path}: platforms").items():
        _check_platform(name, f"{path}: platforms.{name}")
        _index_stages(_mapping(section, f"{path}: platforms.{name}"), f"{path}: platforms.{name}.")
    if (name := settings.pop("base_config", None)) is None:
        return [Layer(str(path), settings)]
    base, overlays = _find_base(path, name), (*overlays, path)
    if any(base.samefile(overlay) for overlay in overlays):
        raise ConfigError(f"{path}: base_config: forms a cycle: {' -> '.join(map(str, (*overlays, base)))}")
    return [*_read_chain(base, overlays), Layer(str(path), settings)]


def _check_platform(name: str, where: str) -> None:
    known = ["cpu", *vllm_omni.PLATFORMS]
    if name not in known and name not in (known := [*known, *entry_points(group="omnirt.platforms").names]):
        near = get_close_matches(name.lower(), known, n=1, cutoff=0.75)
        hint = f"did you mean {near[0]}?" if near else f"choose from: {', '.join(known)}"
        raise ConfigError(f"{where}: no platform has this name; {hint}")


def _find_base(overlay: Path, name: object) -> Path:
    if not isinstance(name, str):
        raise ConfigError(f"{overlay}: base_config: should be the path of one file, not {name!r}")
    beside = overlay.parent / _expanded(name.replace("\\", "/"))
    try:
        return beside if os.path.isfile(beside) else bundled(name)  # noqa: PTH113 - `Path` raises on too long a name.
    except ConfigError as error:
        raise ConfigError(f"{overlay}: base_config: there is no file {beside}, and {error}") from None


def _expanded(path: str | Path) -> Path:
    try:
        return Path(path).expanduser()
    except (RuntimeError, ValueError):  # No such user, so it can only be a file's name.
        return Path(path)


def _platform_layers(files: list[Layer], device: str) -> list[Layer]:
    """Take the platform sections out of the files, and give those for this device as layers."""
    layers: list[Layer] = []
    strays: Settings = {}
    for file in files:
        platforms = file.settings.pop("platforms", {})
        section = None if platforms is None else platforms.get(device, {})
        if section is None or section.get("stages", {}) is None:
            layers, strays = [], {}
        elif section:
            stages = section.pop("stages", {})
            strays |= section
            kept = {"platforms": {device: dict(strays)}} if strays else {}
            layers.append(Layer(f"{file.source} (platforms.{device})", {"stages": stages, **kept}))
    return layers


def _index_stages(section: Settings, where: str) -> None:
    """Turn a list of stages into a mapping by stage_id, in place."""
    if (listed := section.get("stages")) is None:
        return
    if not isinstance(listed, list):
        raise ConfigError(f"{where}stages: should be a list whose entries begin `- stage_id: N`, not {listed!r:.60}")
    section["stages"] = {}
    for position, stage in enumerate(listed, 1):
        entry = f"{where}stages, entry {position}"
        _add_stage(section["stages"], _mapping(stage, entry).get("stage_id"), stage, entry, where)


def _add_stage(stages: dict[int, Settings], name: object, stage: object, entry: str, where: str) -> None:
    if not re.fullmatch("[0-9]{1,9}", str(name).strip()):
        cause = "is missing" if name is None else f"should be a whole number from 0, not {name!r:.60}"
        raise ConfigError(f"{entry}: stage_id {cause}")
    if (stage_id := int(str(name))) in stages:
        raise ConfigError(f"{entry}: duplicate stage_id {stage_id}")
    stages[stage_id] = checked_stage(stage, f"{where}stages[{stage_id}]")


def _stage_overrides(given: str | Mapping[Any, Any]) -> Layer:
    flag, example = "--stage-overrides", '{"1": {"max_num_seqs": 4}}'

    def unique(pairs: list[tuple[str, Any]]) -> Settings:
        keys = [key for key, _ in pairs]
        if repeated := next((key for key in keys if keys.count(key) > 1), None):
            raise ConfigError(f"{flag}: duplicate key {repeated}")
        return dict(pairs)

    try:
        parsed = plain(json.loads(given, object_pairs_hook=unique)) if isinstance(given, str) else given
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{flag}: is not JSON ({error}); write it like '{example}'") from None
    if not isinstance(parsed, Mapping):
        raise ConfigError(f"{flag}: should map stage ids to settings, like '{example}'")
    stages: dict[int, Settings] = {}
    for name, stage in parsed.items():
        _add_stage(stages, name, stage, flag, f"{flag}: ")
    return Layer(flag, {"stages": stages})


def _mapping(value: object, where: str) -> Settings:
    if not isinstance(value, dict | None):
        raise ConfigError(f"{where}: should be a mapping, not {value!r:.60}")
    return {} if value is None else value


def _given(flags: Mapping[str, object]) -> Settings:
    nested = {key: _given(value) if isinstance(value, Mapping) else value for key, value in flags.items()}
    return {key: value for key, value in nested.items() if value is not None and value != {}}


def _explain(problem: Mapping[str, Any], layers: list[Layer], stage_ids: list[int]) -> str:
    """One of pydantic's findings as `source: key: cause`."""
    path = list(problem["loc"])
    if path[:1] == ["stages"] and len(path) > 1:
        path[1] = stage_ids[path[1]]
    sources = _sources(layers, path or ["stages"])
    # A rule about a whole stage or file may be broken by any of its sources; one value comes from the last.
    if not (problem["type"] == "value_error" and isinstance(problem["input"], dict)):
        sources = sources[-1:]
    cause = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if problem["type"] in ("model_type", "dict_type"):
        cause = "should be a mapping"
    if problem["type"] != "value_error":
        cause += f", not {problem['input']!r:.60}"
    return _blame(sources, path, cause)


def _sources(layers: list[Layer], path: Sequence[str | int]) -> list[str]:
    return [layer.source for layer in layers if _sets(layer, path)]


def _blame(sources: list[str], path: Sequence[str | int], cause: str) -> str:
    key = dotted(path)
    if sources == ["flags"]:
        key = re.sub(r"^(stage_defaults|stages\[\d+\])\.", "", key)
    return ": ".join(filter(None, (", ".join(sources), key, cause)))


def _sets(layer: Layer, path: Sequence[str | int]) -> bool:
    node: Any = layer.settings
    for depth, part in enumerate(path):
        if not isinstance(node, dict):
            break
        if (depth, path[0]) in ((1, "stage_defaults"), (2, "stages")):
            node = flatten(node)
        node = node.get(part)
    return node is not None and (node != {} or len(path) > 1)
