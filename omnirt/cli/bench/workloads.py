"""Builds the requests of each workload."""

import base64
import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Kind = Literal["text", "voice", "speech", "realtime"]

# Each is one token, with its space, in the common vocabularies.
_NOUNS = (
    "river garden market window teacher doctor village forest kitchen letter island bridge winter summer mountain "
    "station painter engine school castle farmer ocean library morning"
)
_ADJECTIVES = "old quiet small bright green busy cold famous simple strange warm young"
_VERBS = "found watched followed changed reached remembered described passed visited needed"


@dataclass(frozen=True)
class Workload:
    """What to send: the kind of request and its sizes."""

    kind: Kind = "text"
    prompt_tokens: int | None = None
    max_tokens: int | None = None
    voices: Sequence[str] = ("alloy",)  # taken in turn
    questions: Sequence[bytes] = ()  # audio files, taken in turn; without any, the question is text
    commits: bool = False  # a realtime client ends its own turns

    @property
    def route(self) -> str:
        return "/v1/audio/speech" if self.kind == "speech" else "/v1/chat/completions"

    def bodies(self, model: str, count: int, seed: int) -> list[bytes]:
        """Build requests that differ from their first words on, so that a prefix cache cannot help."""
        rng = random.Random(seed)
        return [json.dumps({"model": model, **self._body(index, rng)}).encode() for index in range(count)]

    def session(self, client: int, seed: int | None) -> dict[str, object]:
        """Build the settings of one client's realtime session."""
        audio_format = {"type": "audio/pcm", "rate": 24_000}
        return {
            "type": "realtime",
            "output_modalities": ["audio"],
            "audio": {
                "input": {"format": audio_format, "turn_detection": None if self.commits else {"type": "server_vad"}},
                "output": {"format": audio_format, "voice": self.voices[client % len(self.voices)]},
            },
            "max_output_tokens": self.max_tokens or 64,
            "temperature": 0,
            "ignore_eos": True,
            **({} if seed is None else {"seed": seed}),
        }

    def _body(self, index: int, rng: random.Random) -> dict[str, object]:
        prompt_tokens, max_tokens = (120, 128) if self.kind == "text" else (32, 64)
        text = _random_text(self.prompt_tokens or prompt_tokens, rng)
        voice = self.voices[index % len(self.voices)]
        if self.kind == "speech":
            return {"input": text, "voice": voice, "response_format": "pcm", "stream_format": "audio"}
        content = [_audio_part(self.questions[index % len(self.questions)])] if self.questions else text
        body: dict[str, object] = {
            "messages": [{"role": "user", "content": content}],
            "max_tokens": self.max_tokens or max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if self.kind == "voice":
            body |= {"modalities": ["text", "audio"], "audio": {"voice": voice, "format": "pcm16"}}
        return body


def _random_text(tokens: int, rng: random.Random) -> str:
    """Random sentences of eight tokens each."""
    vocabulary = [words.split() for words in ("The", _ADJECTIVES, _NOUNS, _VERBS, "the", _ADJECTIVES, _NOUNS, ".")]
    return " ".join(rng.choice(vocabulary[index % len(vocabulary)]) for index in range(tokens)).replace(" .", ".")


def _audio_part(file: bytes) -> dict[str, object]:
    # The OpenAI part names only these two formats.
    kind = "wav" if file.startswith(b"RIFF") else "mp3"
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(file).decode(), "format": kind}}
