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
from omnirt.protocol.outputs import AudioChunk, Logprob, ReasoningDelta, TextDelta, ToolCallDelta, Usage
from omnirt.server.http.parsing import read_json
from omnirt.server.http.responses import EventStream, ignored_header, json_response, sse_event
from omnirt.server.options import ServerOptions
from omnirt.server.routes.audio_output import AudioStream
from omnirt.server.routes.chat_request import ChatRequest
from omnirt.server.routes.chat_tools import merge_tool_calls, tool_call_delta

Json = dict[str, Any]


async def chat_completions(engine: Engine, options: ServerOptions, request: Request) -> Response:
    body = await read_json(request, ChatRequest)
    completion = _Completion(engine, body)
    headers = ignored_header(body.ignored_fields(engine.info.can_reason))
    if not body.stream:
        return json_response(await completion.collect(), headers)
    form = options.audio_stream_form
    openai_form = form == "openai" or (form == "auto" and bool(body.audio.voice))
    return EventStream(completion.stream(openai_form), headers)


class _Completion:
    """Formats one request's events as a response. The JSON encoder writes `bytes` as base64."""

    def __init__(self, engine: Engine, body: ChatRequest) -> None:
        self._engine, self._body = engine, body
        self._events = engine.chat(body.messages, body.to_options())
        self._output = body.audio_output()
        self._wants_text, self._wants_audio = "text" in body.modalities, "audio" in body.modalities
        unique_id, now = uuid.uuid4().hex, int(time.time())
        self._envelope = {
            "id": f"chatcmpl-{unique_id}",
            "object": "chat.completion",
            "created": now,
            "model": engine.info.name,
        }
        # The server keeps no audio, so it expires at once. Later turns send its transcript.
        self._audio_id, self._expires_at = f"audio_{unique_id}", now

    async def collect(self) -> Json:
        events = [item async for item in self._events]
        done, texts = events[-1], [item for item in events if isinstance(item, TextDelta)]
        assert isinstance(done, Done)
        text = "".join(item.text for item in texts)
        message: Json = {"role": "assistant", "content": text if self._wants_text else None, "refusal": None}
        reasoning = [item.text for item in events if isinstance(item, ReasoningDelta)]
        message |= self._reasoning("".join(reasoning))
        if tool_calls := merge_tool_calls(item for item in events if isinstance(item, ToolCallDelta)):
            message |= {"content": message["content"] or None, "tool_calls": tool_calls}
        reason = _finish_reason(done, bool(tool_calls))
        choice = {"index": 0, "message": message, "logprobs": self._logprobs(texts), "finish_reason": reason}
        if self._wants_audio:
            data = await self._output.encode(events)
            message["audio"] = {"id": self._audio_id, "data": data, "expires_at": self._expires_at, "transcript": text}
            seconds = sum(len(item.samples) / item.sample_rate for item in events if isinstance(item, AudioChunk))
            choice["audio_metadata"] = {
                "format": self._output.format,
                "sample_rate_hz": self._output.rate,
                "frame_count": round(seconds * self._output.rate),
                "channels": 1,
            }
        usage = _usage(done.usage, len(reasoning))
        return self._envelope | {"choices": [choice], "usage": usage, "metrics": self._metrics(done)}

    async def stream(self, openai_form: bool) -> AsyncGenerator[bytes, None]:
        """Yield server-sent events. Audio goes in `delta.audio` as OpenAI has it, or else in `delta.content`."""
        self._envelope["object"] = "chat.completion.chunk"
        audio = AudioStream(self._output) if self._wants_audio and openai_form else None
        # A client's accumulator joins strings and adds numbers, so the role, the id and the expiry are sent once.
        first_delta: Json | None = {"role": "assistant"} | ({"audio": {"id": self._audio_id}} if audio else {})
        has_tool_calls, reasoning_tokens = False, 0
        # Nearly every chunk is plain text, so the JSON around the text is encoded only once.
        text_only = self._wants_text and not audio and not self._body.logprobs
        prefix, _, suffix = self._chunk({"content": ""}, "text").rpartition(b'""')
        async with aclosing(self._events) as events:
            async for item in events:
                if text_only and type(item) is TextDelta and item.text and not first_delta:
                    yield prefix + msgspec.json.encode(item.text) + suffix
                    continue
                chunks = []
                if isinstance(item, TextDelta) and (item.text or item.logprob):
                    delta: Json = {"content": item.text} if self._wants_text else {}
                    if audio:
                        delta["audio"] = {"transcript": item.text}
                    if delta:
                        chunks.append(self._chunk(delta, "text", self._logprobs([item])))
                elif isinstance(item, ReasoningDelta):
                    reasoning_tokens += 1
                    if delta := self._reasoning(item.text):
                        chunks.append(self._chunk(delta, "text"))
                elif isinstance(item, ToolCallDelta):
                    has_tool_calls = True
                    chunks.append(self._chunk({"tool_calls": [tool_call_delta(item)]}, "text"))
                elif isinstance(item, AudioChunk) and audio:
                    chunks += self._audio_chunks(await audio.push(item))
                elif isinstance(item, AudioChunk):
                    chunks.append(self._chunk({"content": await self._output.encode([item])}, "audio"))
                elif isinstance(item, Done):
                    if audio:
                        chunks += self._audio_chunks(await audio.push(item))
                        chunks.append(self._chunk({"audio": {"expires_at": self._expires_at}}, "audio"))
                    reason = _finish_reason(item, has_tool_calls)
                    chunks.append(self._chunk({}, "audio" if audio else "text", finish_reason=reason))
                    if self._body.stream_options.include_usage:
                        counts = {"usage": _usage(item.usage, reasoning_tokens), "metrics": self._metrics(item)}
                        chunks.append(sse_event(self._envelope | {"choices": [], "modality": "text"} | counts))
                    chunks.append(b"data: [DONE]\n\n")
                if first_delta:
                    chunks.insert(0, self._chunk(first_delta, "text"))
                    first_delta = None
                if chunks:
                    yield b"".join(chunks)

    def _chunk(
        self, delta: Json, modality: str, logprobs: Json | None = None, finish_reason: str | None = None
    ) -> bytes:
        choice = {"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
        return sse_event(self._envelope | {"choices": [choice], "modality": modality})

    def _reasoning(self, text: str) -> Json:
        """The reasoning, under both of the field names that vLLM has used."""
        return {"reasoning_content": text, "reasoning": text} if text and self._body.include_reasoning else {}

    def _audio_chunks(self, encoded: Iterable[bytes]) -> list[bytes]:
        return [self._chunk({"audio": {"data": data}}, "audio") for data in encoded]

    def _logprobs(self, texts: Iterable[TextDelta]) -> Json | None:
        def entry(token_id: int, logprob: float) -> Json:
            raw = self._engine.token_bytes(token_id)
            return {"token": raw.decode(errors="replace"), "logprob": max(logprob, -9999.0), "bytes": list(raw)}

        def with_alternatives(sampled: Logprob) -> Json:
            alternatives = [entry(*alternative) for alternative in sampled.alternatives]
            return entry(sampled.token_id, sampled.logprob) | {"top_logprobs": alternatives}

        if not self._body.logprobs:
            return None
        return {"content": [with_alternatives(text.logprob) for text in texts if text.logprob], "refusal": None}

    def _metrics(self, done: Done) -> Json:
        names = [stage.name for stage in self._engine.info.stages]
        return {"stages": [{"stage_id": n, "name": names[n], "usage": end.usage} for n, end in done.stages.items()]}


def _finish_reason(done: Done, has_tool_calls: bool) -> str:
    return "tool_calls" if has_tool_calls and done.reason == "stop" else done.reason


def _usage(usage: Usage, reasoning_tokens: int) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.generated_tokens,
        "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    } | ({"completion_tokens_details": {"reasoning_tokens": reasoning_tokens}} if reasoning_tokens else {})
