"""A collection of Piper voices as a stage: a hub repository with `voices.json`, or a folder of `.onnx` files."""

import difflib
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from omnirt.device.platform import Platform
from omnirt.errors import ConfigError, InvalidRequestError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.loader.hub import HubError
from omnirt.models.piper.language import language_of
from omnirt.models.piper.model import LOADED_VOICES, PiperModel
from omnirt.pipelines.base import STOCK_VOICES, StageSpec
from omnirt.pipelines.speech_input import SpeechInputProcessor
from omnirt.protocol.stage import Payload
from omnirt.text.pronunciations import Pronunciations

if TYPE_CHECKING:
    from omnirt.models.piper.voice import Voice

CATALOGUE = "voices.json"
_PREFERRED = "en_US-john-medium"


class PiperSpec(StageSpec):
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
                with suppress(ConfigError):  # A damaged voice is named when it is asked for.
                    self._languages[Path(name).stem] = language_of(checkpoint.json(f"{name}.json"))
        else:
            catalogue = checkpoint.json(CATALOGUE)
            self._languages = {name: language_of(voice) for name, voice in catalogue.items()}
            files = [item for voice in catalogue.values() for item in voice["files"].items()]
            sizes = {name: file["size_bytes"] for name, file in files if name.endswith(".onnx")}
        if not sizes:
            raise ConfigError(f"{checkpoint.source} holds no voice: a NAME.onnx with its NAME.onnx.json")
        self._files = {Path(name).stem: name for name in sizes}
        self._largest: list[int] = sorted(sizes.values())[-LOADED_VOICES:]
        self.default_voice = _PREFERRED if _PREFERRED in self._files else next(iter(self._files))

    def voices(self) -> list[str]:
        return sorted(self._files, key=lambda name: name != self.default_voice)

    def find_voice(self, name: str) -> str:
        names = dict.fromkeys(STOCK_VOICES, self.default_voice) | {known.lower(): known for known in self._files}
        if name.lower() not in names:
            asked = name[:100].lower()
            near = [known for known in names if f"-{asked}" in known] or difflib.get_close_matches(asked, names, n=1)
            hint = f"did you mean {names[near[0]]}?" if near else f"the default is {self.default_voice}"
            raise InvalidRequestError(f"no voice is named {name[:100]!r}; {hint}", "voice")
        return names[name.lower()]

    def language(self, voice: str) -> str | None:
        return self._languages.get(voice) or None

    def weight_bytes(self, dtype: torch.dtype) -> int:
        return sum(self._largest)

    def working_bytes(self, dtype: torch.dtype, requests: int, rows: int) -> int:
        return 3 * self._largest[-1]  # A voice exists three times while it loads, which is more than speaking takes.

    def download(self) -> None:
        if not all(map(find_spec, ("piper", "onnx", "onnxruntime"))):
            raise ConfigError("Piper voices need omnirt's `voice` extra: pip install '.[voice]' in a clone")
        self._fetch(self.default_voice)

    def load(self, platform: Platform, dtype: torch.dtype) -> PiperModel:
        def load_voice(name: str) -> "Voice":
            from omnirt.models.piper.voice import Voice

            try:
                path = self._fetch(self.find_voice(name))
            except HubError:  # The request is not at fault.
                raise
            except ConfigError as error:
                raise InvalidRequestError(f"{name} could not be fetched: {error}", "voice", "unavailable") from error
            try:
                voice = Voice(path, platform.host_threads())
                list(voice.speak("a", [0]))
            except ImportError as error:
                raise InvalidRequestError(f"{name} needs a package that is not installed: {error}", "voice") from error
            except Exception as error:
                raise ConfigError(f"{path} is not a usable Piper voice: {error}") from error
            return voice

        model = PiperModel(load_voice, self._pronunciations)
        model.prepare({"voice": self.default_voice})
        return model

    def input_processor(self, options: Payload) -> SpeechInputProcessor:
        return SpeechInputProcessor(options, self._pronunciations, self.language(options["voice"]))

    def _fetch(self, name: str) -> Path:
        if self.checkpoint.json(f"{self._files[name]}.json").get("phoneme_type") == "pinyin":
            raise InvalidRequestError(f"{name} needs a text front end that Piper fetches from outside the hub", "voice")
        return self.checkpoint.file(self._files[name])
