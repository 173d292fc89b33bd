"""Turns the engine's outputs into the server events of a response."""

import time
from abc import ABC, abstractmethod
from typing import Any, Literal

from omnirt.engine.outputs import Done
from omnirt.media.encode import AudioStreamEncoder, wav_header
from omnirt.media.raw import SAMPLE_BYTES, encode_g711
from omnirt.protocol.outputs import AudioChunk, OutputItem, TextDelta, ToolCallDelta, Usage
from omnirt.server.http.websocket import Json, error_fields, new_id
from omnirt.server.realtime.config import SessionConfig
from omnirt.server.realtime.context import SessionContext
from omnirt.server.realtime.conversation import AudioAlignment, ConversationItem

_MAX_DELTA_S = 0.5

Status = Literal["completed", "cancelled", "incomplete", "failed"]


class Response:
    """One response. However it ends, every item and part that it opened is closed, and `response.done` is sent once."""

    def __init__(
        self, context: SessionContext, config: SessionConfig, in_conversation: bool = True, metadata: Json | None = None
    ) -> None:
        self.id = new_id("resp")
        self.message: ConversationItem | None = None
        self.usage = Usage()  # an estimate, which the worker's counts replace if it finishes normally
        self.playback_stopped = False
        self.timings: list[Json] = []
        self._context, self._config, self.in_conversation, self._metadata = context, config, in_conversation, metadata
        self._format = config.audio.output.format
        self._output: list[ConversationItem] = []
        self._earlier_items = set(context.history.items)  # what its items are inserted after
        self._function_calls: dict[int, ConversationItem] = {}
        self._alignment = AudioAlignment(speed=config.audio.output.speed)
        self._leading_whitespace = 0  # characters that were not sent
        self._encoder: AudioStreamEncoder | None = None
        self._delta_ends_ms: list[float] = []
        self._underrun_at = 0.0  # when a client that plays the audio as it arrives runs out of it
        self._last_output_at = time.monotonic()
        context.events.send("response.created", response=self._to_wire("in_progress"))

    @property
    def unplayed_ms(self) -> float:
        return 1000 * max(0, self._underrun_at - time.monotonic())

    @property
    def acknowledged(self) -> bool:
        """Whether the playback position is known."""
        return self._alignment.acknowledged_ms is not None

    @property
    def delivered(self) -> bool:
        """Whether the user got a word or a complete function call, or the response finished with no output."""
        called = any(item.wire["status"] == "completed" for item in self._function_calls.values())
        return called or (bool(self.message.parts()) if self.message else self._alignment.complete)

    @property
    def busy_until(self) -> float:
        return max(self._underrun_at, self._last_output_at)

    def add_output(self, item: OutputItem) -> None:
        self._last_output_at = time.monotonic()
        if isinstance(item, TextDelta):
            self.usage.generated_tokens += item.token_id is not None
            if item.text and (self.message or item.text.strip()):
                self._send_text(item.text)
            else:
                self._leading_whitespace += len(item.text)
        elif isinstance(item, ToolCallDelta):
            self._send_function_call(item)
        elif isinstance(item, AudioChunk):
            output = self._config.audio.output
            if self._encoder is None:
                self._context.events.send("response.speak", response_id=self.id)
                rates = {"input_rate": item.sample_rate, "output_rate": output.format.sample_rate}
                self._encoder = AudioStreamEncoder("pcm", speed=output.speed, **rates)
            self._send_audio(self._encoder.push(item.samples.numpy()))
            if item.text_end is not None:
                self._alignment.marks.append((self._alignment.duration_ms, item.text_end - self._leading_whitespace))

    def end(self, status: Status, reason: str | None = None, error: Exception | None = None) -> None:
        alignment, send = self._alignment, self._context.events.send
        played_ms: float | None = None  # None keeps the whole transcript.
        if self._config.playback_commit_policy == "ack_only":
            played_ms = alignment.acknowledged_ms or 0
        alignment.complete = status in ("completed", "incomplete")
        if status == "cancelled":
            played_ms = self.stop_playback()
        elif self._encoder:
            self._send_audio(self._encoder.finish())
        if status == "failed" and played_ms is None:
            played_ms = alignment.duration_ms
        if self.message and self._config.has_audio_output and played_ms is not None:
            self.message.truncate(played_ms)
        finished_calls = list(self._function_calls.values())[:-1]  # A token limit can only cut the last one short.
        for index, item in enumerate(self._output):
            complete = status == "completed" or (status == "incomplete" and item in finished_calls)
            item.wire["status"] = "completed" if complete else "incomplete"
            self._close_item(item)
            send("response.output_item.done", response_id=self.id, output_index=index, item=item.wire)
            if self.in_conversation:
                self._context.send_item_events(item, "done")
        details = {"type": status, "reason": reason, "error": error_fields(error) if error else None}
        outcome = {"status_details": None if status == "completed" else details, "timings": self.timings}
        send("response.done", response=self._to_wire(status) | outcome | {"usage": self._usage_to_wire()})
        self._earlier_items.clear()

    def stop_playback(self) -> float:
        """Drop the audio that has not been sent yet, and return how many milliseconds were played."""
        ends = [0, *self._delta_ends_ms]
        sent_ms = ends[-1 - self._context.events.drop_audio(self.id)]
        if self._alignment.acknowledged_ms is None:
            estimated_ms = 0 if self._config.playback_commit_policy == "ack_only" else ends[-1] - self.unplayed_ms
            self._alignment.acknowledged_ms = round(min(sent_ms, estimated_ms))
        self.playback_stopped, self._underrun_at = True, 0.0
        return self._alignment.acknowledged_ms

    def _send_text(self, text: str) -> None:
        message, has_audio = self._open_message(), self._config.has_audio_output
        self._alignment.text += text
        message.wire["content"][0]["transcript" if has_audio else "text"] = self._alignment.text
        self._send(message, "output_audio_transcript.delta" if has_audio else "output_text.delta", delta=text)

    def _send_audio(self, pcm: bytes) -> None:
        rate, codec = self._format.sample_rate, self._format.codec
        size = 2 * int(rate * _MAX_DELTA_S)
        for chunk in (pcm[start : start + size] for start in range(0, len(pcm), size)):
            seconds = len(chunk) / 2 / rate
            self._underrun_at = max(self._underrun_at, time.monotonic()) + seconds
            self._alignment.duration_ms += 1000 * seconds
            self._delta_ends_ms.append(self._alignment.duration_ms)
            if self._format.type == "wav":
                chunk = wav_header(rate, len(chunk)) + chunk
            elif SAMPLE_BYTES[codec] == 1:
                chunk = encode_g711(chunk, codec)
            self._send(
                self._open_message(), "output_audio.delta", delta=chunk, format=self._format.type, sample_rate_hz=rate
            )

    def _open_message(self) -> ConversationItem:
        if self.message is None:
            has_audio = self._config.has_audio_output
            self.message = self._open_item(f"item_{self.id}", type="message", role="assistant", content=[])
            self.message.alignment = self._alignment if has_audio else None
            kind, field = ("audio", "transcript") if has_audio else ("text", "text")
            self.message.wire["content"].append({"type": f"output_{kind}", field: ""})
            self._send(self.message, "content_part.added", part={"type": kind, field: ""})
        return self.message

    def _send_function_call(self, delta: ToolCallDelta) -> None:
        if delta.index not in self._function_calls:
            fields = {"type": "function_call", "name": delta.name, "call_id": new_id("call"), "arguments": ""}
            self._function_calls[delta.index] = self._open_item(new_id("item"), **fields)
        item = self._function_calls[delta.index]
        if delta.arguments:
            item.wire["arguments"] += delta.arguments
            self._send(item, "function_call_arguments.delta", call_id=item.wire["call_id"], delta=delta.arguments)

    def _open_item(self, item_id: str, **fields: Any) -> ConversationItem:
        item = ConversationItem({"id": item_id, "object": "realtime.item", "status": "in_progress", **fields})
        self._context.events.send(
            "response.output_item.added", response_id=self.id, output_index=len(self._output), item=item.wire
        )
        self._output.append(item)
        if self.in_conversation:
            # A user turn that was committed meanwhile goes after this response, which does not answer it.
            earlier = (each for each in reversed(self._context.history.items) if each in self._earlier_items)
            self._context.history.add(item, next((each.id for each in earlier), "root"))
            self._earlier_items.add(item)
            self._context.send_item_events(item, "added")
        return item

    def _close_item(self, item: ConversationItem) -> None:
        if item is not self.message:
            fields = {name: item.wire[name] for name in ("call_id", "name", "arguments")}
            self._send(item, "function_call_arguments.done", **fields)
        elif self._config.has_audio_output:
            transcript = item.wire["content"][0]["transcript"]
            self._send(item, "output_audio.done")
            self._send(item, "output_audio_transcript.done", transcript=transcript)
            self._send(item, "content_part.done", part={"type": "audio", "transcript": transcript})
        else:
            self._send(item, "output_text.done", text=self._alignment.text)
            self._send(item, "content_part.done", part={"type": "text", "text": self._alignment.text})

    def _send(self, item: ConversationItem, kind: str, **fields: Any) -> None:
        """Send a `response.*` event about one output item."""
        ids = {"response_id": self.id, "item_id": item.id, "output_index": self._output.index(item)}
        if item is self.message:
            ids["content_index"] = 0
        self._context.events.send(f"response.{kind}", **ids, **fields)

    def _to_wire(self, status: str) -> Json:
        output = self._config.to_wire()["audio"]["output"]
        return {
            "id": self.id,
            "object": "realtime.response",
            "status": status,
            "status_details": None,
            "output": [item.wire for item in self._output],
            "conversation_id": self._context.conversation_id if self.in_conversation else None,
            "output_modalities": ["audio" if self._config.has_audio_output else "text"],
            "max_output_tokens": self._config.max_output_tokens,
            "audio": {"output": {"format": output["format"], "voice": output["voice"]}},
            "usage": None,
            "metadata": self._metadata,
        }

    def _usage_to_wire(self) -> Json:
        """The chat model's counts. For a model that takes audio, they do not separate audio from text tokens."""
        prompt, generated, cached = self.usage.prompt_tokens, self.usage.generated_tokens, self.usage.cached_tokens
        by_modality = {} if self._context.engine.info.end_to_end else {"text_tokens": prompt, "audio_tokens": 0}
        return {
            "total_tokens": prompt + generated,
            "input_tokens": prompt,
            "output_tokens": generated,
            "input_token_details": by_modality | {"cached_tokens": cached},
            "output_token_details": {"text_tokens": generated, "audio_tokens": 0},
        }


class ResponseManager(ABC):
    """Owns a session's request stream and its active response. Each turn policy has a subclass."""

    def __init__(self, context: SessionContext) -> None:
        self.active: Response | None = None
        self.last: Response | None = None  # the latest one for the user; it may still be playing after its end
        self._context = context
        self._stream = context.engine.open_stream()

    def cancel(self, reason: str) -> None:
        if self.active:
            self._interrupt()
            self._end("cancelled", reason)

    def close(self) -> None:
        self._stream.close()

    @abstractmethod
    def _interrupt(self) -> None:
        """Stop the stages' work on the active response."""

    def _end(self, status: Status, reason: str | None = None, error: Exception | None = None) -> None:
        response, self.active = self.active, None
        assert response is not None
        response.end(status, reason, error)
        self._context.events.send("response.listen", response_id=response.id)


def final_status(done: Done) -> tuple[Status, str | None]:
    return ("completed", None) if done.reason == "stop" else ("incomplete", "max_output_tokens")
