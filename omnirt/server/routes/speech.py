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
from omnirt.server.http.bodies import EventStream, Streamed, event, ignored, read_json
from omnirt.server.options import ServerOptions
from omnirt.server.routes.audio_output import PCM_RATE, AudioOutput, AudioStream, VoiceName

# Their headers hold the length, so unless a stream is asked for they are sent once it is known.
_SIZED = ("wav", "flac")


class _Reference(BaseModel):
    audio_path: str
    text: str | None = None


class SpeechFields(BaseModel):
    """How to speak: what a request shares with a WebSocket's `session.config`."""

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

    def options(self) -> SpeechOptions:
        # Speaking in another voice than the one given would be a wrong answer, not a lesser one.
        if (self.model_extra or {}).get("speaker_embedding") is not None:
            cause = "this server cannot clone a voice from an embedding; name a voice, or send ref_audio"
            raise InvalidRequestError(cause, "speaker_embedding", "unsupported")
        voice = self._sample() or self.voice or self.speaker or DEFAULT_VOICE
        timbre_only, normalize = bool(self.x_vector_only_mode), self.normalize is not False
        return SpeechOptions(voice, self.instructions, timbre_only, self.seed, self.max_new_tokens, normalize)

    def without_effect(self, info: ModelInfo) -> list[str]:
        sample = self._sample()
        wordless = self.x_vector_only_mode or (info.takes_instructions and (self.instructions or "").strip())
        wordless = wordless or not info.needs_transcript
        effective = {
            "voice": not sample,
            "speaker": not (sample or self.voice),
            "ref_text": sample and sample.transcript_param == "ref_text" and not wordless,
            "x_vector_only_mode": info.clones_voices,
            "instructions": info.takes_instructions,
            "max_new_tokens": info.speaks_in_tokens,
            "normalize": info.normalizes,
        }
        unknown = [name for name, value in (self.model_extra or {}).items() if value is not None]
        return [name for name, counts in effective.items() if getattr(self, name) and not counts] + unknown

    def _sample(self) -> InlineVoice | None:
        if not self.references:
            return None if self.ref_audio is None else InlineVoice(self.ref_audio, self.ref_text)
        if self.ref_audio is not None:
            raise InvalidRequestError("give either it or ref_audio", "references")
        source, text = self.references[0].audio_path, self.references[0].text
        if self.ref_text and not text:
            return InlineVoice(source, self.ref_text, "references[0].audio_path")
        return InlineVoice(source, text, "references[0].audio_path", "references[0].text")

    def output(self, default_format: AudioFormat) -> AudioOutput:
        rate = PCM_RATE if self.sample_rate is None else self.sample_rate
        output = AudioOutput(self.response_format or default_format, rate, self.speed or 1.0)
        with error_param("sample_rate"):
            check_sample_rate(output.format, output.rate)
        return output


class SpeechRequest(SpeechFields):
    input: str
    stream: bool | None = None
    stream_format: Literal["audio", "sse"] | None = None


async def speech(engine: Engine, options: ServerOptions, request: Request) -> Response:
    body = await read_json(request, SpeechRequest)
    how, output = body.options(), body.output(options.speech_format)
    # Only a whole reply can say that it reached the caller's limit, without failing.
    sent_whole = output.format in _SIZED or (how.max_tokens and engine.info.speaks_in_tokens)
    form = body.stream_format or ("sse" if body.stream else None if sent_whole else "audio")
    # A compressed file is sent as it is made, but it is nearly always saved. Players ask for raw samples.
    asked = bool(body.stream_format or body.stream)
    speed = output.speed if asked or (form and output.format == "pcm") else None
    events = engine.speak(body.input, how, bool(form), speed, may_queue=not asked)
    headers = ignored(body.without_effect(engine.info))
    if form == "sse":
        return EventStream(_stream(events, output, framed=True), headers, type="speech.audio.error")
    if form == "audio":
        return Streamed(_stream(events, output, framed=False), CONTENT_TYPES[output.format], headers)
    whole = [item async for item in events]
    assert isinstance(whole[-1], Done)
    headers |= {f"X-VLLM-OMNI-{name.replace('_', '-')}": str(n) for name, n in _usage(whole[-1].usage).items()}
    headers["X-Omnirt-Finish-Reason"] = whole[-1].reason
    return Response(await output.file(whole), headers=headers, media_type=CONTENT_TYPES[output.format])


async def _stream(events: Events, output: AudioOutput, framed: bool) -> AsyncGenerator[bytes, None]:
    audio = AudioStream(output)
    async with aclosing(events):
        async for item in events:
            if not isinstance(item, AudioChunk | Done):
                continue
            for piece in await (audio.push(item) if isinstance(item, AudioChunk) else audio.finish()):
                delta = {"type": "speech.audio.delta", "audio": piece, "response_format": output.format}
                yield event(delta) if framed else piece
            if framed and isinstance(item, Done):
                yield event({"type": "speech.audio.done", "usage": _usage(item.usage), "finish_reason": item.reason})
            elif isinstance(item, Done) and item.reason == "length":  # Raw bytes can say so only by not ending well.
                raise EngineError("a limit cut the speech short; with stream_format sse, that is a finish_reason")


def _usage(usage: Usage) -> dict[str, int]:
    given, made = usage.prompt_tokens, usage.generated_tokens
    return {"input_tokens": given, "output_tokens": made, "total_tokens": given + made}
