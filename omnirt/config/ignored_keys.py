"""Finds the keys of a deployment that omnirt does not act on, and suggests what a misspelt key was meant to be."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, Literal

from pydantic import BaseModel

from omnirt.compat import vllm_omni
from omnirt.config.values import as_dict

KeyPath = tuple[str | int, ...]
# A harmless key changes no result and no limit, so it is only logged. The other kinds stop the server from starting.
Kind = Literal["harmless", "unsupported", "unknown"]

_MODALITIES = ("image", "audio", "video")
# The loader consumes these before the schema sees them. Each is offered as a hint beside the field that it goes with.
_LOADER_KEYS = {"stages": ("base_config",), "stage_id": vllm_omni.STAGE_GROUPS}
_FLAG_ONLY = (
    *("api_key", "host", "port", "allowed_origin", "allowed_host", "allowed_local_media_path", "data_dir", "device"),
    *("allow_private_media_urls", "served_model_name", "init_timeout", "drain_timeout", "log_format", "llm_engine"),
)


@dataclass(frozen=True, slots=True)
class IgnoredKey:
    """A key that has no effect, and why."""

    path: KeyPath
    reason: str
    kind: Kind

    def __str__(self) -> str:
        return f"{format_path(self.path)}: {self.reason}"


def format_path(path: Iterable[str | int]) -> str:
    """Write a key's path as messages show it: `stages[1].max_num_seqs`."""
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")


@dataclass(frozen=True, slots=True)
class IgnoredKeyFinder:
    """Walks the sections of a validated deployment, where keys outside the schema are pydantic's extras."""

    locations: Mapping[str, str]  # where each known key belongs, in words
    limits: Mapping[str, object]

    def find(self, section: BaseModel, path: KeyPath, inherited: Mapping[str, object] = {}) -> Iterator[IgnoredKey]:
        """Search a section and the sections inside it. Skip any key that has the same value in `inherited`."""
        fields = type(section).model_fields
        accepted: vllm_omni.Section = getattr(section, "vllm_omni_keys", {})
        siblings = [*accepted, *(hint for field in fields for hint in (field, *_LOADER_KEYS.get(field, ())))]
        settings: dict[str, Any] = dict.fromkeys(accepted) | as_dict(section)  # Report accepted keys first.
        for key, value in settings.items():
            here = (*path, key)
            if (key in inherited and inherited[key] == value) or (not path and key.startswith("x-")):
                continue
            if key in accepted:
                yield from _check_accepted(here, value, accepted[key])
            elif key not in fields:
                yield from self._check_extra(here, value, siblings)
            elif isinstance(value, BaseModel):
                yield from self.find(value, here)
            elif key == "quantization" and value not in (None, "int8"):
                hint = "omnirt quantizes only to int8; a chat stage with engine: vllm takes others"
                kind: Kind = "unsupported" if value in vllm_omni.QUANTIZATIONS else "unknown"
                yield IgnoredKey(here, _explain_unsupported(value, ["int8"], hint), kind)
            elif key == "cache_backend" and value not in ("none", "first_block"):
                yield IgnoredKey(here, f"first_block is used in place of {value}", "harmless")
            elif key == "platforms":
                for platform, extras in value.items():
                    for name, extra in extras.items():
                        yield from self._check_extra((key, platform, name), extra, ["stages"])
            elif key == "limit_mm_per_prompt":
                yield from (self._unknown((*here, name), _MODALITIES) for name in value if name not in _MODALITIES)

    def _check_extra(self, path: KeyPath, value: object, siblings: Iterable[str]) -> Iterator[IgnoredKey]:
        key = str(path[-1])
        if vllm_omni.is_satisfied(key, value, self.limits):
            return
        if key == vllm_omni.ENGINE_EXTRAS and isinstance(value, dict):
            for name, extra in value.items():
                yield from self._check_extra((*path, name), extra, ())
        elif key in vllm_omni.TUNING:
            yield IgnoredKey(path, "it only tunes vLLM-Omni's engine", "harmless")
        elif key in vllm_omni.UNSUPPORTED:
            hint = vllm_omni.UNSUPPORTED[key]
            yield IgnoredKey(path, f"omnirt does not support this vLLM-Omni setting; {hint}", "unsupported")
        else:
            yield self._unknown(path, siblings)

    def _unknown(self, path: KeyPath, siblings: Iterable[str]) -> IgnoredKey:
        hints = {key: f"did you mean {key}?" for key in (*vllm_omni.TUNING, *vllm_omni.UNSUPPORTED)}
        hints |= {key: f"give it as the flag --{key.replace('_', '-')}" for key in _FLAG_ONLY}
        for key, location in self.locations.items():
            hints[key] = f"it belongs {location}" if key == path[-1] else f"did you mean {key}, {location}?"
        hints |= {key: f"did you mean {key}?" for key in siblings}
        spelling = str(path[-1]).lower().replace("-", "_").lstrip("_")
        matches = get_close_matches(spelling, hints, n=1, cutoff=0.75)
        return IgnoredKey(path, "not a setting of omnirt" + (f"; {hints[matches[0]]}" if matches else ""), "unknown")


def _check_accepted(path: KeyPath, value: object, key: vllm_omni.AcceptedKey) -> Iterator[IgnoredKey]:
    if value in (key.default, *key.equivalents):
        return
    if key.choices and value not in key.choices:
        yield IgnoredKey(path, _explain_unsupported(value, key.choices, f"use {' or '.join(key.choices)}"), "unknown")
    elif key.harmless:
        yield IgnoredKey(path, key.reason, "harmless")
    else:
        yield IgnoredKey(path, _explain_unsupported(value, key.equivalents, key.reason), "unsupported")


def _explain_unsupported(value: object, supported: Iterable[str], hint: str) -> str:
    matches = get_close_matches(str(value).lower(), supported, cutoff=0.8)
    return f"{value!r:.60} is not supported; " + (f"did you mean {matches[0]}?" if matches else hint)
