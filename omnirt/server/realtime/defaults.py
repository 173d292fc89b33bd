"""What a session starts with on a given pipeline, and which settings that pipeline can honour."""

from collections.abc import Awaitable, Callable

from pydantic import BaseModel

from omnirt.engine.engine import Engine
from omnirt.engine.requests.validation import error_param, validate
from omnirt.errors import InvalidRequestError
from omnirt.protocol.inputs import InlineVoice, ReferenceAudio
from omnirt.server.http.websocket import Json
from omnirt.server.realtime.context import NO_TRANSCRIPTS
from omnirt.server.realtime.items import History
from omnirt.server.realtime.settings import Settings
from omnirt.server.routes.audio_output import PCM_RATE

_DUPLEX_INPUT_RATE = 16000
_CHARACTERS_PER_TOKEN = 16  # more than any ordinary text has
_SECONDS_PER_TOKEN = 0.16  # twice what a model that hears needs
_CONTEXT_WITHOUT_A_MODEL = 1024
_FIELD_OF_PARAM = {  # The engine names fields as chat completions do.
    "modalities": "output_modalities",
    "messages": "instructions",
    "model": "type",
    "language": "audio.input.transcription.language",
    "languages": "audio.input.transcription.languages",
}


class _Recording(BaseModel):
    ref_audio: str | None
    ref_text: str | None = None


def capabilities(engine: Engine) -> Json:
    info = engine.info
    outputs = ["text", "audio"] if "speech" in info.tasks else ["text"]
    inputs = [kind for kind in ("text", "audio", "image") if kind in info.inputs]
    return {"input": inputs, "output": outputs if "chat" in info.tasks else []}


def transcription_model(engine: Engine) -> str | None:
    stage = engine.info.tasks.get("transcription")
    return None if stage is None else engine.info.stages[stage].model


def first_settings(engine: Engine, extended: bool, transcribing: bool) -> Settings:
    info = engine.info
    heard: Json = {"format": {"type": "audio/pcm", "rate": _DUPLEX_INPUT_RATE if extended else PCM_RATE}}
    if "audio" in info.inputs:
        heard["turn_detection"] = {}
    if model := transcription_model(engine):
        heard["transcription"] = {"model": model}
    elif transcribing and info.end_to_end:
        raise InvalidRequestError(NO_TRANSCRIPTS, "intent", "unsupported")
    settings = {
        "type": "realtime" if "chat" in info.tasks and not transcribing else "transcription",
        "output_modalities": ["audio" if "speech" in info.tasks else "text"],
        "audio": {
            "input": heard,
            "output": {"format": {"type": "audio/pcm"}, "voice": engine.default_voice},
        },
    }
    return validate(Settings, settings)


def first_history(engine: Engine) -> History:
    stage = engine.info.tasks.get("chat")
    context = _CONTEXT_WITHOUT_A_MODEL if stage is None else engine.info.stages[stage].max_model_len
    limits = engine.limits
    samples = int(engine.info.input_rate * min(_SECONDS_PER_TOKEN * context, limits.max_audio_seconds))
    return History(min(context // 2, 4096), _CHARACTERS_PER_TOKEN * context, limits.max_media_items, samples)


async def reference_of(engine: Engine, fields: Json) -> ReferenceAudio | None:
    """The voice that a session's `ref_audio` and `ref_text` give."""
    try:
        given = validate(_Recording, fields)
        voice = await engine.resolve_voice(InlineVoice(given.ref_audio, given.ref_text)) if given.ref_audio else None
    except InvalidRequestError as error:
        raise InvalidRequestError(error.cause, f"session.{error.param}", "invalid_session_config") from None
    assert not isinstance(voice, str)
    return voice


async def checked(
    engine: Engine, settings: Settings, name: str, trial: Callable[[Settings], Awaitable[None]]
) -> Settings:
    """Refuse now, as the field `name` of an event, what would fail every turn later. `trial` makes a route."""
    try:
        if "transcription" in engine.info.tasks:
            engine.validate_transcription(settings.listening())
        elif settings.type == "transcription" and engine.info.end_to_end:
            raise InvalidRequestError(NO_TRANSCRIPTS, "type")
        # The default may be missing, which matters only to a session that speaks.
        if "speech" in engine.info.tasks and settings.audio.output.voice != engine.default_voice:
            with error_param("audio.output.voice"):
                await engine.find_voice(settings.audio.output.voice)
        if settings.type == "realtime":
            await trial(settings)
    except InvalidRequestError as error:
        param = (error.param or "").replace(".function", "")
        field = ".".join(filter(None, [name, _FIELD_OF_PARAM.get(param, param)]))
        raise InvalidRequestError(error.cause, field, "invalid_session_config") from None
    return settings
