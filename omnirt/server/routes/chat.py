"""POST /v1/chat/completions."""

import time
import uuid
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from omnirt.engine.engine import Engine
from omnirt.engine.outputs import Done
from omnirt.protocol.stage import AudioChunk, Logprob, ReasoningDelta, TextDelta, ToolCallDelta, Usage
from omnirt.server.http.bodies import EventStream, event, ignored, json_response, read_json
from omnirt.server.options import ServerOptions
from omnirt.server.routes.audio_output import AudioStream
from omnirt.server.routes.chat_request import ChatRequest
from omnirt.server.routes.chat_tools import call_delta, whole_calls

Json = dict[str, Any]


async def chat_completions(engine: Engine, options: ServerOptions, request: Request) -> Response:
    body = await read_json(request, ChatRequest)
    completion, headers = _Completion(engine, body), ignored(body.without_effect(engine.can_reason))
    if not body.stream:
        return json_response(await completion.whole(), headers)
    form = options.audio_stream_form
    return EventStream(completion.stream(form == "openai" or (form == "auto" and bool(body.audio.voice))), headers)


class _Completion:
    """Bytes in these objects become base64 as they are written."""

    def __init__(self, engine: Engine, body: ChatRequest) -> None:
        self._engine, self._body = engine, body
        self._events = engine.chat(body.messages, body.options())
        self._output = body.audio_output()
        self._written, self._spoken = "text" in body.modalities, "audio" in body.modalities
        unique, now = uuid.uuid4().hex, int(time.time())
        self._head = {"id": f"chatcmpl-{unique}", "object": "chat.completion", "created": now, "model": engine.name}
        # The server keeps no audio, so it has expired already: later turns send its transcript.
        self._audio_id, self._expires_at = f"audio_{unique}", now

    async def whole(self) -> Json:
        events = [item async for item in self._events]
        done, texts = events[-1], [item for item in events if isinstance(item, TextDelta)]
        assert isinstance(done, Done)
        text = "".join(item.text for item in texts)
        message: Json = {"role": "assistant", "content": text if self._written else None, "refusal": None}
        thoughts = [item.text for item in events if isinstance(item, ReasoningDelta)]
        message |= self._reasoning("".join(thoughts))
        if calls := whole_calls(item for item in events if isinstance(item, ToolCallDelta)):
            message |= {"content": message["content"] or None, "tool_calls": calls}
        reason = _finish_reason(done, bool(calls))
        choice = {"index": 0, "message": message, "logprobs": self._logprobs(texts), "finish_reason": reason}
        if self._spoken:
            data = await self._output.file(events)
            message["audio"] = {"id": self._audio_id, "data": data, "expires_at": self._expires_at, "transcript": text}
            seconds = sum(len(item.samples) / item.sample_rate for item in events if isinstance(item, AudioChunk))
            choice["audio_metadata"] = {
                "format": self._output.format,
                "sample_rate_hz": self._output.rate,
                "frame_count": round(seconds * self._output.rate),
                "channels": 1,
            }
        usage = _usage(done.usage, len(thoughts))
        return self._head | {"choices": [choice], "usage": usage, "metrics": self._metrics(done)}

    async def stream(self, openai_form: bool) -> AsyncGenerator[bytes, None]:
        self._head["object"] = "chat.completion.chunk"
        audio = AudioStream(self._output) if self._spoken and openai_form else None
        # A client's accumulator joins strings and adds numbers, so the role, the id and the expiry are sent once.
        opening: Json | None = {"role": "assistant"} | ({"audio": {"id": self._audio_id}} if audio else {})
        called, plain = False, self._written and not audio and not self._body.logprobs
        reasoning_tokens = 0
        before, _, after = self._chunk({"content": ""}, "text").rpartition(b'""')
        async with aclosing(self._events) as events:
            async for item in events:
                if plain and type(item) is TextDelta and item.text and not opening:  # Nearly every chunk is like this.
                    yield before + msgspec.json.encode(item.text) + after
                    continue
                chunks = []
                if isinstance(item, TextDelta) and (item.text or item.logprob):
                    delta: Json = {"content": item.text} if self._written else {}
                    if audio:
                        delta["audio"] = {"transcript": item.text}
                    if delta:
                        chunks.append(self._chunk(delta, "text", self._logprobs([item])))
                elif isinstance(item, ReasoningDelta):
                    reasoning_tokens += 1
                    if delta := self._reasoning(item.text):
                        chunks.append(self._chunk(delta, "text"))
                elif isinstance(item, ToolCallDelta):
                    called = True
                    chunks.append(self._chunk({"tool_calls": [call_delta(item)]}, "text"))
                elif isinstance(item, AudioChunk) and audio:
                    chunks += self._audio_chunks(await audio.push(item))
                elif isinstance(item, AudioChunk):
                    chunks.append(self._chunk({"content": await self._output.file([item])}, "audio"))
                elif isinstance(item, Done):
                    if audio:
                        chunks += self._audio_chunks(await audio.finish())
                        chunks.append(self._chunk({"audio": {"expires_at": self._expires_at}}, "audio"))
                    reason = _finish_reason(item, called)
                    chunks.append(self._chunk({}, "audio" if audio else "text", finish_reason=reason))
                    if self._body.stream_options.include_usage:
                        counts = {"usage": _usage(item.usage, reasoning_tokens), "metrics": self._metrics(item)}
                        chunks.append(event(self._head | {"choices": [], "modality": "text"} | counts))
                    chunks.append(b"data: [DONE]\n\n")
                if opening:
                    chunks.insert(0, self._chunk(opening, "text"))
                    opening = None
                if chunks:
                    yield b"".join(chunks)

    def _chunk(
        self, delta: Json, modality: str, logprobs: Json | None = None, finish_reason: str | None = None
    ) -> bytes:
        choice = {"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
        return event(self._head | {"choices": [choice], "modality": modality})

    def _reasoning(self, text: str) -> Json:
        """Under both of the names that vLLM has given it."""
        return {"reasoning_content": text, "reasoning": text} if text and self._body.include_reasoning else {}

    def _audio_chunks(self, pieces: Iterable[bytes]) -> list[bytes]:
        return [self._chunk({"audio": {"data": piece}}, "audio") for piece in pieces]

    def _logprobs(self, texts: Iterable[TextDelta]) -> Json | None:
        def entry(token_id: int, logprob: float) -> Json:
            raw = self._engine.pipeline.token_bytes(token_id)
            return {"token": raw.decode(errors="replace"), "logprob": max(logprob, -9999.0), "bytes": list(raw)}

        def with_alternatives(drawn: Logprob) -> Json:
            return entry(drawn.token_id, drawn.logprob) | {"top_logprobs": [entry(*top) for top in drawn.alternatives]}

        if not self._body.logprobs:
            return None
        return {"content": [with_alternatives(text.logprob) for text in texts if text.logprob], "refusal": None}

    def _metrics(self, done: Done) -> Json:
        names = [stage.name for stage in self._engine.plan.stages]
        return {"stages": [{"stage_id": n, "name": names[n], "usage": end.usage} for n, end in done.stages.items()]}


def _finish_reason(done: Done, called: bool) -> str:
    return "tool_calls" if called and done.reason == "stop" else done.reason


def _usage(usage: Usage, reasoning_tokens: int) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.generated_tokens,
        "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    } | ({"completion_tokens_details": {"reasoning_tokens": reasoning_tokens}} if reasoning_tokens else {})
