"""POST /v1/audio/speech."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import Request
from starlette.responses import Response

from omnirt.config.values import Integer, Real
from omnirt.engine.conversation import about
from omnirt.engine.core import Done, Engine, Events
from omnirt.errors import InvalidRequestError
from omnirt.media.encode import CONTENT_TYPES, AudioFormat, check_sample_rate
from omnirt.runtime.messages import Audio, Usage
from omnirt.server.audio import PCM_RATE, AudioOutput, AudioStream, VoiceName
from omnirt.server.bodies import EventStream, Streamed, event, ignored, read_json
from omnirt.server.options import ServerOptions

# Speaking in another voice than the one given would be a wrong answer, not a lesser one.
_CLONING = ("ref_audio", "references", "speaker_embedding")
# Their headers hold the length, so unless a stream is asked for they are sent once it is known.
_SIZED = ("wav", "flac")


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

    def extra(self) -> list[str]:
        return [name for name, value in (self.model_extra or {}).items() if value is not None]

    def voice_name(self) -> str:
        if cloning := [name for name in self.extra() if name in _CLONING]:
            cause = "this pipeline cannot clone a voice; name one in `voice`"
            raise InvalidRequestError(cause, cloning[0], "unsupported")
        return self.voice or self.speaker or "default"

    def output(self, default_format: AudioFormat) -> AudioOutput:
        rate = PCM_RATE if self.sample_rate is None else self.sample_rate
        output = AudioOutput(self.response_format or default_format, rate, self.speed or 1.0)
        with about("sample_rate"):
            check_sample_rate(output.format, output.rate)
        return output


class SpeechRequest(SpeechFields):
    input: str
    stream: bool | None = None
    stream_format: Literal["audio", "sse"] | None = None


async def speech(engine: Engine, options: ServerOptions, request: Request) -> Response:
    body = await read_json(request, SpeechRequest)
    voice, output = body.voice_name(), body.output(options.speech_format)
    form = body.stream_format or ("sse" if body.stream else None if output.format in _SIZED else "audio")
    events = engine.speak(body.input, voice, body.seed, output.speed if form else None)
    headers = ignored(body.extra())
    if form == "sse":
        return EventStream(_stream(events, output, framed=True), headers, type="speech.audio.error")
    if form == "audio":
        return Streamed(_stream(events, output, framed=False), CONTENT_TYPES[output.format], headers)
    whole = [item async for item in events]
    assert isinstance(whole[-1], Done)
    headers |= {f"X-VLLM-OMNI-{name.replace('_', '-')}": str(n) for name, n in _usage(whole[-1].usage).items()}
    return Response(await output.file(whole), headers=headers, media_type=CONTENT_TYPES[output.format])


async def _stream(events: Events, output: AudioOutput, framed: bool) -> AsyncGenerator[bytes, None]:
    audio = AudioStream(output)
    async with aclosing(events):
        async for item in events:
            if not isinstance(item, Audio | Done):
                continue
            for piece in await (audio.push(item) if isinstance(item, Audio) else audio.finish()):
                delta = {"type": "speech.audio.delta", "audio": piece, "response_format": output.format}
                yield event(delta) if framed else piece
            if framed and isinstance(item, Done):
                yield event({"type": "speech.audio.done", "usage": _usage(item.usage)})


def _usage(usage: Usage) -> dict[str, int]:
    given, made = usage.prompt_tokens, usage.generated_tokens
    return {"input_tokens": given, "output_tokens": made, "total_tokens": given + made}
