"""POST /v1/audio/speech."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import Request
from starlette.responses import Response

from omnirt.config.values import Integer, Positive, Real
from omnirt.engine.engine import Engine
from omnirt.engine.model_info import ModelInfo
from omnirt.engine.outputs import Done, Events
from omnirt.engine.requests.validation import error_param
from omnirt.errors import EngineError, InvalidRequestError
from omnirt.media.encode import CONTENT_TYPES, AudioFormat, check_sample_rate
from omnirt.protocol.inputs import DEFAULT_VOICE, InlineVoice, SpeechOptions
from omnirt.protocol.outputs import AudioChunk, Usage
from omnirt.server.http.parsing import read_json
from omnirt.server.http.responses import ChunkStream, EventStream, ignored_header, sse_event
from omnirt.server.options import ServerOptions
from omnirt.server.routes.audio_output import PCM_RATE, AudioOutput, AudioStream, VoiceName

# These formats have the length in their header, so they are sent whole unless the client asks for a stream.
_SIZED_FORMATS = ("wav", "flac")


class _Reference(BaseModel):
    audio_path: str
    text: str | None = None


class SpeechFields(BaseModel):
    """The fields that a speech request shares with the WebSocket's `session.config`."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    voice: VoiceName | None = None
    speaker: VoiceName | None = None
    response_format: AudioFormat | None = None
    speed: Annotated[Real, Field(ge=0.25, le=4)] | None = None
    sample_rate: Integer | None = None
    seed: Integer | None = None
    ref_audio: str | None = None
    ref_text: str | None = None
    references: Annotated[list[_Reference], Field(max_length=1)] | None = None
    x_vector_only_mode: bool | None = None
    instructions: str | None = None
    max_new_tokens: Positive | None = None
    normalize: bool | None = None

    def to_options(self) -> SpeechOptions:
        # Ignoring this field would produce the wrong voice.
        if (self.model_extra or {}).get("speaker_embedding") is not None:
            cause = "this server cannot clone a voice from an embedding; name a voice, or send ref_audio"
            raise InvalidRequestError(cause, "speaker_embedding", "unsupported")
        voice = self._inline_voice() or self.voice or self.speaker or DEFAULT_VOICE
        timbre_only, normalize = bool(self.x_vector_only_mode), self.normalize is not False
        return SpeechOptions(voice, self.instructions, timbre_only, self.seed, self.max_new_tokens, normalize)

    def ignored_fields(self, info: ModelInfo) -> list[str]:
        inline = self._inline_voice()
        instructed = info.takes_instructions and (self.instructions or "").strip()
        uses_transcript = info.needs_transcript and not (self.x_vector_only_mode or instructed)
        effective = {
            "voice": not inline,
            "speaker": not (inline or self.voice),
            "ref_text": inline and inline.transcript_param == "ref_text" and uses_transcript,
            "x_vector_only_mode": info.clones_voices,
            "instructions": info.takes_instructions,
            "max_new_tokens": info.speech_is_autoregressive,
            "normalize": info.normalizes_text,
        }
        unknown = [name for name, value in (self.model_extra or {}).items() if value is not None]
        return [name for name, applies in effective.items() if getattr(self, name) and not applies] + unknown

    def _inline_voice(self) -> InlineVoice | None:
        if not self.references:
            return None if self.ref_audio is None else InlineVoice(self.ref_audio, self.ref_text)
        if self.ref_audio is not None:
            raise InvalidRequestError("give either it or ref_audio", "references")
        source, text = self.references[0].audio_path, self.references[0].text
        if self.ref_text and not text:
            return InlineVoice(source, self.ref_text, "references[0].audio_path")
        return InlineVoice(source, text, "references[0].audio_path", "references[0].text")

    def audio_output(self, default_format: AudioFormat) -> AudioOutput:
        rate = PCM_RATE if self.sample_rate is None else self.sample_rate
        output = AudioOutput(self.response_format or default_format, rate, self.speed or 1.0)
        with error_param("sample_rate"):
            check_sample_rate(output.format, output.rate)
        return output


class SpeechRequest(SpeechFields):
    input: str
    stream: bool | None = None
    stream_format: Literal["audio", "sse"] | None = None


async def create_speech(engine: Engine, options: ServerOptions, request: Request) -> Response:
    body = await read_json(request, SpeechRequest)
    speech_options, output = body.to_options(), body.audio_output(options.speech_format)
    # Only a whole response can report that it reached the client's token limit without failing.
    sent_whole = output.format in _SIZED_FORMATS or (speech_options.max_tokens and engine.info.speech_is_autoregressive)
    stream_format = body.stream_format or ("sse" if body.stream else None if sent_whole else "audio")
    # Only live playback has a deadline. Players ask for PCM; a compressed file is streamed but nearly always saved.
    stream_requested = bool(body.stream_format or body.stream)
    speed = output.speed if stream_requested or (stream_format and output.format == "pcm") else None
    events = engine.speak(body.input, speech_options, bool(stream_format), speed, may_queue=not stream_requested)
    headers = ignored_header(body.ignored_fields(engine.info))
    if stream_format == "sse":
        return EventStream(_stream(events, output, as_sse=True), headers, type="speech.audio.error")
    if stream_format == "audio":
        return ChunkStream(_stream(events, output, as_sse=False), CONTENT_TYPES[output.format], headers)
    items = [item async for item in events]
    assert isinstance(items[-1], Done)
    headers |= {f"X-VLLM-OMNI-{name.replace('_', '-')}": str(n) for name, n in _usage(items[-1].usage).items()}
    headers["X-Omnirt-Finish-Reason"] = items[-1].reason
    return Response(await output.encode(items), headers=headers, media_type=CONTENT_TYPES[output.format])


async def _stream(events: Events, output: AudioOutput, as_sse: bool) -> AsyncGenerator[bytes, None]:
    audio = AudioStream(output)
    async with aclosing(events):
        async for item in events:
            if not isinstance(item, AudioChunk | Done):
                continue
            for piece in await audio.push(item):
                delta = {"type": "speech.audio.delta", "audio": piece, "response_format": output.format}
                yield sse_event(delta) if as_sse else piece
            if as_sse and isinstance(item, Done):
                yield sse_event(
                    {"type": "speech.audio.done", "usage": _usage(item.usage), "finish_reason": item.reason}
                )
            elif isinstance(item, Done) and item.reason == "length":  # Raw audio can report this only by failing.
                raise EngineError("a limit cut the speech short; with stream_format sse, that is a finish_reason")


def _usage(usage: Usage) -> dict[str, int]:
    prompt, generated = usage.prompt_tokens, usage.generated_tokens
    return {"input_tokens": prompt, "output_tokens": generated, "total_tokens": prompt + generated}
