"""The requests. Each good one is about a subject whose text and audio no other subject shares."""

import base64
import json
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from random import Random
from typing import Any

from benchmarks.soak.client import Manner, post
from benchmarks.soak.replies import COUNTRIES, Expected
from omnirt.media.encode import wav_header

CHAT, SPEECH, TRANSCRIPTION = "/v1/chat/completions", "/v1/audio/speech", "/v1/audio/transcriptions"
VOICES = ("en_US-john-medium", "en_US-ljspeech-medium")
_SAFE_LEAD = 0.75  # in log-probability; a batch moves a bfloat16 logit by a few eighths at most
_BULKY = {"speed": 0.25, "sample_rate": 48000}  # eight times the bytes for the same work


@dataclass(frozen=True)
class Case:
    route: str
    body: bytes
    expected: Expected | None = None  # None for a bad or endless request
    content_type: str = "application/json"


@dataclass(frozen=True)
class Subject:
    """A question, and what an idle server makes of it."""

    question: str
    voice: str
    seed: int
    tokens: int
    answer: str
    asked_pcm: bytes
    answer_pcm: bytes
    bulky_pcm: bytes

    @property
    def recording(self) -> bytes:
        return _wav(self.asked_pcm)

    def recording_of(self, seconds: int) -> bytes:
        """The question again and again, with pauses."""
        once = self.asked_pcm + bytes(48000)
        return _wav(once * -(-48000 * seconds // len(once)))

    @property
    def transcript(self) -> Expected:
        return Expected(self.question, gist=True)


async def choose_subjects(port: int, count: int, random: Random) -> list[Subject]:
    """An answer is cut before its first close call, so that whatever shares its batch, it has only one right text."""

    async def ask(case: Case) -> bytes:
        exchange = await post(port, case.route, case.body, case.content_type, Manner())
        if exchange.status != 200 or not exchange.complete:
            raise SystemExit(f"the idle server answered {exchange.status}: {bytes(exchange.body[:300])!r}")
        return bytes(exchange.body)

    def is_safe(entry: dict[str, Any]) -> bool:
        return bool(entry["logprob"] - entry["top_logprobs"][1]["logprob"] >= _SAFE_LEAD)

    subjects: list[Subject] = []
    for country in random.sample(COUNTRIES, len(COUNTRIES)):
        question, voice, seed = f"What is the capital of {country}?", VOICES[len(subjects) % 2], random.getrandbits(31)
        reply = json.loads(await ask(chat(question, max_tokens=8, logprobs=True, top_logprobs=2)))
        tokens = [entry["token"] for entry in takewhile(is_safe, reply["choices"][0]["logprobs"]["content"])]
        if country not in (answer := "".join(tokens)):
            continue
        asked = await ask(speech(question, VOICES[1], seed))
        if json.loads(await ask(transcription(_wav(asked))))["text"] != question:
            continue
        spoken, bulky = [await ask(speech(answer, voice, seed, **fields)) for fields in ({}, _BULKY)]
        subjects.append(Subject(question, voice, seed, len(tokens), answer, asked, spoken, bulky))
        if len(subjects) == count:
            return subjects
    raise SystemExit(f"the models are sure of only {len(subjects)} answers, and {count} are needed")


def _wav(pcm: bytes) -> bytes:
    return wav_header(24000, len(pcm)) + pcm


def _json(route: str, expected: Expected | None = None, /, **fields: object) -> Case:
    return Case(route, json.dumps(fields).encode(), expected)


def chat(content: object, expected: Expected | None = None, /, **fields: object) -> Case:
    return _json(CHAT, expected, messages=[{"role": "user", "content": content}], **{"temperature": 0, **fields})


def speech(text: str, voice: str, seed: int, expected: Expected | None = None, /, **fields: object) -> Case:
    return _json(SPEECH, expected, input=text, voice=voice, seed=seed, **{"response_format": "pcm", **fields})


def transcription(file: bytes, expected: Expected | None = None, **fields: str) -> Case:
    parts = [f'name="{name}"\r\n\r\n{value}'.encode() for name, value in fields.items()]
    parts.append(b'name="file"; filename="clip"\r\n\r\n' + file)
    body = b"".join(b"--soak-form\r\nContent-Disposition: form-data; " + part + b"\r\n" for part in parts)
    return Case(TRANSCRIPTION, body + b"--soak-form--\r\n", expected, "multipart/form-data; boundary=soak-form")


def _heard(file: bytes) -> list[object]:
    return [{"type": "input_audio", "input_audio": {"data": base64.b64encode(file).decode(), "format": "wav"}}]


def _aloud(subject: Subject) -> dict[str, Any]:
    return {"modalities": ["text", "audio"], "audio": {"voice": subject.voice, "format": "pcm16"}, "seed": subject.seed}


def _written_chat(subject: Subject, stream: bool) -> Case:
    return chat(subject.question, Expected(subject.answer), max_tokens=subject.tokens, stream=stream)


def _spoken_chat(subject: Subject, stream: bool) -> Case:
    expected = Expected(subject.answer, subject.answer_pcm)
    return chat(_heard(subject.recording), expected, max_tokens=subject.tokens, stream=stream, **_aloud(subject))


def _said(subject: Subject, pcm: bytes, **fields: object) -> Case:
    return speech(subject.answer, subject.voice, subject.seed, Expected(pcm=pcm), **fields)


GOOD: dict[str, Callable[[Subject], Case]] = {
    "chat": lambda subject: _written_chat(subject, stream=False),
    "chat, streamed": lambda subject: _written_chat(subject, stream=True),
    "spoken chat": lambda subject: _spoken_chat(subject, stream=False),
    "spoken chat, streamed": lambda subject: _spoken_chat(subject, stream=True),
    "speech": lambda subject: _said(subject, subject.answer_pcm, response_format="wav"),
    "speech, raw stream": lambda subject: _said(subject, subject.bulky_pcm, **_BULKY),
    "speech, events": lambda subject: _said(subject, subject.bulky_pcm, stream_format="sse", **_BULKY),
    "transcription": lambda subject: transcription(subject.recording, subject.transcript),
    "transcription, streamed": lambda subject: transcription(subject.recording, subject.transcript, stream="true"),
}

BAD = {
    "broken JSON": Case(CHAT, b'{"messages": ['),
    "a wrong type": chat(5, stream=True),
    "a negative temperature": chat("Hello", temperature=-1),
    "a token outside the vocabulary": chat("Hello", logit_bias={"99999": 1}, stream=True),
    "a prompt beyond the context": chat("word " * 9000, stream=True),
    "a schema that nothing meets": chat(
        "Hello", response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": {"$ref": "#"}}}
    ),
    "a recording that is text": chat(_heard(b"plain text" * 9)),
    "an unknown voice": speech("Hello", "nobody", 1),
    "too much to say": speech("a" * 2**16, VOICES[0], 1),
    "half a header": transcription(wav_header(24000, 100)[:20], stream="true"),
    "a broken form": Case(TRANSCRIPTION, b"--y\r\nno", None, "multipart/form-data; boundary=x"),
}


def fresh_prompt(random: Random, digits: int, **fields: object) -> Case:
    """About a token a digit, of which the prefix cache has none."""
    return chat("".join(random.choices("0123456789", k=digits)), **fields)


def endless(subject: Subject, random: Random, stream: bool) -> Case:
    """It goes on for longer than any client that leaves will wait."""
    fields: dict[str, Any] = {"stream": stream, "ignore_eos": True}
    match random.randrange(8):
        case 0:
            return chat(_heard(subject.recording), **fields, **_aloud(subject))
        case 1:
            return chat(subject.question, **fields, **_aloud(subject))
        case 2:
            form = {"stream_format": "audio"} if stream else {"response_format": "wav"}
            return speech(f"{subject.question} " * 100, subject.voice, subject.seed, None, **form)
        case _:
            return fresh_prompt(random, random.randrange(1, 40), **fields)
