"""A model's files, in a folder or on the hub."""

import json
import logging
import math
import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import msgspec
from safetensors import SafetensorError, safe_open

from omnirt.errors import ConfigError
from omnirt.loader.hub import HubRepository
from omnirt.scratch import Scratch

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerFast

StructT = TypeVar("StructT", bound=msgspec.Struct)
# For the fields of a config's struct.
PositiveInt = Annotated[int, msgspec.Meta(gt=0)]
PositiveFloat = Annotated[float, msgspec.Meta(gt=0)]
NonNegativeInt = Annotated[int, msgspec.Meta(ge=0)]
NonNegativeFloat = Annotated[float, msgspec.Meta(ge=0, le=1e6)]

_TOKENIZER_EXTRAS = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_LEGACY_TOKENIZER_FILES = ("vocab.json", "merges.txt", "added_tokens.json", "tokenizer.model", "spiece.model")


def _drop_mrope_warning(record: logging.LogRecord) -> bool:
    return "mrope_section" not in record.getMessage()


class Checkpoint:
    """Finds and reads a model's files. Those of a hub model are downloaded on first use, all from one commit."""

    def __init__(self, source: str) -> None:
        """`source` is a folder, a hub id, or `ID@REVISION`."""
        path = Path(source).expanduser()
        self.source = source
        self.folder = path if path.is_dir() else None
        self._hub: HubRepository | None = None
        if self.folder is None:
            self.source, at, revision = source.partition("@")
            if path.exists():
                raise ConfigError(f"{source} is a file; give the model's folder")
            if at and self.source and Path(self.source).expanduser().is_dir():
                raise ConfigError(f"{self.source} is a folder, and only a model on the hub has revisions")
            if source.startswith(("/", ".", "~")) or self.source.count("/") > 1:
                raise ConfigError(f"the model folder {source} does not exist")
            if at and not (re.fullmatch(r"\w[\w.+/-]*", revision) and ".." not in revision):
                raise ConfigError(f"the revision of {self.source} should be a branch, tag or commit, not {revision!r}")
            self._hub = HubRepository(self.source, revision or None)

    @property
    def commit(self) -> str | None:
        """The commit of a hub model, known once one of its files has been found."""
        return self._hub.commit if self._hub else None

    @property
    def pinned(self) -> str:
        """A source with which another process opens exactly these files."""
        return f"{self.source}@{self.commit}" if self.commit else str(self._hub or self.source)

    def find(self, name: str, download: bool = True) -> Path | None:
        """Return the path of an optional file, or None if the model has none. A hub failure raises."""
        if self._hub:
            return self._hub.fetch_optional(name) if download else self._hub.cached(name)
        assert self.folder is not None
        return path if (path := self.folder / name).is_file() else None

    def file(self, name: str) -> Path:
        """Return the path of a required file."""
        if path := self._hub.fetch(name) if self._hub else self.find(name):
            return path
        if self._hub and not self.commit:
            raise ConfigError(f"{self._hub} is neither a folder nor a model on the hub with a {name}")
        raise ConfigError(f"{self.source} has no {name}")

    def json(self, name: str, required: bool = True) -> dict[str, Any]:
        path = self.file(name) if required else self.find(name)
        try:
            content = json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise ConfigError(f"{name} of {self.source} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise ConfigError(f"{name} of {self.source} must hold a JSON object")
        return content

    def struct(self, name: str, struct_type: type[StructT]) -> StructT:
        """Read a JSON file, and check it against a struct."""
        try:
            return msgspec.convert(self.json(name), struct_type)
        except msgspec.ValidationError as error:
            raise ConfigError(f"{name} of {self.source}: {error}") from error

    @cached_property
    def config(self) -> "PreTrainedConfig":
        return self.config_in("")

    def config_in(self, subfolder: str) -> "PreTrainedConfig":
        """Read the config in `subfolder`, which is empty or ends with a slash."""
        from transformers import AutoConfig

        name = f"{subfolder}config.json"
        content = self.json(name)
        # transformers does not know the M-RoPE keys in a talker's config, and would warn in every process.
        logging.getLogger("transformers.modeling_rope_utils").addFilter(_drop_mrope_warning)
        config: PreTrainedConfig = self._read(name, lambda: AutoConfig.for_model(**content))
        return config

    @cached_property
    def tokenizer(self) -> "PreTrainedTokenizerFast":
        return self.tokenizer_in("")

    def tokenizer_in(self, subfolder: str, kind: str = "AutoTokenizer") -> "PreTrainedTokenizerFast":
        """Load the tokenizer in `subfolder` with the transformers class named `kind`."""
        import transformers

        load = getattr(transformers, kind).from_pretrained
        # Only `AutoTokenizer` needs config.json, which a diffusion pipeline's tokenizer folders lack.
        config = [self.file(f"{subfolder}config.json")] if kind == "AutoTokenizer" else []
        legacy = () if self.find(f"{subfolder}tokenizer.json") else _LEGACY_TOKENIZER_FILES
        names = ("tokenizer.json", *_TOKENIZER_EXTRAS, *legacy)
        files = [path for name in names if (path := self.find(subfolder + name))]
        if legacy and not any(path.name in legacy for path in files):
            raise ConfigError(f"{self.source} has no {subfolder}tokenizer.json")
        # Read from copies, because transformers refuses the byte order mark that some editors add.
        with Scratch() as folder:
            for path in (*config, *files):
                (folder / path.name).write_bytes(path.read_bytes().removeprefix(BOM_UTF8))
            tokenizer: PreTrainedTokenizerFast = self._read(
                "the tokenizer", lambda: load(str(folder), trust_remote_code=False)
            )
        return tokenizer

    def weight_files(self, stem: str = "model") -> list[Path]:
        """Return the safetensors files named `stem`, sharded or not. `stem` may start with a subfolder."""
        return [self.file(name) for name in self._weight_names(stem)]

    def parameter_counts(self, prefix: str | tuple[str, ...] = "") -> Counter[str]:
        """Count parameters by stored dtype. This reads only headers, so it downloads no weights."""
        self.file("config.json")
        counts: Counter[str] = Counter()
        if self.folder is None and not all(self.find(name, download=False) for name in self._weight_names()):
            for name, listed in self._hub_tensors.items():
                counts[listed.dtype] += listed.parameter_count if name.startswith(prefix) else 0
            return counts
        for path in self.weight_files():
            try:
                with safe_open(path, "numpy") as file:
                    for tensor in (file.get_slice(name) for name in file.keys() if name.startswith(prefix)):  # noqa: SIM118
                        counts[tensor.get_dtype()] += math.prod(tensor.get_shape())
            except SafetensorError as error:
                raise ConfigError(f"{path} is damaged or incomplete: {error}") from error
        return counts

    @cached_property
    def _hub_tensors(self) -> dict[str, Any]:
        return self._hub.tensors() if self._hub else {}

    def _weight_names(self, stem: str = "model") -> list[str]:
        single = f"{stem}.safetensors"
        if self.find(single, download=False) or not (index := self.json(f"{single}.index.json", required=False)):
            return [single]
        files = index.get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
            raise ConfigError(f"{single}.index.json of {self.source} has no weight_map that names files")
        return sorted({stem[: stem.rfind("/") + 1] + name for name in files.values()})

    def _read(self, what: str, read: Callable[[], Any]) -> Any:
        try:
            return read()
        except Exception as error:
            raise ConfigError(f"{what} of {self.source} cannot be read: {error}") from error
