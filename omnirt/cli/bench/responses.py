"""Parses a recorded response into its first-token time, its audio chunks and any failure."""

import base64
import io
import json
import wave
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from omnirt.cli.bench.http_client import HttpResponse

PCM_BYTES_PER_SECOND = 24_000 * 2


@dataclass
class RequestResult:
    """The measurements of one request or turn."""

    failure: str | None = None
    first_token_s: float | None = None
    text_chunks: int = 0
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    audio: list[tuple[float, float]] = field(default_factory=list)  # (arrival, duration) in seconds


def describe_http_error(reply: HttpResponse) -> str | None:
    """Describe an HTTP error response, or return None if there was none."""
    if reply.status in (0, 200):
        return None
    try:
        cause = error_message(json.loads(reply.body))
    except ValueError:
        cause = error_message(reply.body.decode(errors="replace"))
    return f"HTTP {reply.status}: {cause}" if cause else f"HTTP {reply.status}"


def read_speech(reply: HttpResponse) -> RequestResult:
    audio = [(arrival, len(piece) / PCM_BYTES_PER_SECOND) for arrival, piece in reply.pieces]
    failure = describe_http_error(reply) or reply.failure or (None if audio else "the reply held no audio")
    if failure is None and (kind := reply.headers.get("content-type", "")).startswith(("text/", "application/json")):
        failure = f"the reply is {kind}, not PCM"
    return RequestResult(failure, audio=audio)


def read_chat(reply: HttpResponse, *, spoken: bool) -> RequestResult:
    if failure := describe_http_error(reply):
        return RequestResult(failure)
    outcome = RequestResult()
    try:
        for arrival, data in _events(reply):
            if data == b"[DONE]":
                break
            chunk = json.loads(data)
            if chunk.get("error") or chunk.get("object") == "error":
                return RequestResult(f"error in the stream: {error_message(chunk)}")
            _add_chunk(outcome, arrival, chunk)
        else:
            return RequestResult(reply.failure or "the stream ended without [DONE]")
    except (ValueError, TypeError, AttributeError, EOFError, wave.Error) as error:
        return RequestResult(f"a chunk could not be read: {error}")
    if spoken and not outcome.audio:
        return RequestResult("the reply held no audio")
    if not (outcome.audio or outcome.text_chunks or outcome.output_tokens):
        return RequestResult("the reply held no tokens")
    return outcome


def _add_chunk(outcome: RequestResult, arrival: float, chunk: dict[str, Any]) -> None:
    if usage := chunk.get("usage"):
        outcome.prompt_tokens, outcome.output_tokens = usage.get("prompt_tokens"), usage.get("completion_tokens")
    for choice in chunk.get("choices") or ():
        delta = choice.get("delta") or {}
        audio, content = delta.get("audio") or {}, delta.get("content")
        audio_data = audio.get("data")
        if chunk.get("modality") == "audio" and not audio:
            audio_data, content = content, None
        if content or audio.get("transcript") or delta.get("reasoning_content") or delta.get("reasoning"):
            outcome.text_chunks += 1
            if outcome.first_token_s is None:
                outcome.first_token_s = arrival
        if audio_data and (duration := _duration(base64.b64decode(audio_data))):
            outcome.audio.append((arrival, duration))


def _duration(audio_data: bytes) -> float:
    if not (audio_data.startswith(b"RIFF") and audio_data[8:12] == b"WAVE"):
        return len(audio_data) / PCM_BYTES_PER_SECOND
    with wave.open(io.BytesIO(audio_data)) as file:
        bytes_per_second: int = file.getframerate() * file.getsampwidth() * file.getnchannels()
        # A streamed header may overstate the length, so count what is there.
        return len(file.readframes(len(audio_data))) / bytes_per_second


def _events(reply: HttpResponse) -> Iterator[tuple[float, bytes]]:
    """Yield each server-sent `data:` line, with the arrival time of the piece that completed it."""
    pending = b""
    ending = [] if reply.failure else [(arrival, b"\n") for arrival, _ in reply.pieces[-1:]]
    for arrival, piece in reply.pieces + ending:
        *lines, pending = (pending + piece).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()):
                yield arrival, data


def error_message(body: object) -> str:
    """Find the message in any server's form of error body."""
    while isinstance(body, dict) and (inner := body.get("error") or body.get("message") or body.get("detail")):
        body = inner
    return " ".join(str(body).split())[:300]
