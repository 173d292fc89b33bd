"""A model's files, in a folder or on the hub. What is cached is used without asking the hub."""

import json
import logging
import math
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from safetensors import SafetensorError, safe_open

from omnirt.errors import ConfigError, first_line
from omnirt.scratch import Scratch

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerFast

logger = logging.getLogger(__name__)

_TOKENIZER_EXTRAS = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_OLDER_TOKENIZER_FILES = ("vocab.json", "merges.txt", "added_tokens.json", "tokenizer.model", "spiece.model")


def _not_about_mrope(record: logging.LogRecord) -> bool:
    return "mrope_section" not in record.getMessage()


class Checkpoint:
    def __init__(self, source: str) -> None:
        self.source = source
        path = Path(source).expanduser()
        self.folder = path if path.is_dir() else None
        self._revision: str | None = None
        if self.folder is None:
            if path.exists():
                raise ConfigError(f"{source} is a file; give the model's folder")
            if source.startswith(("/", ".", "~")) or source.count("/") > 1:
                raise ConfigError(f"the model folder {source} does not exist")

    def find(self, name: str, download: bool = True) -> Path | None:
        if self.folder is not None:
            return path if (path := self.folder / name).is_file() else None
        with self._explained(name):
            found = hub.try_to_load_from_cache(self.source, name, revision=self._revision)
            if found is None and download:
                if name.endswith((".safetensors", ".onnx", ".pt")):
                    logger.info("Downloading %s of %s", name, self.source)
                try:
                    found = hub.hf_hub_download(self.source, name, revision=self._revision)
                except hub_errors.LocalEntryNotFoundError as error:
                    # A mirror's plain 404 comes this way too. A model that is partly cached may start offline.
                    status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
                    if self._revision is None and status != 404:
                        raise
                except hub_errors.EntryNotFoundError:
                    pass
        if not isinstance(found, str):
            return None
        # Later files come from the same commit as the first, and so lie in the same folder.
        self._revision = Path(found).parents[name.count("/")].name
        return Path(found)

    def file(self, name: str) -> Path:
        if path := self.find(name):
            return path
        if self.folder is None and self._revision is None:
            raise ConfigError(f"{self.source} is neither a folder nor a model on the hub with a {name}")
        where = "" if self.folder else ", or it is not cached and the hub cannot be reached"
        raise ConfigError(f"{self.source} has no {name}{where}")

    def json(self, name: str, required: bool = True) -> dict[str, Any]:
        path = self.file(name) if required else self.find(name)
        try:
            content = json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise ConfigError(f"{name} of {self.source} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise ConfigError(f"{name} of {self.source} must hold a JSON object")
        return content

    @cached_property
    def config(self) -> "PreTrainedConfig":
        return self.config_in("")

    def config_in(self, subfolder: str) -> "PreTrainedConfig":
        """`subfolder` ends with its slash."""
        from transformers import AutoConfig

        content = self.json(name := f"{subfolder}config.json")
        # It does not know the keys of M-RoPE in a talker's config, and says so in every process.
        logging.getLogger("transformers.modeling_rope_utils").addFilter(_not_about_mrope)
        config: PreTrainedConfig = self._read(name, lambda: AutoConfig.for_model(**content))
        return config

    @cached_property
    def tokenizer(self) -> "PreTrainedTokenizerFast":
        return self.tokenizer_in("")

    def tokenizer_in(self, subfolder: str, kind: str = "AutoTokenizer") -> "PreTrainedTokenizerFast":
        """`kind` names a class of transformers."""
        import transformers

        load = getattr(transformers, kind).from_pretrained
        # A pipeline keeps its tokenizers in folders of their own.
        config = [self.file(f"{subfolder}config.json")] if kind == "AutoTokenizer" else []
        older = () if self.find(f"{subfolder}tokenizer.json") else _OLDER_TOKENIZER_FILES
        names = ("tokenizer.json", *_TOKENIZER_EXTRAS, *older)
        files = [path for name in names if (path := self.find(subfolder + name))]
        if older and not any(path.name in older for path in files):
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
        """`stem` may begin with a subfolder."""
        return [self.file(name) for name in self._weight_names(stem)]

    def parameter_counts(self, prefix: str | tuple[str, ...] = "") -> Counter[str]:
        """By stored type, from the files' headers alone, which the hub serves without the weights."""
        self.file("config.json")
        counts: Counter[str] = Counter()
        if self.folder is None and not all(self.find(name, download=False) for name in self._weight_names()):
            for name, listed in self._listed_tensors.items():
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
    def _listed_tensors(self) -> dict[str, Any]:
        with self._explained("the weights' headers"):
            files = hub.get_safetensors_metadata(self.source, revision=self._revision).files_metadata
        return {name: tensor for file in files.values() for name, tensor in file.tensors.items()}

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

    @contextmanager
    def _explained(self, what: str) -> Iterator[None]:
        try:
            yield
        except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
            raise ConfigError(
                f"{self.source} is neither a folder nor a model on the hub; a gated or private one needs HF_TOKEN"
            ) from error
        except Exception as error:
            cause = "HF_HUB_OFFLINE is set" if hub.is_offline_mode() else first_line(error.__cause__ or error)
            raise ConfigError(f"cannot get {what} of {self.source} from the hub: {cause}") from error
