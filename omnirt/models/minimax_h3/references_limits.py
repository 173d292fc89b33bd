"""H3's limits on the files that come with a request. They are the same for every size of checkpoint."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from omnirt.config.schema import MIB, Limits
from omnirt.errors import InvalidRequestError
from omnirt.media.decoder import MediaDecoder
from omnirt.media.protocol import Kind, Probed, ProbeJob
from omnirt.models.minimax_h3.inputs import FPS
from omnirt.protocol.diffusion import Attachment

SIDES = (256, 5760)
SECONDS = (2, 15)
# Lossy codecs pad sound to whole frames, and H3's own 15 s are 362 frames.
SLACK_S = 0.15

_SHORTFALL_S = 0.05  # Two seconds at 29.97 frames a second may be 59 frames.
RATIOS = (0.4, 2.5)
_RATES = (23.976, 60)
_RATE_SLACK = 1.02  # A camera's clock drifts, and containers round it.
_MOST_FILES = 12
MOST: dict[Kind, int] = {"image": 9, "video": 3, "audio": 3}
_MOST_MIB: dict[Kind, int] = {"image": 30, "video": 50, "audio": 15}


@dataclass(frozen=True, slots=True)
class Source:
    """An attachment, and what it was found to hold."""

    attachment: Attachment
    found: Probed


@contextmanager
def naming(attachment: Attachment, part: str = "") -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(part + error.cause, attachment.param, error.code) from None


async def inspect(decoder: MediaDecoder, attachments: Sequence[Attachment], limits: Limits) -> list[Source]:
    if len(attachments) > _MOST_FILES:
        with naming(attachments[_MOST_FILES]):
            raise _beyond(f"the request has {len(attachments)} references, and the limit is {_MOST_FILES}")
    sources: list[Source] = []
    for attachment in attachments:
        with naming(attachment):
            sources.append(Source(attachment, await _probe(decoder, attachment, limits)))
            _check_together([source.found for source in sources])
    return sources


def check_length(kind: Kind, lengths: Sequence[float], start_s: float = 0.0) -> None:
    """Of the last clip, and of all of its kind so far."""
    if not SECONDS[0] - _SHORTFALL_S <= lengths[-1] <= SECONDS[1] + SLACK_S:
        since = f" from its start time of {start_s:g} s" if start_s else ""
        lasts = f"the {kind} lasts {max(0, round(lengths[-1], 2)):g} s{since}"
        raise _beyond(f"{lasts}, and it must last from {SECONDS[0]} to {SECONDS[1]} s")
    if sum(lengths) > SECONDS[1] + SLACK_S * len(lengths):
        total = f"with it the {kind} references last {round(sum(lengths), 2):g} s"
        raise _beyond(f"{total}, and the limit is {SECONDS[1]} s in all")


async def _probe(decoder: MediaDecoder, attachment: Attachment, limits: Limits) -> Probed:
    start_s = attachment.start_s
    if not 0 <= start_s < math.inf:
        raise InvalidRequestError(f"the start time must be 0 or more seconds, and it is {start_s:g}")
    size = _size(attachment)
    _check_bytes(size, attachment.kind)
    most_s = limits.max_audio_seconds if attachment.kind == "audio" else limits.max_video_seconds
    job = ProbeJob(os.fsencode(attachment.path), attachment.kind, start_s, FPS, most_s, limits.max_image_pixels)
    found = await decoder.probe(job)
    _check_bytes(size, found.kind)
    if found.kind != "audio":
        _check_sides(found)
    if found.kind == "image" and start_s:
        raise InvalidRequestError("an image has no start time")
    if found.kind != "image":
        check_length(found.kind, [found.seconds], start_s)
    # Phones and screen recorders slow down when little moves, so only a clip that never reaches the rate is too slow.
    if found.kind == "video" and (found.peak_fps * _RATE_SLACK < _RATES[0] or found.mean_fps > _RATES[1] * _RATE_SLACK):
        rate = f"the video has {found.mean_fps:.4g} frames a second"
        raise _beyond(f"{rate}, and it must have from {_RATES[0]} to {_RATES[1]}")
    return found


def _size(attachment: Attachment) -> int:
    try:
        size = attachment.path.stat().st_size
    except FileNotFoundError as error:
        raise InvalidRequestError(f"the file cannot be read: {error.strerror}", code="invalid_media") from None
    if not size:
        raise InvalidRequestError("the file is empty (0 bytes)", code="invalid_media")
    return size


def _check_bytes(size: int, kind: Kind | None) -> None:
    most = _MOST_MIB[kind] if kind else max(_MOST_MIB.values())
    if size > most * MIB:
        cause = f"the {kind or 'file'} has {size} bytes, and the limit is {most} MiB"
        raise InvalidRequestError(cause, code="too_large")


def _check_sides(found: Probed) -> None:
    width, height = round(found.width), round(found.height)
    size = f"the {found.kind} is {width}x{height}"
    if min(width, height) < SIDES[0] or max(width, height) > SIDES[1]:
        raise _beyond(f"{size}, and each side must be from {SIDES[0]} to {SIDES[1]} pixels")
    if not RATIOS[0] <= width / height <= RATIOS[1]:
        raise _beyond(f"{size}, and its width must be from {RATIOS[0]} to {RATIOS[1]} times its height")


def _check_together(found: Sequence[Probed]) -> None:
    kind = found[-1].kind
    alike = [each.seconds for each in found if each.kind == kind]
    if len(alike) > MOST[kind]:
        raise _beyond(f"it is {kind} reference number {len(alike)}, and the limit is {MOST[kind]}")
    if kind != "image":
        check_length(kind, alike)


def _beyond(cause: str) -> InvalidRequestError:
    return InvalidRequestError(cause, code="limit_exceeded")
