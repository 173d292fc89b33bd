"""One response, as events. However it ends, everything that it opened is closed, and `response.done` is sent once."""

import time
from typing import Any, Literal

from omnirt.media.encode import AudioStreamEncoder, wav_header
from omnirt.media.raw import SAMPLE_BYTES, encode_g711
from omnirt.protocol.outputs import AudioChunk, OutputItem, TextDelta, ToolCallDelta, Usage
from omnirt.server.http.websocket import Json, error_fields, new_id
from omnirt.server.realtime.context import SessionContext
from omnirt.server.realtime.items import Item, Speech
from omnirt.server.realtime.settings import Settings

_PIECE_S = 0.5

Status = Literal["completed", "cancelled", "incomplete", "failed"]


class Response:
    def __init__(
        self, call: SessionContext, settings: Settings, kept: bool = True, metadata: Json | None = None
    ) -> None:
        """`kept` says whether its items join the conversation."""
        self.id = new_id("resp")
        self.message: Item | None = None
        self.usage = Usage()  # as far as it is known here; the worker's counts replace it at a regular end
        self.silenced = False
        self.timings: list[Json] = []
        self._call, self._settings, self.kept, self._metadata = call, settings, kept, metadata
        self._format = settings.audio.output.format
        self._output: list[Item] = []
        self._prompt = set(call.history.items)
        self._calls: dict[int, Item] = {}
        self._speech = Speech(speed=settings.audio.output.speed)
        self._skipped = 0  # characters of whitespace before the first word
        self._encoder: AudioStreamEncoder | None = None
        self._piece_ends_ms: list[float] = []
        self._dry_at = 0.0  # when a listener who plays the audio as it comes will have played it all
        self._made_at = time.monotonic()  # of its latest output
        call.outbox.send("response.created", response=self._shown("in_progress"))

    @property
    def unplayed_ms(self) -> float:
        return 1000 * max(0, self._dry_at - time.monotonic())

    @property
    def acknowledged(self) -> bool:
        return self._speech.acknowledged_ms is not None

    @property
    def heard(self) -> bool:
        """Whether it has given the user a word or a whole function call, or has ended with nothing to say."""
        called = any(item.shown["status"] == "completed" for item in self._calls.values())
        return called or (bool(self.message.parts()) if self.message else self._speech.whole)

    @property
    def busy_until(self) -> float:
        return max(self._dry_at, self._made_at)

    def take(self, item: OutputItem) -> None:
        self._made_at = time.monotonic()
        if isinstance(item, TextDelta):
            self.usage.generated_tokens += item.token_id is not None
            if item.text and (self.message or item.text.strip()):
                self._write(item.text)
            else:
                self._skipped += len(item.text)
        elif isinstance(item, ToolCallDelta):
            self._call_function(item)
        elif isinstance(item, AudioChunk):
            output = self._settings.audio.output
            if self._encoder is None:
                self._call.extension("response.speak", response_id=self.id)
                rates = {"input_rate": item.sample_rate, "output_rate": output.format.sample_rate}
                self._encoder = AudioStreamEncoder("pcm", speed=output.speed, **rates)
            self._play(self._encoder.push(item.samples.numpy()))
            if item.text_end is not None:
                self._speech.marks.append((self._speech.duration_ms, item.text_end - self._skipped))

    def end(self, status: Status, reason: str | None = None, error: Exception | None = None) -> None:
        speech, send = self._speech, self._call.outbox.send
        heard_ms: float | None = (
            (speech.acknowledged_ms or 0) if self._settings.playback_commit_policy == "ack_only" else None
        )
        speech.whole = status in ("completed", "incomplete")
        if status == "cancelled":
            heard_ms = self.silence()
        elif self._encoder:
            self._play(self._encoder.finish())
        if status == "failed" and heard_ms is None:
            heard_ms = speech.duration_ms
        if self.message and self._settings.spoken and heard_ms is not None:
            self.message.cut(heard_ms)
        for index, item in enumerate(self._output):
            whole = status == "completed" or (status == "incomplete" and item in list(self._calls.values())[:-1])
            item.shown["status"] = "completed" if whole else "incomplete"
            self._close(item)
            send("response.output_item.done", response_id=self.id, output_index=index, item=item.shown)
            if self.kept:
                self._call.announce(item, "done")
        details = {"type": status, "reason": reason, "error": error_fields(error) if error else None}
        ended = {"status_details": None if status == "completed" else details, "timings": self.timings}
        send("response.done", response=self._shown(status) | ended | {"usage": self._usage()})
        self._prompt.clear()

    def silence(self) -> float:
        """Take back the audio that has not left yet, and return how many milliseconds of it were played."""
        ends = [0, *self._piece_ends_ms]
        sent_ms = ends[-1 - self._call.outbox.drop_sound(self.id)]
        if self._speech.acknowledged_ms is None:
            by_clock_ms = 0 if self._settings.playback_commit_policy == "ack_only" else ends[-1] - self.unplayed_ms
            self._speech.acknowledged_ms = round(min(sent_ms, by_clock_ms))
        self.silenced, self._dry_at = True, 0.0
        return self._speech.acknowledged_ms

    def _write(self, text: str) -> None:
        message, spoken = self._open_message(), self._settings.spoken
        self._speech.text += text
        message.shown["content"][0]["transcript" if spoken else "text"] = self._speech.text
        self._about(message, "output_audio_transcript.delta" if spoken else "output_text.delta", delta=text)

    def _play(self, pcm: bytes) -> None:
        rate, codec = self._format.sample_rate, self._format.codec
        size = 2 * int(rate * _PIECE_S)
        for piece in (pcm[at : at + size] for at in range(0, len(pcm), size)):
            seconds = len(piece) / 2 / rate
            self._dry_at = max(self._dry_at, time.monotonic()) + seconds
            self._speech.duration_ms += 1000 * seconds
            self._piece_ends_ms.append(self._speech.duration_ms)
            if self._format.type == "wav":
                piece = wav_header(rate, len(piece)) + piece
            elif SAMPLE_BYTES[codec] == 1:
                piece = encode_g711(piece, codec)
            extra = {"format": self._format.flat_name, "sample_rate_hz": rate} if self._call.extended else {}
            self._about(self._open_message(), "output_audio.delta", delta=piece, **extra)

    def _open_message(self) -> Item:
        if self.message is None:
            spoken = self._settings.spoken
            self.message = self._open(f"item_{self.id}", type="message", role="assistant", content=[])
            self.message.speech = self._speech if spoken else None
            kind, field = ("audio", "transcript") if spoken else ("text", "text")
            self.message.shown["content"].append({"type": f"output_{kind}", field: ""})
            self._about(self.message, "content_part.added", part={"type": kind, field: ""})
        return self.message

    def _call_function(self, piece: ToolCallDelta) -> None:
        if piece.index not in self._calls:
            fields = {"type": "function_call", "name": piece.name, "call_id": new_id("call"), "arguments": ""}
            self._calls[piece.index] = self._open(new_id("item"), **fields)
        item = self._calls[piece.index]
        if piece.arguments:
            item.shown["arguments"] += piece.arguments
            self._about(item, "function_call_arguments.delta", call_id=item.shown["call_id"], delta=piece.arguments)

    def _open(self, item_id: str, **fields: Any) -> Item:
        item = Item({"id": item_id, "object": "realtime.item", "status": "in_progress", **fields})
        self._call.outbox.send(
            "response.output_item.added", response_id=self.id, output_index=len(self._output), item=item.shown
        )
        self._output.append(item)
        if self.kept:
            # A turn that has ended meanwhile comes after this answer, which is not to it.
            earlier = (each for each in reversed(self._call.history.items) if each in self._prompt)
            self._call.history.add(item, next((each.id for each in earlier), "root"))
            self._prompt.add(item)
            self._call.announce(item, "added")
        return item

    def _close(self, item: Item) -> None:
        if item is not self.message:
            fields = {name: item.shown[name] for name in ("call_id", "name", "arguments")}
            self._about(item, "function_call_arguments.done", **fields)
        elif self._settings.spoken:
            transcript = item.shown["content"][0]["transcript"]
            self._about(item, "output_audio.done")
            self._about(item, "output_audio_transcript.done", transcript=transcript)
            self._about(item, "content_part.done", part={"type": "audio", "transcript": transcript})
        else:
            self._about(item, "output_text.done", text=self._speech.text)
            self._about(item, "content_part.done", part={"type": "text", "text": self._speech.text})

    def _about(self, item: Item, kind: str, **fields: Any) -> None:
        where = {"response_id": self.id, "item_id": item.id, "output_index": self._output.index(item)}
        self._call.outbox.send(f"response.{kind}", **where | ({"content_index": 0} if item.role else {}) | fields)

    def _shown(self, status: str) -> Json:
        output = self._settings.shown()["audio"]["output"]
        return {
            "id": self.id,
            "object": "realtime.response",
            "status": status,
            "status_details": None,
            "output": [item.shown for item in self._output],
            "conversation_id": self._call.conversation_id if self.kept else None,
            "output_modalities": ["audio" if self._settings.spoken else "text"],
            "max_output_tokens": self._settings.max_output_tokens,
            "audio": {"output": {"format": output["format"], "voice": output["voice"]}},
            "usage": None,
            "metadata": self._metadata,
        }

    def _usage(self) -> Json:
        """The counts are the chat model's. Where it hears by itself, they do not tell its sound from its text."""
        given, made, cached = self.usage.prompt_tokens, self.usage.generated_tokens, self.usage.cached_tokens
        kinds = {} if self._call.engine.info.end_to_end else {"text_tokens": given, "audio_tokens": 0}
        return {
            "total_tokens": given + made,
            "input_tokens": given,
            "output_tokens": made,
            "input_token_details": kinds | {"cached_tokens": cached},
            "output_token_details": {"text_tokens": made, "audio_tokens": 0},
        }
