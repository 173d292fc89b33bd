"""Downloads files from one commit of a hub repository. Cached files are used without contacting the hub."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from omnirt.errors import ConfigError, first_line

logger = logging.getLogger(__name__)

_WEIGHTS = (".safetensors", ".onnx", ".pt")
# By name, since releases of huggingface_hub differ in the HTTP library that raises them.
_NO_CONNECTION = ("ConnectError", "ConnectTimeout", "OfflineModeIsEnabled")
# Repositories that could not be reached. huggingface_hub retries each file for 23 s, which we wait for only once.
_unreachable: set[str] = set()


class HubError(ConfigError):
    """The hub failed, so it is unknown whether a file exists."""


class HubRepository:
    """A hub repository, pinned to the commit of the first file that is found."""

    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self.revision = name, revision
        self._snapshot: Path | None = None

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name

    @property
    def commit(self) -> str | None:
        """The pinned commit. All later files come from it, and so share one folder."""
        return self._snapshot.name if self._snapshot else None

    def cached(self, file: str) -> Path | None:
        return self._pin_snapshot(file, self._from_cache(file))

    def fetch(self, file: str) -> Path | None:
        """Return a file's path, downloading it if need be, or None if the hub says that it does not exist."""
        if (found := self._from_cache(file)) is not None:
            return self._pin_snapshot(file, found)
        if file.endswith(_WEIGHTS):
            logger.info("Downloading %s of %s", file, self.name)
        with self._translate_errors(file):
            try:
                return self._pin_snapshot(file, hub.hf_hub_download(self.name, file, revision=self._pinned_revision))
            except hub_errors.LocalEntryNotFoundError as error:
                if _status(error.__cause__) != 404:
                    raise
                self._mark_absent(file)
            except hub_errors.EntryNotFoundError:
                pass
        return None

    def fetch_optional(self, file: str) -> Path | None:
        """Like `fetch`, but return None if the hub is unreachable and the weights are already cached."""
        if (found := self._from_cache(file)) is not None:
            return self._pin_snapshot(file, found)
        if (marker := self._marker(file)) and marker.exists() and not self._is_served(file):
            return None  # A mirror's earlier 404 stands, unless it serves the file now.
        if self.name not in _unreachable or not self._has_weights() or self._is_served(file):
            try:
                return self.fetch(file)
            except HubError as error:
                if type(_root_cause(error.__cause__)).__name__ not in _NO_CONNECTION or not self._has_weights():
                    raise
                _unreachable.add(self.name)
        _warn_once(f"{file} of {self.name} is not cached and the hub cannot be reached; going on as if there is none")
        return None

    def tensors(self) -> dict[str, Any]:
        """Return each tensor's metadata from the safetensors headers, without downloading the weights."""
        with self._translate_errors("the weights' headers"):
            files = hub.get_safetensors_metadata(self.name, revision=self._pinned_revision).files_metadata
        return {name: tensor for file in files.values() for name, tensor in file.tensors.items()}

    @property
    def _pinned_revision(self) -> str | None:
        return self.commit or self.revision

    def _from_cache(self, file: str) -> object:
        """Return a cached path as a string, huggingface_hub's marker for a missing file, or None."""
        with self._translate_errors(file):
            return hub.try_to_load_from_cache(self.name, file, revision=self._pinned_revision)

    def _pin_snapshot(self, file: str, found: object) -> Path | None:
        if not isinstance(found, str):
            return None
        self._snapshot = Path(found).parents[file.count("/")]
        return Path(found)

    def _has_weights(self) -> bool:
        return self._snapshot is not None and any(path.suffix in _WEIGHTS for path in self._snapshot.rglob("*"))

    def _marker(self, file: str) -> Path | None:
        """Return where we record a missing file. huggingface_hub records the hub's 404, but not a mirror's."""
        return self._snapshot and self._snapshot.parents[1] / ".omnirt_no_exist" / self._snapshot.name / file

    def _mark_absent(self, file: str) -> None:
        if marker := self._marker(file):
            with suppress(OSError):  # The cache may be read-only.
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()

    def _is_served(self, file: str) -> bool:
        """Whether the hub has the file now. This asks once, without retries."""
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(self.name, file, revision=self._pinned_revision))
        except Exception:
            return False
        return True

    @contextmanager
    def _translate_errors(self, what: str) -> Iterator[None]:
        try:
            yield
        except hub_errors.RevisionNotFoundError as error:
            raise ConfigError(f"{self.name} has no branch, tag or commit {self._pinned_revision} on the hub") from error
        except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
            if self.commit:
                cause = "access is refused; a gated or private model needs HF_TOKEN"
                raise HubError(f"cannot get {what} of {self.name} from the hub: {cause}") from error
            raise ConfigError(
                f"{self.name} is neither a folder nor a model on the hub; a gated or private one needs HF_TOKEN"
            ) from error
        except Exception as error:
            cause = first_line(_root_cause(error))
            if hub.is_offline_mode():
                cause = "it is not cached, and HF_HUB_OFFLINE is set"
            raise HubError(f"cannot get {what} of {self.name} from the hub: {cause}") from error


def _root_cause(error: BaseException | None) -> BaseException | None:
    return (error.__cause__ or error) if isinstance(error, hub_errors.LocalEntryNotFoundError) else error


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)
