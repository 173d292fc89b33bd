"""Cuts the talker's speech tokens into chunks for the flow."""

from collections.abc import Sequence

import msgspec
import torch
from torch import Tensor

from omnirt.errors import EngineError
from omnirt.models.cosyvoice3.config import FlowConfig
from omnirt.models.cosyvoice3.flow import MOST_FRAMES, Conditioning
from omnirt.protocol.stage import Frames, OutputItem, Payload, ReplacePrompt, Snapshot, StageMetadata, Update
from omnirt.runner.input_processor import StageInputProcessor

MOST_BLOCKS = 4  # of new tokens in a chunk

_SILENCE = frozenset((1, 2, 28, 29, 55, 248, 494, 2241, 2242, 2322, 2323))
_LONGEST_SILENCE = 5


class _Piece:
    def __init__(self, voice: Conditioning, text_end: int | None) -> None:
        self.voice, self.text_end = voice, text_end
        self.tokens: list[int] = []
        self.sent = self.silence = 0

    def chunk(self, last: bool) -> Snapshot:
        count, text_end = (len(self.tokens), self.text_end) if last else (self.sent, None)
        return Snapshot(
            {"voice": self.voice, "tokens": torch.tensor(self.tokens), "count": count, "text_end": text_end}
        )


class TokenEdge(StageInputProcessor):
    """A `StageMetadata` begins a piece of text, `Frames` bring its tokens, and the end of the answer ends it.

    Chunks end where the flow's blocks do, counted from the start of the reference; elsewhere their frames would change
    with later tokens. They double in size, for an early first sound and then few reruns.
    """

    def __init__(self, config: FlowConfig) -> None:
        self._config = config
        self._block = config.decoder.estimator.static_chunk_size // config.token_mel_ratio
        self._blocks = 1
        self._piece: _Piece | None = None

    def push(self, items: Sequence[OutputItem]) -> list[Update]:
        updates: list[Update] = []
        for item in items:
            if isinstance(item, StageMetadata):
                updates += self.end()
                self._piece = _Piece(self._conditioning(item.payload), item.payload.get("text_end"))
            elif isinstance(item, Frames):
                if self._piece is None:
                    raise EngineError("speech tokens came without the voice to say them in")
                _require("speech tokens", item.data, torch.int64, item.data.numel())
                for token in item.data.tolist():
                    updates += self._take(self._piece, token)
        return updates

    def end(self) -> list[Update]:
        piece, self._piece = self._piece, None
        return [piece.chunk(last=True)] if piece and piece.tokens else []

    def reset(self) -> list[Update]:
        self._piece, self._blocks = None, 1
        return [ReplacePrompt()]

    def _take(self, piece: _Piece, token: int) -> list[Update]:
        config, reference = self._config, len(piece.voice.tokens)
        self._require_known(token)
        piece.silence = piece.silence + 1 if token in _SILENCE else 0
        if piece.silence > _LONGEST_SILENCE:
            return []
        piece.tokens.append(token)
        if reference + len(piece.tokens) > (most := MOST_FRAMES // config.token_mel_ratio):
            raise EngineError(f"a reference and one piece of speech together may have at most {most} speech tokens")
        cut = piece.sent + self._blocks * self._block + -(reference + piece.sent) % self._block
        if len(piece.tokens) < cut + config.pre_lookahead_layer.pre_lookahead_len:
            return []
        piece.sent, self._blocks = cut, min(2 * self._blocks, MOST_BLOCKS)
        return [piece.chunk(last=False)]

    def _conditioning(self, payload: Payload) -> Conditioning:
        try:
            voice = msgspec.convert(payload, Conditioning)
        except msgspec.ValidationError as error:
            raise EngineError(f"the voice's conditioning is incomplete or wrong: {error}") from error
        config, count = self._config, voice.tokens.numel()
        _require("the reference's tokens", voice.tokens, torch.int64, count)
        _require("the reference's mel", voice.mel, torch.float32, count * config.token_mel_ratio, config.output_size)
        _require("the speaker vector", voice.speaker, torch.float32, config.spk_embed_dim)
        for token in voice.tokens.tolist():
            self._require_known(token)
        return voice

    def _require_known(self, token: int) -> None:
        """On a device, an index out of range would end the process, and with it every request."""
        if not 0 <= token < self._config.vocab_size:
            raise EngineError(f"{token} is no speech token; those go from 0 to {self._config.vocab_size - 1}")


def _require(what: str, tensor: Tensor, dtype: torch.dtype, *shape: int) -> None:
    if (tensor.dtype, tensor.shape) != (dtype, shape):
        raise EngineError(f"{what} must be {dtype} {list(shape)}, not {tensor.dtype} {list(tensor.shape)}")
    if dtype.is_floating_point and not tensor.isfinite().all():
        raise EngineError(f"{what} must be finite")
