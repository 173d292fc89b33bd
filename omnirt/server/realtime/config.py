"""A session's config: its schema, how `session.update` and `response.create` change it, and its defaults and checks."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr

from omnirt.compat import realtime as compat
from omnirt.config.values import Count, Integer, Positive, PositiveReal, Real
from omnirt.engine.engine import Engine
from omnirt.engine.requests.validation import error_param, validate
from omnirt.errors import InvalidRequestError
from omnirt.media.raw import G711_RATE, RawCodec
from omnirt.protocol.inputs import (
    ChatOptions,
    Function,
    InlineVoice,
    ReasoningEffort,
    ReferenceAudio,
    Tools,
    TranscriptionParams,
)
from omnirt.server.http.websocket import Json
from omnirt.server.routes.audio_output import PCM_RATE, VoiceName

_CODECS: dict[str, RawCodec] = {
    "audio/pcm": "pcm_s16le",
    "audio/pcmu": "pcm_mulaw",
    "audio/pcma": "pcm_alaw",
    "pcm_f32le": "pcm_f32le",  # input only
    "wav": "pcm_s16le",  # output only: each delta is a WAV file
}
# No model judges whether a sentence is complete, so semantic VAD becomes a longer or shorter trailing silence.
_SILENCE_OF_EAGERNESS = {"low": 1500, "medium": 800, "auto": 800, "high": 400}
_MERGED_FIELDS = ("audio", "input", "output", "format", "transcription", "turn_detection", "extra_body")
_READ_ONLY_FIELDS = ("id", "object", "model", "capabilities")  # A client may send back the session that it received.
_CODE_OF_FIELD = {"format": "unsupported_audio_format", "turn_detection": "unsupported_turn_detection"}
NO_TRANSCRIPTS = "this model takes audio directly and makes no transcripts; to get them, start the server with --asr"
_FIELD_OF_PARAM = {  # The engine names fields as chat completions do.
    "modalities": "output_modalities",
    "messages": "instructions",
    "model": "type",
    "language": "audio.input.transcription.language",
    "languages": "audio.input.transcription.languages",
}

Rate = Annotated[Integer, Field(ge=8000, le=48000)]
_AnySpelling = BeforeValidator(compat.normalize_format)


class _Section(BaseModel):
    model_config = ConfigDict(extra="allow", frozen=True)


class _Format(_Section):
    type: str
    rate: Rate = PCM_RATE

    @property
    def codec(self) -> RawCodec:
        return _CODECS[self.type]

    @property
    def sample_rate(self) -> int:
        return G711_RATE if self.codec in ("pcm_mulaw", "pcm_alaw") else self.rate


class InputFormat(_Format):
    type: Annotated[Literal["audio/pcm", "audio/pcmu", "audio/pcma", "pcm_f32le"], _AnySpelling]

    def with_overrides(self, name: str | None, rate: int | None) -> "InputFormat":
        """Apply the `format` and `sample_rate_hz` of one `input_audio_buffer.append`."""
        if name is None and rate is None:
            return self
        try:
            return validate(InputFormat, {"type": name or self.type, "rate": rate or self.rate})
        except InvalidRequestError as error:
            raise InvalidRequestError(error.cause, "format", "unsupported_audio_format") from None


class OutputFormat(_Format):
    type: Annotated[Literal["audio/pcm", "audio/pcmu", "audio/pcma", "wav"], _AnySpelling]


class TurnDetection(_Section):
    type: Literal["server_vad"] = "server_vad"
    threshold: Annotated[Real, Field(ge=0, le=1)] = 0.5
    prefix_padding_ms: Annotated[Count, Field(le=10_000)] = 300
    silence_duration_ms: Annotated[Count, Field(le=60_000)] = 500
    idle_timeout_ms: Annotated[Integer, Field(ge=1000, le=3_600_000)] | None = None
    create_response: bool = True
    interrupt_response: bool = True


class _Transcription(_Section):
    model: str | None = None
    language: str | None = None
    languages: list[str] | None = None
    prompt: str | None = None


class _Input(_Section):
    format: InputFormat
    transcription: _Transcription | None = None
    turn_detection: TurnDetection | None = None


class _Output(_Section):
    format: OutputFormat
    voice: VoiceName = "default"
    speed: Annotated[Real, Field(ge=0.25, le=4)] = 1.0


class _Audio(_Section):
    input: _Input
    output: _Output


class _Tool(_Section):
    type: Literal["function"] = "function"
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _NamedTool(_Section):
    type: Literal["function"]
    name: str


class _Reasoning(_Section):
    effort: ReasoningEffort | None = None


class _TokenLimits(_Section):
    post_instructions: Positive | None = None


class RetentionRatio(_Section):
    type: Literal["retention_ratio"] = "retention_ratio"
    retention_ratio: Annotated[Real, Field(ge=0, le=1)] = 0.5
    token_limits: _TokenLimits = _TokenLimits()


class _ExtraBody(_Section):
    auto_response: bool = False  # A manual commit also asks for a response.
    force_listen_count: Annotated[Count, Field(le=86_400)] = 0  # opening units in which a duplex model only listens


class SessionConfig(_Section):
    """The `session` object of the protocol. It is immutable, so a response keeps the config that it started with."""

    type: Literal["realtime", "transcription"] = "realtime"
    instructions: str = ""
    output_modalities: Annotated[list[Literal["text", "audio"]], Field(min_length=1, max_length=2)]
    audio: _Audio
    max_output_tokens: Positive | Literal["inf"] = "inf"
    tools: Annotated[list[_Tool], Field(max_length=512)] = []  # This bounds parsing; the grammar takes fewer.
    tool_choice: Literal["auto", "required", "none"] | _NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Reasoning | None = None
    truncation: Literal["auto", "disabled"] | RetentionRatio = "auto"
    temperature: Annotated[Real, Field(ge=0, le=100)] | None = None
    seed: Integer | None = None
    ignore_eos: bool | None = None
    normalize: bool = True
    idle_timeout_s: PositiveReal | None = None
    playback_commit_policy: Literal["commit_all_on_done", "ack_only"] = "commit_all_on_done"
    extra_body: _ExtraBody = _ExtraBody()
    _reference: ReferenceAudio | None = PrivateAttr(None)

    @property
    def reference(self) -> ReferenceAudio | None:
        """The recording to clone. It replaces the voice until another voice is selected."""
        return self._reference

    def with_reference(self, reference: ReferenceAudio | None) -> "SessionConfig":
        config = self.model_copy()
        config._reference = reference
        return config

    @property
    def has_audio_output(self) -> bool:
        return "audio" in self.output_modalities

    @property
    def playback_speed(self) -> float | None:
        """None if responses have no audio."""
        return self.audio.output.speed if self.has_audio_output else None

    def updated(self, update: Json, event_field: str) -> tuple["SessionConfig", list[str]]:
        """Return the updated config and the unknown fields. `event_field` is the prefix of an error's `param`."""
        try:
            merged = validate(SessionConfig, _merge(self.model_dump(), _normalize(update)))
            merged = validate(SessionConfig, compat.apply_overlap_policy(merged.model_dump()))
        except InvalidRequestError as error:
            fields = (error.param or "").split(".")
            code = next((code for field, code in _CODE_OF_FIELD.items() if field in fields), "invalid_session_config")
            raise InvalidRequestError(error.cause, ".".join(filter(None, [event_field, *fields])), code) from None
        ignored = _pop_extras(merged)
        if merged.audio.output.voice == self.audio.output.voice:
            merged._reference = self._reference
        return merged, [field for field in ignored if field not in _READ_ONLY_FIELDS]

    def chat_options(self) -> ChatOptions:
        sampling = {"temperature": self.temperature, "seed": self.seed, "ignore_eos": self.ignore_eos}
        if self.max_output_tokens != "inf":
            sampling["max_tokens"] = self.max_output_tokens
        functions = [Function(tool.name, tool.description or "", tool.parameters) for tool in self.tools]
        if isinstance(choice := self.tool_choice, str):
            tools = Tools(functions, choice, None, self.parallel_tool_calls)
        else:
            tools = Tools(functions, "required", choice.name, self.parallel_tool_calls)
        return ChatOptions(
            {name: value for name, value in sampling.items() if value is not None},
            voice=(self._reference or self.audio.output.voice) if self.has_audio_output else None,
            voice_param="audio.output.voice",
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
            tools=tools if functions or tools.choice == "required" else None,
            normalize=self.normalize,
        )

    def transcription_params(self) -> TranscriptionParams:
        transcription = self.audio.input.transcription or _Transcription()
        return TranscriptionParams(
            transcription.language or None, transcription.prompt, languages=tuple(transcription.languages or ())
        )

    def to_wire(self) -> Json:
        wire = self.model_dump()
        for side in wire["audio"].values():
            if side["format"]["type"] in ("audio/pcmu", "audio/pcma"):
                del side["format"]["rate"]
        if (transcription := wire["audio"]["input"]["transcription"]) and transcription["languages"] is None:
            del transcription["languages"]  # Pipecat fails on a key that it does not know here.
        return wire


def _normalize(fields: Json) -> Json:
    """Rewrite an update in the GA protocol's form, with semantic VAD as server VAD."""
    fields = compat.normalize_session(fields)
    if fields.pop("ref_audio", None):
        raise InvalidRequestError("it can only be set for the whole session", "ref_audio")
    detection = get_path(fields, "audio.input.turn_detection")
    if isinstance(detection, dict) and detection.get("type") == "semantic_vad":
        silence = _SILENCE_OF_EAGERNESS.get(str(detection.pop("eagerness", None) or "auto"))
        if silence is None:
            raise InvalidRequestError("it must be low, medium, high or auto", "audio.input.turn_detection.eagerness")
        detection |= {"type": "server_vad", "silence_duration_ms": silence}
    return fields


def get_path(tree: object, path: str) -> object:
    """The value at a dotted path in nested JSON objects, or None."""
    for name in path.split("."):
        tree = tree.get(name) if isinstance(tree, dict) else None
    return tree


def _merge(old: Json, new: Json) -> Json:
    """Merge an update into a config. A null restores its field's default."""
    merged = dict(old)
    for name, value in new.items():
        if name in _MERGED_FIELDS and isinstance(value, dict):
            merged[name] = _merge(old[name] if isinstance(old.get(name), dict) else {}, value)
        elif value is not None:
            merged[name] = value
        elif name not in ("audio", "input", "output", "format", "output_modalities"):
            merged.pop(name, None)
    return merged


def _pop_extras(section: BaseModel) -> list[str]:
    """Remove the unknown fields at every level, and return their paths."""
    names = list(section.model_extra or {})
    (section.model_extra or {}).clear()
    for name, value in section:
        for inner in value if isinstance(value, list) else [value]:
            if isinstance(inner, BaseModel):
                names += [f"{name}.{extra}" for extra in _pop_extras(inner)]
    return names


class _ReferenceFields(BaseModel):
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


def default_config(engine: Engine, duplex_dialect: bool, transcription_only: bool) -> SessionConfig:
    info = engine.info
    audio_input: Json = {
        "format": {"type": "audio/pcm", "rate": compat.DUPLEX_INPUT_RATE if duplex_dialect else PCM_RATE}
    }
    if "audio" in info.inputs:
        audio_input["turn_detection"] = {}
    if model := transcription_model(engine):
        audio_input["transcription"] = {"model": model}
    elif transcription_only and info.end_to_end:
        raise InvalidRequestError(NO_TRANSCRIPTS, "intent", "unsupported")
    config = {
        "type": "realtime" if "chat" in info.tasks and not transcription_only else "transcription",
        "output_modalities": ["audio" if "speech" in info.tasks else "text"],
        "audio": {"input": audio_input, "output": {"format": {"type": "audio/pcm"}, "voice": engine.default_voice}},
    }
    return validate(SessionConfig, config)


async def load_reference(engine: Engine, fields: Json) -> ReferenceAudio | None:
    """Load the voice to clone from a session's `ref_audio` and `ref_text`."""
    try:
        reference = validate(_ReferenceFields, fields)
        if not reference.ref_audio:
            return None
        voice = await engine.resolve_voice(InlineVoice(reference.ref_audio, reference.ref_text))
    except InvalidRequestError as error:
        raise InvalidRequestError(error.cause, f"session.{error.param}", "invalid_session_config") from None
    assert not isinstance(voice, str)
    return voice


async def check_config(
    engine: Engine, config: SessionConfig, event_field: str, dry_run: Callable[[SessionConfig], Awaitable[object]]
) -> None:
    """Reject a config now if it would fail every turn later. `dry_run` builds stage requests from it."""
    try:
        if "transcription" in engine.info.tasks:
            engine.validate_transcription(config.transcription_params())
        elif config.type == "transcription" and engine.info.end_to_end:
            raise InvalidRequestError(NO_TRANSCRIPTS, "type")
        # The default may be missing, which matters only to a session with audio output.
        if "speech" in engine.info.tasks and config.audio.output.voice != engine.default_voice:
            with error_param("audio.output.voice"):
                await engine.find_voice(config.audio.output.voice)
        if config.type == "realtime":
            await dry_run(config)
    except InvalidRequestError as error:
        param = (error.param or "").replace(".function", "")
        field = ".".join(filter(None, [event_field, _FIELD_OF_PARAM.get(param, param)]))
        raise InvalidRequestError(error.cause, field, "invalid_session_config") from None
