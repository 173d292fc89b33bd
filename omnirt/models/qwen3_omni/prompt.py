"""Lays a chat's media out as rows with their M-RoPE positions, for the thinker and for the talker."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b
from itertools import pairwise
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from omnirt.models.common.multimodal import VideoInput
from omnirt.models.qwen3_omni.features import Features
from omnirt.protocol.inputs import AudioInput, ImageInput
from omnirt.protocol.stage import MultiModalItem, TokenInputs

_ROWS_PER_FRAME = 1 / 8  # of the log-mel, after three strided convolutions


@dataclass(frozen=True, slots=True)
class Run:
    """Rows that one call of an encoder gives."""

    token: int
    media: MultiModalItem
    positions: Tensor  # [3, rows] float32: time, height and width, from the start of its block


Block = list[Run]
"""One sound, picture or video."""


class Blocks:
    """The encoders attend within a window of sound or a pair of frames, so each of those is encoded on its own."""

    def __init__(self, thinker_config: Any, features: Features) -> None:
        self._config, self._features = thinker_config, features
        self._chunk: int = 2 * thinker_config.audio_config.n_window
        self._window: int = thinker_config.audio_config.n_window_infer // self._chunk * self._chunk

    def sound_rows(self, frames: int) -> int:
        chunks, rest = divmod(frames, self._chunk)
        return chunks * math.ceil(self._chunk * _ROWS_PER_FRAME) + math.ceil(rest * _ROWS_PER_FRAME)

    def of(self, part: AudioInput | ImageInput | VideoInput) -> Block:
        if isinstance(part, AudioInput):
            return self._sound(part, ())
        if isinstance(part, ImageInput):
            data, key = self._features.picture(part.pixels, part.detailed)
            return [self._grid(self._config.image_token_id, data[None], key, 0.0)]
        runs = self._video(part.frames)
        if part.sound is None:
            return runs
        # In the order of time, and a pair of frames before the sound that starts with it.
        runs += self._sound(part.sound, [math.ceil(run.positions[0, 0]) for run in runs])
        return sorted(runs, key=lambda run: float(run.positions[0, 0]))

    def _sound(self, sound: AudioInput, cuts: Sequence[int]) -> Block:
        mel, key = self._features.mel(sound.samples)
        runs = []
        for frame in range(0, mel.shape[1], self._window):
            window = mel[:, frame : frame + self._window]
            start, end = self.sound_rows(frame), self.sound_rows(frame + window.shape[1])
            for first, last in pairwise(sorted({start, end, *(cut for cut in cuts if start < cut < end)})):
                about = {"skip": first - start, "chunk": min(self._chunk, mel.shape[1])}
                media = MultiModalItem(window, key + first.to_bytes(8), length=last - first, metadata=about)
                runs.append(Run(self._config.audio_token_id, media, _in_line(first, last)))
        return runs

    def _video(self, frames: Sequence[ImageInput]) -> Block:
        depth, runs = self._config.vision_config.temporal_patch_size, []
        starts, last = range(0, len(frames), depth), len(frames) - 1
        for first in starts:
            group = [self._features.frame(frames[min(first + n, last)].pixels, len(starts)) for n in range(depth)]
            time = (frames[first].time or 0.0) * self._config.position_id_per_seconds
            data, key = torch.stack([each.data for each in group]), b"".join(each.key for each in group)
            runs.append(self._grid(self._config.video_token_id, data, key + array("d", [time]).tobytes(), time))
        return runs

    def _grid(self, token: int, pixels: Tensor, key: bytes, time: float) -> Run:
        height, width = (size // self._features.cell for size in pixels.shape[1:3])
        cells = torch.arange(height * width)
        positions = torch.stack([torch.full((len(cells),), time), cells // width, cells % width])
        return Run(token, MultiModalItem(pixels, key, length=len(cells)), positions)


def lay_out(pieces: Sequence[list[int] | Block]) -> TokenInputs:
    """Each media item gets its `positions`. Whatever follows goes on from the largest position so far."""
    token_ids: list[int] = []
    media: list[MultiModalItem] = []
    free = 0.0
    for piece in pieces:
        start = free
        for each in piece:
            if isinstance(each, Run):
                positions = each.positions + start
                about = each.media.metadata | {"positions": positions}
                media.append(replace(each.media, offset=len(token_ids), metadata=about))
                token_ids += [each.token] * each.media.length
                free = max(free, float(positions.max()) + 1)
            else:
                token_ids.append(each)
                free += 1
    return TokenInputs(token_ids, media)


def for_the_talker(pieces: Sequence[list[int] | Block], turn_start: int, user: int) -> tuple[TokenInputs, TokenInputs]:
    """The thinker's prompt with the user's media tapped, and the talker's: the user's turns alone.

    The talker's media have no data yet. Their keys cover all that the thinker had read by then.
    """
    kept: list[list[int] | Block] = []
    marked: list[list[int] | Block] = []
    read, in_users_turn = blake2b(digest_size=20), False
    for piece in pieces:
        tokens = [each for each in piece if isinstance(each, int)]
        read.update(array("q", tokens))
        heard = []
        for token, following in pairwise([*tokens, -1]):
            in_users_turn = following == user if token == turn_start else in_users_turn
            heard += [token] if in_users_turn else []
        runs = [each for each in piece if isinstance(each, Run)]
        blanks, rows, mixed = [], 0, len({run.token for run in runs}) > 1
        for run in runs:
            read.update(run.media.key or b"")
            # As in transformers, the talker numbers the rows of a video with sound one after another.
            positions = _in_line(rows, rows + run.media.length) if mixed else run.positions
            blanks.append(
                Run(run.token, MultiModalItem(torch.empty(0), read.digest(), length=run.media.length), positions)
            )
            rows += run.media.length
        marked.append(
            [Run(r.token, replace(r.media, export_hidden=in_users_turn), r.positions) for r in runs] or tokens
        )
        kept.append(blanks if runs and in_users_turn else heard)
    return lay_out(marked), lay_out(kept)


def _in_line(first: int, end: int) -> Tensor:
    return torch.arange(first, end).float().expand(3, -1)
