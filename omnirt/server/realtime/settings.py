"""A session's settings, and how `session.update` and `response.create` change them."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr

from omnirt.config.values import Count, Integer, Positive, PositiveReal, Real
from omnirt.engine.requests.validation import validate
from omnirt.errors import InvalidRequestError
from omnirt.media.raw import G711_RATE, RawCodec
from omnirt.protocol.inputs import ChatOptions, Function, ReasoningEffort, ReferenceAudio, Tools, TranscriptionParams
from omnirt.server.http.websocket import Json
from omnirt.server.routes.audio_output import PCM_RATE, VoiceName

_CODECS: dict[str, RawCodec] = {
    "audio/pcm": "pcm_s16le",
    "audio/pcmu": "pcm_mulaw",
    "audio/pcma": "pcm_alaw",
    "pcm_f32le": "pcm_f32le",  # in only
    "wav": "pcm_s16le",  # out only: a file for each delta
}
_FORMAT_ALIASES = {"pcm16": "audio/pcm", "pcm": "audio/pcm", "g711_ulaw": "audio/pcmu", "g711_alaw": "audio/pcma"}
# No model judges whether a sentence is complete, so semantic VAD becomes a longer or shorter closing silence.
_SILENCE_OF_EAGERNESS = {"low": 1500, "medium": 800, "auto": 800, "high": 400}
# The flat names of the beta protocol and of vLLM-Omni, and where each belongs.
_FLAT = {
    "input_audio_format": ("input", "format"),
    "output_audio_format": ("output", "format"),
    "input_audio_transcription": ("input", "transcription"),
    "turn_detection": ("input", "turn_detection"),
    "voice": ("output", "voice"),
    "speed": ("output", "speed"),
}
_RENAMED = {"modalities": "output_modalities", "max_response_output_tokens": "max_output_tokens"}
_MERGED = ("audio", "input", "output", "format", "transcription", "turn_detection", "extra_body")
_ECHOED = ("id", "object", "model", "capabilities")  # A client may send back the session that it was given.
_CODE_OF_FIELD = {"format": "unsupported_audio_format", "turn_detection": "unsupported_turn_detection"}

Rate = Annotated[Integer, Field(ge=8000, le=48000)]


class _Part(BaseModel):
    model_config = ConfigDict(extra="allow", frozen=True)


def _format_name(name: object) -> object:
    return _FORMAT_ALIASES.get(name, name) if isinstance(name, str) else name


class _Format(_Part):
    type: str
    rate: Rate = PCM_RATE

    @property
    def codec(self) -> RawCodec:
        return _CODECS[self.type]

    @property
    def flat_name(self) -> str:
        return next((alias for alias, name in _FORMAT_ALIASES.items() if name == self.type), self.type)

    @property
    def sample_rate(self) -> int:
        return G711_RATE if self.codec in ("pcm_mulaw", "pcm_alaw") else self.rate


class InputFormat(_Format):
    type: Annotated[Literal["audio/pcm", "audio/pcmu", "audio/pcma", "pcm_f32le"], BeforeValidator(_format_name)]

    def overridden(self, name: str | None, rate: int | None) -> "InputFormat":
        """As one append names it."""
        if name is None and rate is None:
            return self
        try:
            return validate(InputFormat, {"type": name or self.type, "rate": rate or self.rate})
        except InvalidRequestError as error:
            raise InvalidRequestError(error.cause, "format", "unsupported_audio_format") from None


class OutputFormat(_Format):
    type: Annotated[Literal["audio/pcm", "audio/pcmu", "audio/pcma", "wav"], BeforeValidator(_format_name)]


class TurnDetection(_Part):
    type: Literal["server_vad"] = "server_vad"
    threshold: Annotated[Real, Field(ge=0, le=1)] = 0.5
    prefix_padding_ms: Annotated[Count, Field(le=10_000)] = 300
    silence_duration_ms: Annotated[Count, Field(le=60_000)] = 500
    idle_timeout_ms: Annotated[Integer, Field(ge=1000, le=3_600_000)] | None = None
    create_response: bool = True
    interrupt_response: bool = True


class _Transcription(_Part):
    model: str | None = None
    language: str | None = None
    languages: list[str] | None = None
    prompt: str | None = None


class _Input(_Part):
    format: InputFormat
    transcription: _Transcription | None = None
    turn_detection: TurnDetection | None = None


class _Output(_Part):
    format: OutputFormat
    voice: VoiceName = "default"
    speed: Annotated[Real, Field(ge=0.25, le=4)] = 1.0


class _Audio(_Part):
    input: _Input
    output: _Output


class _Tool(_Part):
    type: Literal["function"] = "function"
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _NamedTool(_Part):
    type: Literal["function"]
    name: str


class _Reasoning(_Part):
    effort: ReasoningEffort | None = None


class _TokenLimits(_Part):
    post_instructions: Positive | None = None


class Retention(_Part):
    type: Literal["retention_ratio"] = "retention_ratio"
    retention_ratio: Annotated[Real, Field(ge=0, le=1)] = 0.5
    token_limits: _TokenLimits = _TokenLimits()


class _ExtraBody(_Part):
    auto_response: bool = False  # A manual commit also asks for a response.
    force_listen_count: Annotated[Count, Field(le=86_400)] = 0  # units that a natively duplex model only listens to


class Settings(_Part):
    type: Literal["realtime", "transcription"] = "realtime"
    instructions: str = ""
    output_modalities: Annotated[list[Literal["text", "audio"]], Field(min_length=1, max_length=2)]
    audio: _Audio
    max_output_tokens: Positive | Literal["inf"] = "inf"
    tools: Annotated[list[_Tool], Field(max_length=512)] = []
    tool_choice: Literal["auto", "required", "none"] | _NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Reasoning | None = None
    truncation: Literal["auto", "disabled"] | Retention = "auto"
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
        """The recording that is cloned in place of the voice, until another voice is named."""
        return self._reference

    def cloning(self, reference: ReferenceAudio | None) -> "Settings":
        settings = self.model_copy()
        settings._reference = reference
        return settings

    @property
    def spoken(self) -> bool:
        return "audio" in self.output_modalities

    def changed(self, given: Json, name: str) -> tuple["Settings", list[str]]:
        """These settings with `given`, the event's field `name`, over them; and its fields that have no effect."""
        try:
            merged = validate(Settings, _merge(self.model_dump(), _nested(given)))
            merged = validate(Settings, _with_overlap_policy(merged.model_dump()))
        except InvalidRequestError as error:
            fields = (error.param or "").split(".")
            code = next((code for field, code in _CODE_OF_FIELD.items() if field in fields), "invalid_session_config")
            raise InvalidRequestError(error.cause, ".".join(filter(None, [name, *fields])), code) from None
        ignored = _take_extras(merged)
        if merged.audio.output.voice == self.audio.output.voice:
            merged._reference = self._reference
        return merged, [field for field in ignored if field not in _ECHOED]

    def chat_options(self) -> ChatOptions:
        limit = None if self.max_output_tokens == "inf" else self.max_output_tokens
        given = {"max_tokens": limit, "temperature": self.temperature, "seed": self.seed, "ignore_eos": self.ignore_eos}
        functions = [Function(tool.name, tool.description or "", tool.parameters) for tool in self.tools]
        if isinstance(choice := self.tool_choice, str):
            tools = Tools(functions, choice, None, self.parallel_tool_calls)
        else:
            tools = Tools(functions, "required", choice.name, self.parallel_tool_calls)
        return ChatOptions(
            {name: value for name, value in given.items() if value is not None},
            voice=(self._reference or self.audio.output.voice) if self.spoken else None,
            voice_param="audio.output.voice",
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
            tools=tools if functions or tools.choice == "required" else None,
            normalize=self.normalize,
        )

    def listening(self) -> TranscriptionParams:
        wanted = self.audio.input.transcription or _Transcription()
        return TranscriptionParams(wanted.language or None, wanted.prompt, languages=tuple(wanted.languages or ()))

    def shown(self) -> Json:
        shown = self.model_dump()
        for side in shown["audio"].values():
            if side["format"]["type"] in ("audio/pcmu", "audio/pcma"):
                del side["format"]["rate"]
        if (transcription := shown["audio"]["input"]["transcription"]) and transcription["languages"] is None:
            del transcription["languages"]  # Pipecat fails on a key that it does not know here.
        return shown


def _nested(given: Json) -> Json:
    """`given` in the GA protocol's form, without the other spellings."""
    given = {_RENAMED.get(name, name): value for name, value in given.items()}
    if given.pop("ref_audio", None):
        raise InvalidRequestError("it can only be set for the whole session", "ref_audio")
    for name, (side, field) in _FLAT.items():
        if name in given:
            value = given.pop(name)
            given = _merge(given, {"audio": {side: {field: {"type": value} if field == "format" else value}}}, False)
    if "reasoning_effort" in given:
        given["reasoning"] = {"effort": given.pop("reasoning_effort")}
    if rate := given.pop("sample_rate_hz", None):
        given = _merge(given, {"audio": {"input": {"format": {"rate": rate}}}}, False)
    audio = given.get("audio")
    heard = audio.get("input") if isinstance(audio, dict) else None
    detection = heard.get("turn_detection") if isinstance(heard, dict) else None
    if isinstance(detection, dict) and detection.get("type") == "semantic_vad":
        silence = _SILENCE_OF_EAGERNESS.get(str(detection.pop("eagerness", None) or "auto"))
        if silence is None:
            raise InvalidRequestError("it is low, medium, high or auto", "audio.input.turn_detection.eagerness")
        detection |= {"type": "server_vad", "silence_duration_ms": silence}
    return given


def _with_overlap_policy(settings: Json) -> Json:
    """It is another name for `interrupt_response`."""
    policy, heard = settings.pop("overlap_policy", None), settings["audio"]["input"]
    if policy not in (None, "listen_only", "barge_in_on_speech"):
        raise InvalidRequestError("it is listen_only or barge_in_on_speech", "overlap_policy")
    if policy and heard["turn_detection"]:
        heard["turn_detection"]["interrupt_response"] = policy == "barge_in_on_speech"
    elif policy == "barge_in_on_speech":
        raise InvalidRequestError("barge_in_on_speech needs server_vad", "overlap_policy")
    return settings


def _merge(old: Json, new: Json, clearing: bool = True) -> Json:
    """With `clearing`, a null restores its field's default."""
    merged = dict(old)
    for name, value in new.items():
        if name in _MERGED and isinstance(value, dict):
            merged[name] = _merge(old[name] if isinstance(old.get(name), dict) else {}, value, clearing)
        elif value is not None or not clearing:
            merged[name] = value
        elif name not in ("audio", "input", "output", "format", "output_modalities"):
            merged.pop(name, None)
    return merged


def _take_extras(part: BaseModel) -> list[str]:
    names = list(part.model_extra or {})
    (part.model_extra or {}).clear()
    for name, value in part:
        for inner in value if isinstance(value, list) else [value]:
            if isinstance(inner, BaseModel):
                names += [f"{name}.{extra}" for extra in _take_extras(inner)]
    return names
