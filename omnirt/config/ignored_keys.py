"""Finds the keys of a deployment that have no effect. Only one that changes no result and no limit may stay."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Literal

from pydantic import BaseModel

from omnirt.compat import vllm_omni

KeyPath = tuple[str | int, ...]
Kind = Literal["harmless", "unsupported", "unknown"]

_TRANSPORT = "an edge's transport follows from where its stages are"
# Settings that are read and checked, but where only the default has an effect. Honouring one removes its row.
NO_EFFECT = {
    "pipeline": "the pipeline is inferred from the model",
    "session_mode": "the URL decides, by ?duplex=1; `duplex` only makes max_sessions default to 1",
    "completed_append_cache_size": "appends are not deduplicated",
    "warmup_frames": "every stage is warm before the server is ready",
    "active_stream_window": "every stream is scheduled",
    "connectors": _TRANSPORT,
    "input_connectors": _TRANSPORT,
    "output_connectors": _TRANSPORT,
    "trust_remote_code": "a checkpoint's Python is never run",
}
# Settings with the values that omnirt honours, and why it refuses the others.
_RESTRICTED: dict[str, tuple[tuple[object, ...], str]] = {
    "distributed_executor_backend": (
        (None, "mp", "uni"),
        "a stage's ranks are processes on one host; `executor: ray` spreads the stages",
    ),
    "cfg_parallel_size": ((1,), "guidance branches run in turn; ulysses_degree (--usp) spreads each over ranks"),
    "quantization": ((None, "int8"), "omnirt quantizes only to int8; a chat stage with engine: vllm takes others"),
}
_MODALITIES = ("image", "audio", "video")
# Keys that the loader consumes before the schema sees them; they count only as hints for a misspelling.
_LOADER_KEYS = {"stages": ("base_config",), "stage_id": ("engine_args", "parallel_config")}
_ONLY_FLAGS = (
    *("api_key", "host", "port", "allowed_origin", "allowed_host", "allowed_local_media_path", "data_dir", "device"),
    *("allow_private_media_urls", "served_model_name", "init_timeout", "drain_timeout", "log_format", "llm_engine"),
)


@dataclass(frozen=True, slots=True)
class IgnoredKey:
    path: KeyPath
    reason: str
    kind: Kind

    def __str__(self) -> str:
        return f"{dotted(self.path)}: {self.reason}"


def dotted(path: Iterable[str | int]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")


@dataclass(frozen=True, slots=True)
class Finder:
    homes: Mapping[str, str]  # by key of any section, where it belongs
    limits: Mapping[str, object]

    def find(self, section: BaseModel, path: KeyPath, inherited: Mapping[str, object] = {}) -> Iterator[IgnoredKey]:
        """In a section and those inside it, less any value that is the same in `inherited`."""
        fields = type(section).model_fields
        for key, value in section:
            here = (*path, key)
            if (key in inherited and inherited[key] == value) or (not path and key.startswith("x-")):
                continue
            if key not in fields:
                own = [hint for field in fields for hint in (field, *_LOADER_KEYS.get(field, ()))]
                yield from self._foreign(here, value, own)
            elif key in NO_EFFECT and value != fields[key].default and (key, value) != ("pipeline", "cascade"):
                yield IgnoredKey(here, NO_EFFECT[key], "harmless")
            elif key in _RESTRICTED and value not in _RESTRICTED[key][0]:
                yield _restricted(here, key, value)
            elif key == "cache_backend" and value not in ("none", "first_block"):
                yield IgnoredKey(here, f"first_block is used in place of {value}", "harmless")
            elif isinstance(value, BaseModel):
                yield from self.find(value, here)
            elif key == "platforms":
                for name, strays in value.items():
                    for stray, each in strays.items():
                        yield from self._foreign((key, name, stray), each, ["stages"])
            elif key == "limit_mm_per_prompt":
                yield from (self._unknown((*here, kind), _MODALITIES) for kind in value if kind not in _MODALITIES)

    def _foreign(self, path: KeyPath, value: object, own: Iterable[str]) -> Iterator[IgnoredKey]:
        key = str(path[-1])
        if value is None or (key in vllm_omni.UNSUPPORTED and vllm_omni.asks_for_nothing(key, value)):
            return
        video = vllm_omni.video_limits(value) if key == "media_io_kwargs" else None
        if video and video.items() <= self.limits.items():
            return
        if key == "engine_extras" and isinstance(value, dict):
            for inner, each in value.items():
                yield from self._foreign((*path, inner), each, ())
        elif key in vllm_omni.TUNING:
            yield IgnoredKey(path, "it only tunes vLLM-Omni's engine", "harmless")
        elif key in vllm_omni.UNSUPPORTED:
            way_out = vllm_omni.UNSUPPORTED[key] or "remove it to serve without it"
            yield IgnoredKey(path, f"omnirt cannot honour this setting of vLLM-Omni; {way_out}", "unsupported")
        else:
            yield self._unknown(path, own)

    def _unknown(self, path: KeyPath, own: Iterable[str]) -> IgnoredKey:
        spelt = str(path[-1]).lower().replace("-", "_").lstrip("_")
        hints = {key: f"did you mean {key}?" for key in (*vllm_omni.TUNING, *vllm_omni.UNSUPPORTED)}
        hints |= {key: f"give it as the flag --{key.replace('_', '-')}" for key in _ONLY_FLAGS}
        for key, home in self.homes.items():
            hints[key] = f"it belongs {home}" if key == path[-1] else f"did you mean {key}, {home}?"
        hints |= {key: f"did you mean {key}?" for key in own}
        near = get_close_matches(spelt, hints, n=1, cutoff=0.75)
        return IgnoredKey(path, "; ".join(["not a setting of omnirt", *map(hints.__getitem__, near)]), "unknown")


def _restricted(path: KeyPath, key: str, value: object) -> IgnoredKey:
    honoured, reason = _RESTRICTED[key]
    near = get_close_matches(str(value).lower(), [each for each in honoured if isinstance(each, str)], cutoff=0.8)
    unknown = key == "quantization" and value not in vllm_omni.QUANTIZATIONS
    reason = f"{value!r:.60} is not supported; " + (f"did you mean {near[0]}?" if near else reason)
    return IgnoredKey(path, reason, "unknown" if unknown else "unsupported")
