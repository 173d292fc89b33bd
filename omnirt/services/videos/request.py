"""A request for a video to the form in which a job stores it, and back."""

from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path

import msgspec

from omnirt.protocol.diffusion import Attachment, DiffusionParams
from omnirt.services.storage import DamagedError, checksum
from omnirt.services.videos.record import Job, StoredReference, StoredRequest

_PARAMETERS = [field.name for field in fields(DiffusionParams) if field.name not in ("prompt", "attachments")]


def store_request(brief: DiffusionParams, checkpoint: str, ttl_s: float) -> StoredRequest:
    """It reads the references."""
    parameters = {name: value for name in _PARAMETERS if (value := getattr(brief, name)) is not None}
    references = [
        StoredReference(each.param, each.kind, each.start_s, each.path.stat().st_size, checksum(each.path))
        for each in brief.attachments
    ]
    return StoredRequest(checkpoint, parameters, ttl_s, tuple(references))


def load_request(job: Job, reference: Callable[[str, int], Path]) -> DiffusionParams:
    assert job.request is not None
    try:
        if unknown := job.request.parameters.keys() - _PARAMETERS:
            raise msgspec.ValidationError(f"{min(unknown)[:64]!r} is unknown")
        brief = msgspec.convert(job.request.parameters | {"prompt": job.prompt}, DiffusionParams)
    except msgspec.ValidationError as error:
        raise DamagedError(f"videos/{job.id} is damaged: its parameters are not a video's ({error})") from None
    attachments = [
        Attachment(reference(job.id, index), each.param, each.kind, each.start_s)
        for index, each in enumerate(job.request.references)
    ]
    return replace(brief, attachments=attachments)
