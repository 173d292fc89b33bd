"""Translates between OpenAI's GA Realtime protocol, which sessions use internally, and its other spellings.

vLLM-Omni's dialect is the "duplex" one. Its flat session fields are mostly those of OpenAI's beta protocol, so every
session accepts them.
"""

from collections.abc import Mapping
from typing import Any

from omnirt.errors import InvalidRequestError

Json = dict[str, Any]

DUPLEX_INPUT_RATE = 16000  # the default, in place of OpenAI's 24 kHz
TURN_SIGNAL_ALIASES = ("barge_in", "input.cancel", "response.cancel")  # client events that `turn.signal` can stand for

_TRUE = ("1", "true")
_FORMATS = {"pcm16": "audio/pcm", "pcm": "audio/pcm", "g711_ulaw": "audio/pcmu", "g711_alaw": "audio/pcma"}
_RENAMED_FIELDS = {"modalities": "output_modalities", "max_response_output_tokens": "max_output_tokens"}
_FLAT_FIELDS = {
    "input_audio_format": "audio.input.format.type",
    "output_audio_format": "audio.output.format.type",
    "input_audio_transcription": "audio.input.transcription",
    "turn_detection": "audio.input.turn_detection",
    "voice": "audio.output.voice",
    "speed": "audio.output.speed",
    "sample_rate_hz": "audio.input.format.rate",
}
_DUPLEX_ONLY_EVENTS = ("response.listen", "response.speak", "overlap.decision", "playback.acknowledged")
_DUPLEX_ONLY_FIELDS = {
    "session.created": ("session_id", "resume_token", "attachment_generation"),
    "response.output_audio.delta": ("format", "sample_rate_hz"),
}
# These report harmless races. Each kind of client knows only its own codes, and may hang up on any other.
_DUPLEX_ERROR_CODES = {
    "response_cancel_not_active": "response_not_active",
    "conversation_already_has_active_response": "response_already_active",
    "input_audio_buffer_commit_empty": "input_audio_buffer_empty",
    "item_retrieve_invalid_item_id": "item_not_found",
}


def is_duplex(path: str, query: Mapping[str, str]) -> bool:
    return query.get("duplex", "").lower() in _TRUE or path.endswith("/duplex")


def client_sends_first(query: Mapping[str, str]) -> bool:
    """Whether a duplex connection opens with the client's `session.update` or `session.resume`."""
    return "model" not in query or query.get("autostart") == "0" or query.get("resume", "").lower() in _TRUE


def normalize_format(name: object) -> object:
    return _FORMATS.get(name, name) if isinstance(name, str) else name


def normalize_session(fields: Json) -> Json:
    """Rewrite session fields in the GA protocol's nested form. A flat field wins over its nested twin."""
    fields = {_RENAMED_FIELDS.get(name, name): value for name, value in fields.items()}
    if "reasoning_effort" in fields:
        fields["reasoning"] = {"effort": fields.pop("reasoning_effort")}
    if not fields.get("sample_rate_hz"):
        fields.pop("sample_rate_hz", None)
    for name, path in _FLAT_FIELDS.items():
        if name in fields:
            value = fields.pop(name)
            fields = _set_path(fields, path.split("."), value)
    return fields


def _set_path(tree: object, path: list[str], value: object) -> Any:
    """Return a copy of `tree` with `value` at `path`. If an object is there and `value` is one, they are merged."""
    if not path:
        return tree | value if isinstance(tree, dict) and isinstance(value, dict) else value
    parent = tree if isinstance(tree, dict) else {}
    return parent | {path[0]: _set_path(parent.get(path[0]), path[1:], value)}


def field_spellings(path: str) -> list[str]:
    """The dotted path of a GA session field, followed by its other names."""
    aliases = _RENAMED_FIELDS | _FLAT_FIELDS | {"reasoning_effort": "reasoning"}
    return [path, *(alias for alias, target in aliases.items() if target == path)]


def apply_overlap_policy(session: Json) -> Json:
    """Turn `overlap_policy` into `interrupt_response`. It needs the whole session, since it depends on the VAD."""
    policy, detection = session.pop("overlap_policy", None), session["audio"]["input"]["turn_detection"]
    if policy not in (None, "listen_only", "barge_in_on_speech"):
        raise InvalidRequestError("it must be listen_only or barge_in_on_speech", "overlap_policy")
    if policy and detection:
        detection["interrupt_response"] = policy == "barge_in_on_speech"
    elif policy == "barge_in_on_speech":
        raise InvalidRequestError("barge_in_on_speech needs server_vad", "overlap_policy")
    return session


def translate_server_event(kind: str, fields: Json, duplex: bool) -> Json | None:
    """Return an event's fields as the client's dialect spells them, or None if that dialect has no such event."""
    if kind in _DUPLEX_ONLY_EVENTS:
        return {"event": fields, **fields} if duplex else None  # vLLM-Omni's clients read them under `event`.
    if not duplex:
        return {name: value for name, value in fields.items() if name not in _DUPLEX_ONLY_FIELDS.get(kind, ())}
    if kind == "error" and (code := _DUPLEX_ERROR_CODES.get(fields["error"]["code"])):
        return {"error": fields["error"] | {"code": code}}
    if kind == "response.output_audio.delta":
        flat_names = (alias for alias, name in _FORMATS.items() if name == fields["format"])
        return fields | {"format": next(flat_names, fields["format"])}
    return fields
