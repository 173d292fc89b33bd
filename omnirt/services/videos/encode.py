"""From a painter's events to an MP4."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, aclosing
from pathlib import Path

from omnirt.engine.outputs import Events
from omnirt.errors import EngineError
from omnirt.media.mp4 import Mp4Writer
from omnirt.protocol.diffusion import OutputSpec
from omnirt.protocol.outputs import Frames, Progress, Soundtrack
from omnirt.shielding import to_thread_shielded

_AT_ONCE = 8  # frames; a cancel waits for those that are being encoded


async def encode_video(
    events: Events,
    output_spec: OutputSpec,
    path: Path,
    writing: Callable[[], AbstractContextManager[None]],
    report: Callable[[int], Awaitable[None]] | None = None,
) -> None:
    """`writing` names the disk in its errors. `report` hears each new percentage, in which decoding is one step."""
    writer = Mp4Writer(path, output_spec.width, output_spec.height, output_spec.fps, output_spec.sample_rate)
    steps, percent = Progress(0, output_spec.steps), 0
    try:
        async with aclosing(events):
            async for item in events:
                if isinstance(item, Progress):
                    steps = item
                elif isinstance(item, Soundtrack):
                    await to_thread_shielded(writer.set_audio, item.samples.numpy())
                elif isinstance(item, Frames):
                    for frames in item.data.split(_AT_ONCE):
                        with writing():
                            await to_thread_shielded(writer.write, frames.numpy())
                now = min(99, int(100 * (steps.done + writer.frames / output_spec.frames) / (steps.total + 1)))
                if report and now > percent:
                    await report(percent := now)
        if writer.frames != output_spec.frames:
            raise EngineError(f"the model made {writer.frames} frames, and not {output_spec.frames}")
        with writing():
            await to_thread_shielded(writer.finish)
    finally:
        await to_thread_shielded(writer.close)
