"""Pictures and sounds as rows of a prompt, with the marks that stand around them."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from omnirt.models.common.multimodal import FeatureCache, content_key
from omnirt.models.minicpm_o import slicing
from omnirt.models.minicpm_o.config import Config, Token
from omnirt.models.minicpm_o.mel import FRAMES_PER_ROW, HOP, PIECE, clip_mel, clip_rows
from omnirt.protocol.stage import MultiModalItem, TokenInputs
from omnirt.text.prompt_tokenizer import PromptTokenizer

_PIECE_ROWS = clip_rows(PIECE)


def joined(*parts: TokenInputs | Sequence[int]) -> TokenInputs:
    token_ids: list[int] = []
    media: list[MultiModalItem] = []
    for part in parts:
        rows = part if isinstance(part, TokenInputs) else TokenInputs(list(part))
        media += [replace(item, offset=len(token_ids) + item.offset) for item in rows.media]
        token_ids += rows.token_ids
    return TokenInputs(token_ids, media)


class Processor:
    """A live session renders its history often, so features are kept for as long as their source lives."""

    def __init__(self, config: Config, settings: slicing.Preprocessing, tokenizer: PromptTokenizer) -> None:
        self._config, self._settings, self._tokenizer = config, settings, tokenizer
        self._once = FeatureCache().once

    def frame(self, pixels: NDArray[np.uint8]) -> TokenInputs:
        """A frame of a video or of a call: the overview alone."""
        return self._once("frame", [pixels], lambda: self._seen(Token.IMAGE, slicing.overview(pixels, self._settings)))

    def picture(self, pixels: NDArray[np.uint8], number: int) -> TokenInputs:
        digits = self._tokenizer.encode([str(number)])
        name = [Token.IMAGE_ID, *digits, Token.END_IMAGE_ID] if self._settings.use_image_id else []
        return joined(name, self.frame(pixels), self._once("slices", [pixels], lambda: self._slices(pixels)))

    def sounds(self, clips: Sequence[NDArray[np.float32]]) -> list[TokenInputs]:
        """The clips of one message. They are heard as one, and each gets its share of the rows."""
        bounds = np.cumsum([0, *(clip_rows(len(clip)) for clip in clips)]).tolist()
        pieces = self._once("mel", clips, lambda: self._pieces(clips, bounds[-1])) if bounds[-1] else []
        return [joined([Token.AUDIO_START], *self._heard(pieces, *run), [Token.AUDIO_END]) for run in pairwise(bounds)]

    def duplex_prefix(self, instructions: str, voice: NDArray[np.float32] | None) -> tuple[TokenInputs, TokenInputs]:
        """What stands before a call's first unit, in two parts: a window may put earlier words between them."""
        opening = self._tokenizer.format("<|im_start|>system\n{}", instructions)
        if voice is None:
            return TokenInputs(self._tokenizer.encode(opening)), TokenInputs([Token.IM_END])
        whole = joined(self._tokenizer.encode([*opening, "\n"]), *self.sounds([voice]))
        return TokenInputs(whole.token_ids[:-1], whole.media), TokenInputs([Token.AUDIO_END, Token.IM_END])

    def _slices(self, pixels: NDArray[np.uint8]) -> TokenInputs:
        parts: list[TokenInputs | list[int]] = []
        for row in slicing.slices(pixels, self._settings):
            parts += [self._tokenizer.encode(["\n"]) if parts else [], *(self._seen(Token.SLICE, each) for each in row)]
        return joined(*parts)

    def _seen(self, mark: int, pixels: Tensor) -> TokenInputs:
        rows = self._config.query_num
        return TokenInputs(
            [mark, *[Token.SLOT] * rows, mark + 1], [MultiModalItem(pixels, content_key(pixels), 1, rows)]
        )

    def _pieces(self, clips: Sequence[NDArray[np.float32]], rows: int) -> list[tuple[Tensor, bytes]]:
        samples = np.concatenate(clips)
        if clip_rows(len(samples)) < rows:  # Each clip's frames are rounded up.
            samples = np.pad(samples, (0, rows * FRAMES_PER_ROW * HOP - len(samples)))
        bins = self._config.audio_config.num_mel_bins
        mels = [clip_mel(samples[at : at + PIECE], bins) for at in range(0, len(samples), PIECE)]
        return [(mel, content_key(mel)) for mel in mels]

    def _heard(self, pieces: Sequence[tuple[Tensor, bytes]], first: int, end: int) -> list[TokenInputs]:
        """Those rows, as an item for each piece that they lie in. Only a piece's first item carries its features."""
        runs = []
        while first < end:
            index, skip = divmod(first, _PIECE_ROWS)
            (mel, key), rows = pieces[index], min(end - first, _PIECE_ROWS - skip)
            media = MultiModalItem(
                mel[:, :0] if skip else mel, key + skip.to_bytes(2), length=rows, metadata={"skip": skip}
            )
            runs.append(TokenInputs([Token.SLOT] * rows, [media]))
            first += rows
        return runs
