"""Voices on disk, a file each: one line of JSON, then the recording as it was uploaded. Every call blocks.

Later releases must open what this writes; docs/operations.md defines it. A file is only ever renamed into place whole,
so readers need no lock, and nothing here is remembered, so servers that share a folder see each other's changes.
"""

import hashlib
import os
import unicodedata
import uuid
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec

from omnirt.engine.shelf import Shelf, Versioned, write_whole
from omnirt.errors import InvalidRequestError

VERSION = 1
_LONGEST_HEADER = 2**24


class StoredVoice(Versioned, frozen=True):
    name: str
    created_at: int
    ref_text: str
    file_size: int  # of the recording
    sha256: str
    consent: str | None = None
    speaker_description: str | None = None


def folded(name: str) -> str:
    """The same for all spellings of a name that differ in case, or in how their accents are encoded."""
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", name.strip()).casefold())


class VoiceStore:
    def __init__(self, data_dir: Path) -> None:
        self._shelf = Shelf(data_dir, "voice", VERSION)
        self.folder = self._shelf.folder

    def listing(self) -> list[StoredVoice]:
        """Those that can be read, by name."""
        voices = []
        for path in self._files():
            with suppress(InvalidRequestError):
                voices.append(self._header_of(path))
        return sorted(filter(None, voices), key=lambda voice: folded(voice.name))

    def find(self, name: str) -> StoredVoice | None:
        return self._header_of(self._path(name))

    def read(self, name: str) -> tuple[StoredVoice, bytes] | None:
        with self._shelf.reading(path := self._path(name)), path.open("rb") as file:
            voice, recording = self._header(path, file), file.read()
            if hashlib.sha256(recording).hexdigest() != voice.sha256:
                raise self._shelf.unreadable(path, "is damaged: its recording has changed")
            return voice, recording
        return None

    def put(self, voice: StoredVoice, recording: bytes, most: int) -> None:
        """It replaces the voice of the same name. Once this returns, the voice outlasts a power cut."""
        path, part = self._path(voice.name), self.folder / f"{uuid.uuid4().hex}{self._shelf.part}"
        with self._shelf.changing():
            if self._header_of(path) is None and len(self._files()) >= most:
                raise InvalidRequestError(f"the limit of {most} voices is reached; delete one", code="limit_exceeded")
            write_whole(path, part, [msgspec.json.encode(voice), b"\n", recording])

    def delete(self, name: str) -> StoredVoice | None:
        if self.find(name) is None:  # Taking the lock would create the folder.
            return None
        with self._shelf.changing():
            if voice := self.find(name):
                self._path(name).unlink()
            return voice

    def _path(self, name: str) -> Path:
        return self.folder / f"{hashlib.sha256(folded(name).encode(errors='surrogatepass')).hexdigest()}.voice"

    def _files(self) -> list[Path]:
        # A copy made on macOS has a hidden twin of each file.
        return [self.folder / name for name in self._shelf.names() if name.endswith(".voice") and name[0] != "."]

    def _header_of(self, path: Path) -> StoredVoice | None:
        with self._shelf.reading(path), path.open("rb") as file:
            return self._header(path, file)
        return None

    def _header(self, path: Path, file: BinaryIO) -> StoredVoice:
        line = file.readline(_LONGEST_HEADER)
        voice = self._shelf.decode(path, line, StoredVoice, "first line")
        if (size := os.fstat(file.fileno()).st_size - len(line)) != voice.file_size:
            raise self._shelf.unreadable(path, f"is damaged: its recording has {size} bytes of {voice.file_size}")
        if path != (own := self._path(voice.name)):
            raise self._shelf.unreadable(path, f"holds the voice {voice.name!r}, whose file must be named {own.name}")
        return voice
