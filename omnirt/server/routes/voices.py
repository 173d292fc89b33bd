"""/v1/audio/voices: list, store and delete."""

import asyncio
from typing import Any, Literal

from msgspec.structs import asdict
from pydantic import BaseModel, ConfigDict, Field
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.requests import Request
from starlette.responses import Response

from omnirt.engine.requests.validation import validate
from omnirt.server.http.forms import open_audio_form
from omnirt.server.http.responses import ignored_header, json_response
from omnirt.services.voices.library import VoiceLibrary
from omnirt.services.voices.store import StoredVoice
from omnirt.shielding import to_thread_shielded


class VoiceForm(BaseModel):
    model_config = ConfigDict(extra="allow")

    name: str
    audio_sample: bytes = Field(repr=False, json_schema_extra={"format": "binary"})
    ref_text: str | None = None
    consent: str | None = Field(None, max_length=1024)
    speaker_description: str | None = Field(None, max_length=1024)
    type: Literal["audio_sample"] = "audio_sample"


class _VoiceNameConvertor(PathConvertor):
    regex = ".+"  # It may hold slashes, but a trailing slash alone is no name.


register_url_convertor("voice_name", _VoiceNameConvertor())


async def list_voices(library: VoiceLibrary, request: Request) -> Response:
    def listing() -> Response:
        stored, damaged = library.scan()
        usable = {"voices": library.names(stored), "uploaded_voices": [*map(_to_json, stored)]}
        return json_response(usable | ({"damaged_voices": [*map(asdict, damaged)]} if damaged else {}))

    return await asyncio.to_thread(listing)


async def create_voice(library: VoiceLibrary, request: Request) -> Response:
    library.require_store("audio_sample")
    async with open_audio_form(request, "audio_sample") as (texts, file):
        recording = file if isinstance(file, bytes) else await to_thread_shielded(file.read_bytes)
    form = validate(VoiceForm, {name: value for name, value in texts.items() if value} | {"audio_sample": recording})
    voice = await library.add(form.name, recording, form.ref_text, form.consent, form.speaker_description)
    fields = {"id": voice.name, "object": "audio.voice", "name": voice.name, "type": form.type}
    reply = {**fields, "created_at": voice.created_at, "success": True, "voice": _to_json(voice)}
    return json_response(reply, ignored_header(form.model_extra or {}))


async def delete_voice(library: VoiceLibrary, request: Request) -> Response:
    name = await library.delete(request.path_params["name"])
    reply = {"id": name, "object": "audio.voice.deleted", "deleted": True}
    return json_response(reply | {"success": True, "message": f"the voice {name!r} is deleted"})


def _to_json(voice: StoredVoice) -> dict[str, Any]:
    return {key: value for key, value in asdict(voice).items() if key not in ("version", "sha256")}
