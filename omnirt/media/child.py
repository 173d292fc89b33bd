"""The program that a decoder child runs: one job at a time, over the socket that is its standard input."""

import contextlib
import os
import socket
import sys
import threading
import time
import warnings
from pathlib import Path

import msgspec
import numpy as np
import pillow_heif
from numpy.typing import NDArray

from omnirt.errors import InvalidRequestError
from omnirt.media.audio import decode_audio, least_seconds
from omnirt.media.clip import decode_footage
from omnirt.media.image import decode_image, decode_still
from omnirt.media.probe import probe
from omnirt.media.protocol import (
    LENGTHS,
    AudioJob,
    Decoded,
    FileJob,
    FootageJob,
    ImageJob,
    Job,
    LengthJob,
    Piece,
    ProbeJob,
    Refused,
    Reply,
    StereoJob,
    StillJob,
    pack_header,
)
from omnirt.media.stereo import decode_stereo
from omnirt.media.video import decode_video

_JOBS: msgspec.msgpack.Decoder[Job] = msgspec.msgpack.Decoder(Job)


def _run(channel: socket.socket, job: Job, data: bytes) -> tuple[Reply, list[NDArray[np.generic]]]:
    try:
        if isinstance(job, FileJob):
            try:
                data = Path(os.fsdecode(job.path)).read_bytes()
            except OSError as error:
                return Refused(error.strerror or str(error), "io_error"), []
        if isinstance(job, ProbeJob):
            return probe(data, job), []
        if isinstance(job, StillJob):
            pixels = decode_still(data, job)
            return Decoded(pixels.shape), [pixels]
        if isinstance(job, FootageJob):
            for frame in decode_footage(data, job):
                _send(channel, Piece(), [frame])
            return Decoded((0,)), []
        if isinstance(job, StereoJob):
            samples = decode_stereo(data, job)
            return Decoded(samples.shape), [samples] if samples.size else []
        if isinstance(job, AudioJob):
            samples = decode_audio(_recording(job, data), job)
            return Decoded(samples.shape), [samples]
        if isinstance(job, LengthJob):
            return Decoded((0,), duration=least_seconds(_recording(job, data), job.max_seconds)), []
        if isinstance(job, ImageJob):
            pixels = decode_image(data, job)
            return Decoded(pixels.shape), [pixels]
        video = decode_video(data, job)
        return Decoded((len(video.frames), *video.frames[0].shape), video.times, video.duration), [*video.frames]
    except InvalidRequestError as error:
        return Refused(error.cause, error.code), []
    except Exception as error:  # The libraries raise nearly every type of error on a damaged file.
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        size = f" ({len(data)} bytes)" if data else ""
        return Refused(f"the file{size} could not be decoded: {cause}", "invalid_media"), []


def _recording(job: AudioJob | LengthJob, data: bytes) -> bytes | Path:
    return Path(os.fsdecode(job.path)) if job.path else data


def _send(channel: socket.socket, reply: Reply | Piece, arrays: list[NDArray[np.generic]]) -> None:
    channel.sendall(pack_header(reply, sum(array.nbytes for array in arrays)))
    for array in arrays:
        channel.sendall(np.ascontiguousarray(array).data)


def _exit_with(parent: int) -> None:
    # PR_SET_PDEATHSIG would fire when the thread that started this process ends, and exists only on Linux.
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(0)


def main() -> None:
    threading.Thread(target=_exit_with, args=(int(sys.argv[1]),), daemon=True).start()
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # Short of memory, lose a decoder and not a model.
    warnings.simplefilter("ignore")  # Remarks on a caller's file do not belong in the server's log.
    pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
    with contextlib.suppress(ConnectionError), socket.socket(fileno=0) as channel, channel.makefile("rb") as reader:
        channel.sendall(b"\0")
        while lengths := reader.read(LENGTHS.size):
            header_size, body_size = LENGTHS.unpack(lengths)
            _send(channel, *_run(channel, _JOBS.decode(reader.read(header_size)), reader.read(body_size)))


if __name__ == "__main__":
    main()
