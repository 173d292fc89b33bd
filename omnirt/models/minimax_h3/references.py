"""Checks a request's files against H3's limits, and decodes each once, with the same result as diffusers."""

import asyncio
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from omnirt.config.schema import MIB, Limits
from omnirt.errors import InvalidRequestError
from omnirt.media.decoder import MediaDecoder
from omnirt.media.protocol import DecodeClip, DecodeResizedImage, DecodeStereo, MediaInfo, MediaKind, ProbeFile, Size
from omnirt.models.minimax_h3.inputs import FPS, SAMPLE_RATE, Anchor, CanvasConfig, H3Reference, Keyframe
from omnirt.protocol.diffusion import Attachment

# The limits are the same for every size of checkpoint.
MAX_COUNT: dict[MediaKind, int] = {"image": 9, "video": 3, "audio": 3}
_MAX_FILES = 12
_MAX_MIB: dict[MediaKind, int] = {"image": 30, "video": 50, "audio": 15}
_MIN_SIDE, _MAX_SIDE = 256, 5760
_MIN_RATIO, MAX_RATIO = 0.4, 2.5
_MIN_SECONDS, _MAX_SECONDS = 2, 15
_SHORTFALL_S = 0.05  # Two seconds at 29.97 frames a second may be 59 frames.
_OVERRUN_S = 0.15  # Lossy codecs pad audio to whole frames, and H3's own 15 s are 362 frames.
_MIN_FPS, _MAX_FPS = 23.976, 60
_FPS_TOLERANCE = 1.02  # A camera's clock drifts, and containers round the rate.


@dataclass(frozen=True, slots=True)
class ProbedFile:
    """An attachment and what probing found in it."""

    attachment: Attachment
    info: MediaInfo


async def probe_files(decoder: MediaDecoder, attachments: Sequence[Attachment], limits: Limits) -> list[ProbedFile]:
    """Probe the files without decoding them, and reject the first that breaks a limit."""
    if len(attachments) > _MAX_FILES:
        with _errors_for(attachments[_MAX_FILES]):
            raise _limit_error(f"the request has {len(attachments)} references, and the limit is {_MAX_FILES}")
    files: list[ProbedFile] = []
    for attachment in attachments:
        with _errors_for(attachment):
            info = await _probe(decoder, attachment, limits)
            files.append(ProbedFile(attachment, info))
            durations = [file.info.seconds for file in files if file.info.kind == info.kind]
            if len(durations) > (limit := MAX_COUNT[info.kind]):
                raise _limit_error(f"it is {info.kind} reference number {len(durations)}, and the limit is {limit}")
            if info.kind != "image":
                _check_durations(info.kind, durations)
    return files


@dataclass(frozen=True, slots=True)
class ReferenceLoader:
    """Decodes one request's files. With two decoder processes, audio is decoded while images and video are."""

    decoder: MediaDecoder
    limits: Limits
    canvas: CanvasConfig
    frames: int  # of the output; references are cut to its length

    async def load_keyframes(self, files: Sequence[tuple[Anchor, ProbedFile]], size: Size) -> list[Keyframe]:
        """The first image is stretched to `size`, and a second one is cropped to it."""
        return [
            Keyframe(anchor, await self._load_image(file, size, crop=index > 0))
            for index, (anchor, file) in enumerate(files)
        ]

    async def load_references(self, files: Sequence[ProbedFile], *, overlap: bool = True) -> list[H3Reference]:
        if overlap:
            try:
                async with asyncio.TaskGroup() as group:  # A failure in one task cancels the other.
                    frames_task = group.create_task(self._load_all_frames(files))
                    audio_task = group.create_task(self._load_all_audio(files))
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
            frames, audio = frames_task.result(), audio_task.result()
        else:
            frames, audio = await self._load_all_frames(files), await self._load_all_audio(files)
        return [H3Reference(file.info.kind, *media) for file, *media in zip(files, frames, audio, strict=True)]

    async def _load_all_frames(self, files: Sequence[ProbedFile]) -> list[Tensor | None]:
        frames: list[Tensor | None] = []
        for file in files:
            if file.info.kind == "image":
                image = await self._load_image(file, self.canvas.image_size(file.info.width, file.info.height))
                frames.append(image[None])
            else:
                frames.append(await self._load_video(file) if file.info.kind == "video" else None)
        return frames

    async def _load_all_audio(self, files: Sequence[ProbedFile]) -> list[Tensor | None]:
        audio: list[Tensor | None] = []
        durations: list[float] = []
        for file in files:
            if file.info.kind == "audio":
                audio.append(await self._load_recording(file, durations))
            else:
                audio.append(await self._load_soundtrack(file) if file.info.has_audio else None)
        return audio

    async def _load_image(self, file: ProbedFile, size: Size, crop: bool = False) -> Tensor:
        job = DecodeResizedImage(os.fsencode(file.attachment.path), size, crop, self._max_pixels)
        with _errors_for(file.attachment):
            return torch.from_numpy(await self.decoder.resized_image(job))

    async def _load_video(self, file: ProbedFile) -> Tensor:
        attachment, info = file.attachment, file.info
        job = DecodeClip(
            os.fsencode(attachment.path),
            attachment.start_s,
            FPS,
            frames=min(info.frames, self.frames),
            size=self.canvas.video_size(info.width, info.height),
            ratio=info.width / info.height,
            max_seconds=attachment.start_s + _MAX_SECONDS + _OVERRUN_S,
            max_pixels=self._max_pixels,
            max_side=_MAX_SIDE,
        )
        with _errors_for(attachment):
            return torch.from_numpy(await self.decoder.clip(job))

    async def _load_soundtrack(self, file: ProbedFile) -> Tensor | None:
        attachment, info = file.attachment, file.info
        samples = min(self._max_samples, round((info.seconds + _OVERRUN_S) * SAMPLE_RATE))
        job = DecodeStereo(os.fsencode(attachment.path), attachment.start_s, samples, SAMPLE_RATE, info.origin_s)
        with _errors_for(attachment, "its soundtrack cannot be used: "):
            audio = await self.decoder.stereo(job)
        return torch.from_numpy(audio) if audio.any() else None  # Editors mute a clip by writing a track of zeros.

    async def _load_recording(self, file: ProbedFile, durations: list[float]) -> Tensor:
        """Packets can misstate their length, so decode past the limit, and append the real length to `durations`."""
        attachment, samples = file.attachment, (_MAX_SECONDS + 1) * SAMPLE_RATE
        job = DecodeStereo(os.fsencode(attachment.path), attachment.start_s, samples, SAMPLE_RATE)
        with _errors_for(attachment):
            audio = await self.decoder.stereo(job)
            if audio.shape[1] == samples:
                raise _limit_error(f"the audio lasts longer than the limit of {_MAX_SECONDS} s")
            durations.append(audio.shape[1] / SAMPLE_RATE)
            _check_durations("audio", durations, attachment.start_s)
        return torch.from_numpy(audio[:, : self._max_samples].copy())

    @property
    def _max_samples(self) -> int:
        return int(self.frames / FPS * SAMPLE_RATE)

    @property
    def _max_pixels(self) -> int:
        return min(self.limits.max_image_pixels, _MAX_SIDE**2)


async def _probe(decoder: MediaDecoder, attachment: Attachment, limits: Limits) -> MediaInfo:
    start_s = attachment.start_s
    if not 0 <= start_s < math.inf:
        raise InvalidRequestError(f"the start time must be 0 or more seconds, and it is {start_s:g}")
    size = _file_size(attachment)
    _check_file_size(size, attachment.kind)
    max_seconds = limits.max_audio_seconds if attachment.kind == "audio" else limits.max_video_seconds
    job = ProbeFile(os.fsencode(attachment.path), attachment.kind, start_s, FPS, max_seconds, limits.max_image_pixels)
    info = await decoder.probe(job)
    _check_file_size(size, info.kind)
    if info.kind != "audio":
        _check_resolution(info)
    if info.kind == "image" and start_s:
        raise InvalidRequestError("an image has no start time")
    if info.kind != "image":
        _check_durations(info.kind, [info.seconds], start_s)
    # Phones and screen recorders lower the rate when little moves, so the minimum applies to the peak rate.
    too_slow, too_fast = info.peak_fps * _FPS_TOLERANCE < _MIN_FPS, info.mean_fps > _MAX_FPS * _FPS_TOLERANCE
    if info.kind == "video" and (too_slow or too_fast):
        rate = f"the video has {info.mean_fps:.4g} frames a second"
        raise _limit_error(f"{rate}, and it must have from {_MIN_FPS} to {_MAX_FPS}")
    return info


def _file_size(attachment: Attachment) -> int:
    try:
        size = attachment.path.stat().st_size
    except FileNotFoundError as error:
        raise InvalidRequestError(f"the file cannot be read: {error.strerror}", code="invalid_media") from None
    if not size:
        raise InvalidRequestError("the file is empty (0 bytes)", code="invalid_media")
    return size


def _check_file_size(size: int, kind: MediaKind | None) -> None:
    limit = _MAX_MIB[kind] if kind else max(_MAX_MIB.values())
    if size > limit * MIB:
        cause = f"the {kind or 'file'} has {size} bytes, and the limit is {limit} MiB"
        raise InvalidRequestError(cause, code="too_large")


def _check_resolution(info: MediaInfo) -> None:
    width, height = round(info.width), round(info.height)
    size = f"the {info.kind} is {width}x{height}"
    if min(width, height) < _MIN_SIDE or max(width, height) > _MAX_SIDE:
        raise _limit_error(f"{size}, and each side must be from {_MIN_SIDE} to {_MAX_SIDE} pixels")
    if not _MIN_RATIO <= width / height <= MAX_RATIO:
        raise _limit_error(f"{size}, and its width must be from {_MIN_RATIO} to {MAX_RATIO} times its height")


def _check_durations(kind: MediaKind, durations: Sequence[float], start_s: float = 0.0) -> None:
    """Check the last duration, and the total of all of this kind so far."""
    if not _MIN_SECONDS - _SHORTFALL_S <= durations[-1] <= _MAX_SECONDS + _OVERRUN_S:
        since = f" from its start time of {start_s:g} s" if start_s else ""
        lasts = f"the {kind} lasts {max(0, round(durations[-1], 2)):g} s{since}"
        raise _limit_error(f"{lasts}, and it must last from {_MIN_SECONDS} to {_MAX_SECONDS} s")
    if sum(durations) > _MAX_SECONDS + _OVERRUN_S * len(durations):
        total = f"with it the {kind} references last {round(sum(durations), 2):g} s"
        raise _limit_error(f"{total}, and the limit is {_MAX_SECONDS} s in all")


@contextmanager
def _errors_for(attachment: Attachment, prefix: str = "") -> Iterator[None]:
    """Attribute an `InvalidRequestError` to the attachment's request parameter."""
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(prefix + error.cause, attachment.param, error.code) from None


def _limit_error(cause: str) -> InvalidRequestError:
    return InvalidRequestError(cause, code="limit_exceeded")
