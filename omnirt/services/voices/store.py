"""Voices on disk. Each is one file: a line of JSON, then the recording as it was uploaded. Every method blocks.

Later releases must read this format, which docs/reference/storage.md defines. Files are renamed into place, so readers
need no lock. No voice is cached, so servers that share a folder see each other's changes.
"""

import hashlib
import re
import unicodedata
import uuid
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec

from omnirt.errors import InvalidRequestError
from omnirt.services.storage import DamagedError, FileStore, Versioned, write_record

VERSION = 1
_MAX_HEADER_BYTES = 2**24
_NAME = re.compile(rb'"name":\s*("(?:[^"\\]|\\.)*")')
_NAME_SEARCH_BYTES = 4096


class StoredVoice(Versioned, frozen=True):
    name: str
    created_at: int
    ref_text: str
    file_size: int  # of the recording
    sha256: str
    consent: str | None = None
    speaker_description: str | None = None


class DamagedVoice(msgspec.Struct, frozen=True):
    id: str  # the file name, by which it can be deleted even if the voice's name is unreadable
    name: str | None
    message: str


def normalize_name(name: str) -> str:
    """Normalize a name, so that spellings that differ in case or in the encoding of accents are equal."""
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", name.strip()).casefold())


class VoiceStore:
    def __init__(self, data_dir: Path) -> None:
        self._file_store = FileStore(data_dir, "voice", VERSION)
        self.folder = self._file_store.folder

    def scan(self) -> tuple[list[StoredVoice], list[DamagedVoice]]:
        """List the usable voices by name, and the damaged ones. A voice of a newer version is in neither list."""
        found = []
        for path in sorted(self._files()):
            with self._file_store.skip_unusable():
                found.append(self._inspect(path))
        voices = [each for each in found if isinstance(each, StoredVoice)]
        voices.sort(key=lambda voice: normalize_name(voice.name))
        return voices, [each for each in found if isinstance(each, DamagedVoice)]

    def find(self, name: str) -> StoredVoice | None:
        with self._file_store.reading(path := self._path(name)), path.open("rb") as file:
            return self._read_header(path, file)
        return None

    def read(self, name: str) -> tuple[StoredVoice, bytes] | None:
        with self._file_store.reading(path := self._path(name)), path.open("rb") as file:
            voice, start = self._read_header(path, file), file.tell()
            self._file_store.verify(path, file, "recording", voice.file_size, voice.sha256, reread=True)
            file.seek(start)
            return voice, file.read()
        return None

    def put(self, voice: StoredVoice, recording: bytes, max_voices: int) -> None:
        """Store a voice durably. It replaces any voice of that name, even a damaged one."""
        path, part = self._path(voice.name), self.folder / f"{uuid.uuid4().hex}{self._file_store.part}"
        with self._file_store.locked():
            if self._inspect(path) is None and len(self._files()) >= max_voices:
                cause = f"the limit of {max_voices} voices is reached; delete one"
                raise InvalidRequestError(cause, code="limit_exceeded")
            if path.is_dir():
                self._file_store.remove(path)
            write_record(path, part, voice, recording)

    def delete(self, name: str) -> StoredVoice | DamagedVoice | None:
        """`name` may also be the id of a damaged voice."""
        if self._locate(name) is None:  # Taking the lock would create the folder.
            return None
        with self._file_store.locked():
            if found := self._locate(name):
                self._file_store.remove(found[0])
        return found[1] if found else None

    def _locate(self, name: str) -> tuple[Path, StoredVoice | DamagedVoice] | None:
        if found := self._inspect(path := self._path(name)):
            return path, found
        for path in self._files():
            if _file_id(path) == name and isinstance(found := self._inspect(path), DamagedVoice):
                return path, found
        return None

    def _inspect(self, path: Path) -> StoredVoice | DamagedVoice | None:
        try:
            with self._file_store.reading(path), path.open("rb") as file:
                voice = self._read_header(path, file)
                self._file_store.verify(path, file, "recording", voice.file_size, voice.sha256, reread=False)
                return voice
        except DamagedError as error:
            return DamagedVoice(_file_id(path), self._recover_name(path), error.cause)
        return None

    def _recover_name(self, path: Path) -> str | None:
        """Look for the name in a damaged file, and trust it only if the file name is its hash."""
        with suppress(OSError, msgspec.DecodeError, UnicodeError), path.open("rb") as file:
            if match := _NAME.search(file.read(_NAME_SEARCH_BYTES)):
                name = msgspec.json.decode(match[1], type=str)
                return name if self._path(name) == path else None
        return None

    def _path(self, name: str) -> Path:
        return self.folder / f"{hashlib.sha256(normalize_name(name).encode(errors='surrogatepass')).hexdigest()}.voice"

    def _files(self) -> list[Path]:
        # A copy made on macOS adds a hidden `._` file beside each one.
        return [self.folder / name for name in self._file_store.names() if name.endswith(".voice") and name[0] != "."]

    def _read_header(self, path: Path, file: BinaryIO) -> StoredVoice:
        voice = self._file_store.decode(path, file.readline(_MAX_HEADER_BYTES), StoredVoice, "first line")
        self._file_store.verify(path, file, "recording", voice.file_size, sha256=None, reread=False)
        if path != (expected := self._path(voice.name)):
            cause = f"it holds the voice {voice.name!r}, whose file must be named {expected.name}"
            raise self._file_store.damaged(path, cause)
        return voice


def _file_id(path: Path) -> str:
    return path.name.encode(errors="replace").decode()
