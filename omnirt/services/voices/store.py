"""Voices on disk, a file each: one line of JSON, then the recording as it was uploaded. Every call blocks.

Later releases must open what this writes; docs/reference/storage.md defines it. A file is only ever renamed into place whole,
so readers need no lock, and nothing here is remembered, so servers that share a folder see each other's changes.
"""

import hashlib
import os
import re
import unicodedata
import uuid
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec

from omnirt.errors import InvalidRequestError
from omnirt.services.storage import DamagedError, FileStore, Versioned, write_atomically

VERSION = 1
_LONGEST_HEADER = 2**24
_NAME = re.compile(rb'"name":\s*("(?:[^"\\]|\\.)*")')
_NAME_WITHIN = 4096  # bytes of a file's start


class StoredVoice(Versioned, frozen=True):
    name: str
    created_at: int
    ref_text: str
    file_size: int  # of the recording
    sha256: str
    consent: str | None = None
    speaker_description: str | None = None


class DamagedVoice(msgspec.Struct, frozen=True):
    id: str  # the file's name, by which it can be deleted even if its own is lost
    name: str | None
    message: str


def folded(name: str) -> str:
    """The same for all spellings of a name that differ in case, or in how their accents are encoded."""
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", name.strip()).casefold())


class VoiceStore:
    def __init__(self, data_dir: Path) -> None:
        self._file_store = FileStore(data_dir, "voice", VERSION)
        self.folder = self._file_store.folder

    def listing(self) -> list[StoredVoice]:
        """Those that can be used, by name."""
        return self.scan()[0]

    def scan(self) -> tuple[list[StoredVoice], list[DamagedVoice]]:
        """The sound voices and the damaged ones. One of a newer version is neither."""
        found = []
        for path in sorted(self._files()):
            with self._file_store.skipping():
                found.append(self._inspect(path))
        voices = sorted((each for each in found if isinstance(each, StoredVoice)), key=lambda voice: folded(voice.name))
        return voices, [each for each in found if isinstance(each, DamagedVoice)]

    def find(self, name: str) -> StoredVoice | None:
        with self._file_store.reading(path := self._path(name)), path.open("rb") as file:
            return self._header(path, file)
        return None

    def read(self, name: str) -> tuple[StoredVoice, bytes] | None:
        with self._file_store.reading(path := self._path(name)), path.open("rb") as file:
            voice, start = self._header(path, file), file.tell()
            self._verify(path, file, voice, reread=True)
            file.seek(start)
            return voice, file.read()
        return None

    def put(self, voice: StoredVoice, recording: bytes, most: int) -> None:
        """It replaces the voice of that name, even a damaged one. Once this returns, the voice outlasts a power cut."""
        path, part = self._path(voice.name), self.folder / f"{uuid.uuid4().hex}{self._file_store.part}"
        with self._file_store.changing():
            if self._inspect(path) is None and len(self._files()) >= most:
                raise InvalidRequestError(f"the limit of {most} voices is reached; delete one", code="limit_exceeded")
            if path.is_dir():
                self._file_store.remove(path)
            write_atomically(path, part, [msgspec.json.encode(voice), b"\n", recording])

    def delete(self, name: str) -> StoredVoice | DamagedVoice | None:
        """`name` may also be the id of a damaged voice."""
        if self._locate(name) is None:  # Taking the lock would create the folder.
            return None
        with self._file_store.changing():
            if found := self._locate(name):
                self._file_store.remove(found[0])
        return found[1] if found else None

    def _locate(self, name: str) -> tuple[Path, StoredVoice | DamagedVoice] | None:
        if found := self._inspect(path := self._path(name)):
            return path, found
        for path in self._files():
            if _id(path) == name and isinstance(found := self._inspect(path), DamagedVoice):
                return path, found
        return None

    def _inspect(self, path: Path) -> StoredVoice | DamagedVoice | None:
        try:
            with self._file_store.reading(path), path.open("rb") as file:
                self._verify(path, file, voice := self._header(path, file), reread=False)
                return voice
        except DamagedError as error:
            return DamagedVoice(_id(path), self._surviving_name(path), error.cause)
        return None

    def _surviving_name(self, path: Path) -> str | None:
        """The file's own name confirms it."""
        with suppress(OSError, msgspec.DecodeError, UnicodeError), path.open("rb") as file:
            if match := _NAME.search(file.read(_NAME_WITHIN)):
                name = msgspec.json.decode(match[1], type=str)
                return name if self._path(name) == path else None
        return None

    def _path(self, name: str) -> Path:
        return self.folder / f"{hashlib.sha256(folded(name).encode(errors='surrogatepass')).hexdigest()}.voice"

    def _files(self) -> list[Path]:
        # A copy made on macOS has a hidden twin of each file.
        return [self.folder / name for name in self._file_store.names() if name.endswith(".voice") and name[0] != "."]

    def _header(self, path: Path, file: BinaryIO) -> StoredVoice:
        line = file.readline(_LONGEST_HEADER)
        voice = self._file_store.decode(path, line, StoredVoice, "first line")
        if (size := os.fstat(file.fileno()).st_size - len(line)) != voice.file_size:
            raise self._file_store.damaged(path, f"its recording has {size} bytes of {voice.file_size}")
        if path != (own := self._path(voice.name)):
            raise self._file_store.damaged(
                path, f"it holds the voice {voice.name!r}, whose file must be named {own.name}"
            )
        return voice

    def _verify(self, path: Path, file: BinaryIO, voice: StoredVoice, reread: bool) -> None:
        if self._file_store.checksum(path, file, reread) != voice.sha256:
            raise self._file_store.damaged(path, "its recording has changed")


def _id(path: Path) -> str:
    return path.name.encode(errors="replace").decode()
