"""The front end's side of a duplex session: its prefix, and the thinker's input for each second."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from omnirt.errors import InvalidRequestError
from omnirt.models.minicpm_o.config import Token
from omnirt.models.minicpm_o.mel import UNIT_AUDIO_TOKENS, StreamingMel
from omnirt.models.minicpm_o.payloads import DuplexLimits, ThinkerInput
from omnirt.models.minicpm_o.thinker.processor import concat_inputs
from omnirt.models.minicpm_o.thinker.spec import ThinkerSpec
from omnirt.protocol.inputs import AudioInput, DuplexConfig, DuplexProcessor, ImageInput
from omnirt.protocol.payload import to_payload
from omnirt.protocol.stage import Append, MultiModalItem, StageRequest, TokenInputs

THINKER_SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}
_DEFAULT_INSTRUCTIONS = "Streaming Omni Conversation."
_DEFAULT_WINDOW = 4000  # tokens, as in the reference code


class MiniCpmDuplex(DuplexProcessor):
    """Turns each second of a session's audio and video into one unit."""

    unit_s = 1.0

    def __init__(
        self,
        thinker: ThinkerSpec,
        config: DuplexConfig,
        voice: NDArray[np.float32] | None,
        stage_requests: Sequence[StageRequest],
    ) -> None:
        """`voice` is at the thinker's sample rate, and the first of `stage_requests` is the thinker's."""
        self._processor, self._mel = thinker.processor, StreamingMel(thinker.config.audio_config.num_mel_bins)
        prefix = self._processor.duplex_prefix(config.instructions or _DEFAULT_INSTRUCTIONS, voice)
        length, window = len(prefix.token_ids), config.window
        if window == "auto":
            window = min(max(_DEFAULT_WINDOW, 2 * length), config.context)
        limit = (window or config.context) // 2
        if length > limit:
            cause = f"they and the voice take {length} tokens, and a session has room for {limit}; shorten them"
            raise InvalidRequestError(cause, "instructions", "context_length_exceeded")
        limits = DuplexLimits(config.context, config.listen_units, window)
        start = Append(prefix, to_payload(ThinkerInput(session=limits)))
        self.stage_requests = [replace(stage_requests[0], updates=[start]), *stage_requests[1:]]

    def make_unit(self, audio: AudioInput, images: Sequence[ImageInput]) -> Append:
        frames = [self._processor.frame(image.pixels) for image in images]
        mel = MultiModalItem(self._mel.push(audio.samples), length=UNIT_AUDIO_TOKENS)
        inputs = concat_inputs([Token.UNIT], *frames, TokenInputs([Token.PLACEHOLDER] * UNIT_AUDIO_TOKENS, [mel]))
        return Append(inputs, to_payload(ThinkerInput()))

    def interrupt(self) -> Append:
        return Append(payload=to_payload(ThinkerInput(interrupted=True)), interrupts=True)
