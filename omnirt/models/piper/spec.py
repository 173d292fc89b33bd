"""The spec of Piper's stage: lists, sizes and loads the voices."""

import difflib
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from omnirt.device.platform import Platform
from omnirt.errors import ConfigError, InvalidRequestError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.loader.hub import HubError
from omnirt.models.piper import CATALOGUE
from omnirt.models.piper.model import MAX_CACHED_VOICES, PiperModel, VoiceOptions
from omnirt.pipelines.base import StageSpec
from omnirt.pipelines.speech_input import SpeechInputProcessor
from omnirt.pipelines.tts import VoiceNames
from omnirt.protocol.payload import Payload, from_payload
from omnirt.text.speech_cleanup import Pronunciations

if TYPE_CHECKING:
    from omnirt.models.piper.voice import PiperSynthesizer

_PREFERRED_VOICE = "en_US-john-medium"


class _PiperVoiceNames(VoiceNames):
    def _suggest(self, query: str, known: Mapping[str, str]) -> str:
        """The catalogue is too long to list."""
        near = [name for name in known if f"-{query}" in name] or difflib.get_close_matches(query, known, n=1)
        return f"did you mean {known[near[0]]}?" if near else f"the default is {self.default}"


class PiperSpec(StageSpec):
    """A collection of voices: a hub repository with `voices.json`, or a folder of `.onnx` files."""

    name = "tts"
    fixed_dtype = torch.float32
    on_host = True

    def __init__(self, checkpoint: Checkpoint, pronunciations: Pronunciations) -> None:
        super().__init__(checkpoint)
        self._pronunciations = pronunciations
        self._languages: dict[str, str] = {}
        if (folder := checkpoint.folder) is not None:
            models = [path for path in sorted(folder.rglob("*.onnx")) if path.with_suffix(".onnx.json").exists()]
            sizes = {str(path.relative_to(folder)): path.stat().st_size for path in models}
            for name in sizes:
                with suppress(ConfigError):  # A damaged voice is reported when it is requested.
                    self._languages[Path(name).stem] = _language_of(checkpoint.json(f"{name}.json"))
        else:
            catalogue = checkpoint.json(CATALOGUE)
            self._languages = {name: _language_of(voice) for name, voice in catalogue.items()}
            files = [item for voice in catalogue.values() for item in voice["files"].items()]
            sizes = {name: file["size_bytes"] for name, file in files if name.endswith(".onnx")}
        if not sizes:
            raise ConfigError(f"{checkpoint.source} holds no voice: a NAME.onnx with its NAME.onnx.json")
        self._files = {Path(name).stem: name for name in sizes}
        self._largest_sizes: list[int] = sorted(sizes.values())[-MAX_CACHED_VOICES:]
        self.voices = _PiperVoiceNames(self._files, _PREFERRED_VOICE)

    def language(self, voice: str) -> str | None:
        return self._languages.get(voice) or None

    def weight_bytes(self, dtype: torch.dtype) -> int:
        return sum(self._largest_sizes)

    def working_bytes(self, dtype: torch.dtype, requests: int, tokens: int) -> int:
        # Loading a voice holds three copies of it, which is more than synthesis needs.
        return 3 * self._largest_sizes[-1]

    def download(self) -> None:
        if not all(map(find_spec, ("piper", "onnx", "onnxruntime"))):
            raise ConfigError("Piper voices need omnirt's `voice` extra: pip install '.[voice]' in a clone")
        self._fetch(self.voices.default)

    def load(self, platform: Platform, dtype: torch.dtype) -> PiperModel:
        def load_voice(name: str) -> "PiperSynthesizer":
            from omnirt.models.piper.voice import PiperSynthesizer

            name = self.voices.find(name)
            try:
                path = self._fetch(name)
            except HubError:  # The request is not at fault.
                raise
            except ConfigError as error:
                raise InvalidRequestError(f"{name} could not be fetched: {error}", "voice", "unavailable") from error
            try:
                language = _language_of(self.checkpoint.json(f"{self._files[name]}.json"))
                voice = PiperSynthesizer(path, language, platform.host_threads())
                list(voice.synthesize("a", [0]))
            except ImportError as error:
                raise InvalidRequestError(f"{name} needs a package that is not installed: {error}", "voice") from error
            except Exception as error:
                raise ConfigError(f"{path} is not a usable Piper voice: {error}") from error
            return voice

        model = PiperModel(load_voice, self._pronunciations)
        model.get_voice(self.voices.default)
        return model

    def input_processor(self, options: Payload) -> SpeechInputProcessor:
        language = self.language(from_payload(options, VoiceOptions).voice)
        return SpeechInputProcessor(options, self._pronunciations, language)

    def _fetch(self, name: str) -> Path:
        if self.checkpoint.json(f"{self._files[name]}.json").get("phoneme_type") == "pinyin":
            raise InvalidRequestError(f"{name} needs a text front end that Piper fetches from outside the hub", "voice")
        return self.checkpoint.file(self._files[name])


def _language_of(config: Mapping[str, Any]) -> str:
    """A code such as `en_US`, from a voice's config or its entry in the catalogue. Empty if it names none.

    A custom voice may name only its espeak voice, such as `en-us` or `cmn`.
    """

    def read(section: str, key: str) -> object:
        return config[section].get(key) if isinstance(config.get(section), dict) else None

    base, *region = str(read("language", "code") or read("espeak", "voice") or "").replace("-", "_").split("_")
    base = "zh" if base in ("cmn", "yue") else base.lower()
    return f"{base}_{region[0].upper()}" if region else base
