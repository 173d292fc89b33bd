"""Cuts the talker's speech tokens into chunks for the flow."""

from collections.abc import Sequence

import msgspec
import torch
from torch import Tensor

from omnirt.errors import EngineError
from omnirt.models.common.token2wav.voices import VoiceFeatures
from omnirt.models.cosyvoice3.config import FlowConfig
from omnirt.models.cosyvoice3.payloads import PieceStart, TokenChunk
from omnirt.models.cosyvoice3.vocoder.flow import MAX_FRAMES
from omnirt.protocol.outputs import Frames, OutputItem, StageMetadata
from omnirt.protocol.payload import Payload, from_payload, to_payload
from omnirt.protocol.stage import ReplacePrompt, Snapshot, Update
from omnirt.runner.input_processor import StageInputProcessor

MAX_BLOCKS = 4  # of new tokens in a chunk

_SILENT_TOKENS = frozenset((1, 2, 28, 29, 55, 248, 494, 2241, 2242, 2322, 2323))
_MAX_SILENT_TOKENS = 5


class _PieceBuffer:
    def __init__(self, voice: VoiceFeatures, text_end: int | None) -> None:
        self.voice, self.text_end = voice, text_end
        self.tokens: list[int] = []
        self.sent = self.silent_run = 0

    def chunk(self, last: bool) -> Snapshot:
        count, text_end = (len(self.tokens), self.text_end) if last else (self.sent, None)
        return Snapshot(to_payload(TokenChunk(self.voice, torch.tensor(self.tokens), count, text_end)))


class VocoderInputProcessor(StageInputProcessor):
    """Buffers each piece: a `PieceStart` begins it, `Frames` bring its tokens, and the end of the answer ends it.

    Chunks end on the flow's attention blocks, counted from the start of the reference; elsewhere later tokens would
    change their frames. They double in size, so that the first audio comes early and the flow reruns few times.
    """

    def __init__(self, config: FlowConfig) -> None:
        self._config = config
        self._block_tokens = config.decoder.estimator.static_chunk_size // config.token_mel_ratio
        self._chunk_blocks = 1
        self._piece: _PieceBuffer | None = None

    def push(self, items: Sequence[OutputItem]) -> list[Update]:
        updates: list[Update] = []
        for item in items:
            if isinstance(item, StageMetadata):
                updates += self.end()
                self._piece = self._start_piece(item.payload)
            elif isinstance(item, Frames):
                if self._piece is None:
                    raise EngineError("speech tokens came without the voice to say them in")
                _check_tensor("speech tokens", item.data, torch.int64, item.data.numel())
                for token in item.data.tolist():
                    updates += self._add_token(self._piece, token)
        return updates

    def end(self) -> list[Update]:
        piece, self._piece = self._piece, None
        return [piece.chunk(last=True)] if piece and piece.tokens else []

    def reset(self) -> list[Update]:
        self._piece, self._chunk_blocks = None, 1
        return [ReplacePrompt()]

    def _add_token(self, piece: _PieceBuffer, token: int) -> list[Update]:
        config, reference = self._config, len(piece.voice.tokens)
        self._check_token(token)
        piece.silent_run = piece.silent_run + 1 if token in _SILENT_TOKENS else 0
        if piece.silent_run > _MAX_SILENT_TOKENS:
            return []
        piece.tokens.append(token)
        limit = MAX_FRAMES // config.token_mel_ratio
        if reference + len(piece.tokens) > limit:
            raise EngineError(f"a reference and one piece of speech together may have at most {limit} speech tokens")
        cut = piece.sent + self._chunk_blocks * self._block_tokens + -(reference + piece.sent) % self._block_tokens
        if len(piece.tokens) < cut + config.pre_lookahead_layer.pre_lookahead_len:
            return []
        piece.sent, self._chunk_blocks = cut, min(2 * self._chunk_blocks, MAX_BLOCKS)
        return [piece.chunk(last=False)]

    def _start_piece(self, payload: Payload) -> _PieceBuffer:
        try:
            start = from_payload(payload, PieceStart)
        except msgspec.ValidationError as error:
            raise EngineError(f"the voice's conditioning is incomplete or wrong: {error}") from error
        voice = VoiceFeatures(start.tokens, start.mel, start.speaker)
        config, count = self._config, voice.tokens.numel()
        _check_tensor("the reference's tokens", voice.tokens, torch.int64, count)
        _check_tensor(
            "the reference's mel", voice.mel, torch.float32, count * config.token_mel_ratio, config.output_size
        )
        _check_tensor("the speaker vector", voice.speaker, torch.float32, config.spk_embed_dim)
        for token in voice.tokens.tolist():
            self._check_token(token)
        return _PieceBuffer(voice, start.text_end)

    def _check_token(self, token: int) -> None:
        """On a device, an index out of range would end the process, and with it every request."""
        if not 0 <= token < self._config.vocab_size:
            raise EngineError(f"{token} is not a speech token; those go from 0 to {self._config.vocab_size - 1}")


def _check_tensor(what: str, tensor: Tensor, dtype: torch.dtype, *shape: int) -> None:
    if (tensor.dtype, tensor.shape) != (dtype, shape):
        raise EngineError(f"{what} must be {dtype} {list(shape)}, not {tensor.dtype} {list(tensor.shape)}")
    if dtype.is_floating_point and not tensor.isfinite().all():
        raise EngineError(f"{what} must be finite")
