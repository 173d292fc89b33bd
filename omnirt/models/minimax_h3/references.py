"""Decodes keyframes and references, each once, to what diffusers' preparation would make of them."""

import asyncio
import os
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from omnirt.config.schema import Limits
from omnirt.errors import InvalidRequestError
from omnirt.media.decoder import MediaDecoder
from omnirt.media.protocol import FootageJob, Size, StereoJob, StillJob
from omnirt.models.minimax_h3.inputs import FPS, SAMPLE_RATE, Anchor, Keyframe, Reference
from omnirt.models.minimax_h3.references_limits import SECONDS, SIDES, SLACK_S, Source, check_length, naming
from omnirt.models.minimax_h3.request_sizes import Canvas


@dataclass(frozen=True, slots=True)
class Preparation:
    """Of one request's files. Given a decoder of two children, the sound has one of its own."""

    decoder: MediaDecoder
    limits: Limits
    canvas: Canvas
    frames: int  # of the video to be made, to whose length references are cut

    async def keyframes(self, anchored: Sequence[tuple[Anchor, Source]], size: Size) -> list[Keyframe]:
        """The first is stretched to `size`, and a second is cropped to it."""
        return [
            Keyframe(anchor, await self._still(source, size, crop=index > 0))
            for index, (anchor, source) in enumerate(anchored)
        ]

    async def references(self, sources: Sequence[Source], *, overlap: bool = True) -> list[Reference]:
        if overlap:
            try:
                async with asyncio.TaskGroup() as group:  # A failure in one lane cancels the other.
                    seeing = group.create_task(self._pictures(sources))
                    hearing = group.create_task(self._sounds(sources))
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
            pictures, sounds = seeing.result(), hearing.result()
        else:
            pictures, sounds = await self._pictures(sources), await self._sounds(sources)
        return [Reference(source.found.kind, *media) for source, *media in zip(sources, pictures, sounds, strict=True)]

    async def _pictures(self, sources: Sequence[Source]) -> list[Tensor | None]:
        pictures: list[Tensor | None] = []
        for source in sources:
            found = source.found
            if found.kind == "image":
                pictures.append((await self._still(source, self.canvas.image_size(found.width, found.height)))[None])
            else:
                pictures.append(await self._footage(source) if found.kind == "video" else None)
        return pictures

    async def _sounds(self, sources: Sequence[Source]) -> list[Tensor | None]:
        sounds: list[Tensor | None] = []
        lengths: list[float] = []
        for source in sources:
            if source.found.kind == "audio":
                sounds.append(await self._recording(source, lengths))
            else:
                sounds.append(await self._soundtrack(source) if source.found.has_sound else None)
        return sounds

    async def _still(self, source: Source, size: Size, crop: bool = False) -> Tensor:
        job = StillJob(os.fsencode(source.attachment.path), size, crop, self._max_pixels)
        with naming(source.attachment):
            return torch.from_numpy(await self.decoder.still(job))

    async def _footage(self, source: Source) -> Tensor:
        attachment, found = source.attachment, source.found
        job = FootageJob(
            os.fsencode(attachment.path),
            attachment.start_s,
            FPS,
            frames=min(found.frames, self.frames),
            size=self.canvas.video_size(found.width, found.height),
            ratio=found.width / found.height,
            max_seconds=attachment.start_s + SECONDS[1] + SLACK_S,
            max_pixels=self._max_pixels,
            max_side=SIDES[1],
        )
        with naming(attachment):
            return torch.from_numpy(await self.decoder.footage(job))

    async def _soundtrack(self, source: Source) -> Tensor | None:
        attachment, found = source.attachment, source.found
        samples = min(self._samples, round((found.seconds + SLACK_S) * SAMPLE_RATE))
        job = StereoJob(os.fsencode(attachment.path), attachment.start_s, samples, SAMPLE_RATE, found.origin_s)
        with naming(attachment, "its soundtrack cannot be used: "):
            sound = await self.decoder.stereo(job)
        return torch.from_numpy(sound) if sound.any() else None  # Editors mute a clip by writing a track of zeros.

    async def _recording(self, source: Source, lengths: list[float]) -> Tensor:
        """Packets may misstate their length, so it is decoded to past the limit and measured again."""
        attachment, samples = source.attachment, (SECONDS[1] + 1) * SAMPLE_RATE
        job = StereoJob(os.fsencode(attachment.path), attachment.start_s, samples, SAMPLE_RATE)
        with naming(attachment):
            sound = await self.decoder.stereo(job)
            if sound.shape[1] == samples:
                cause = f"the audio lasts longer than the limit of {SECONDS[1]} s"
                raise InvalidRequestError(cause, code="limit_exceeded")
            lengths.append(sound.shape[1] / SAMPLE_RATE)
            check_length("audio", lengths, attachment.start_s)
        return torch.from_numpy(sound[:, : self._samples].copy())

    @property
    def _samples(self) -> int:
        return int(self.frames / FPS * SAMPLE_RATE)

    @property
    def _max_pixels(self) -> int:
        return min(self.limits.max_image_pixels, SIDES[1] ** 2)
