"""A call with MiniCPM-o, as the front end holds it: its prefix, and a unit for each second."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from omnirt.errors import InvalidRequestError
from omnirt.models.minicpm_o.config import Token
from omnirt.models.minicpm_o.mel import UNIT_ROWS, StreamingMel
from omnirt.models.minicpm_o.prompt import joined
from omnirt.models.minicpm_o.thinker_spec import ThinkerSpec
from omnirt.pipelines.base import DuplexProcessor
from omnirt.protocol.inputs import AudioInput, DuplexConfig, ImageInput
from omnirt.protocol.stage import Append, MultiModalItem, StageRequest, TokenInputs

THINKER_SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}
_INSTRUCTIONS = "Streaming Omni Conversation."
_WINDOW = 4000  # tokens; the makers'


class MiniCpmDuplex(DuplexProcessor):
    unit_s = 1.0

    def __init__(
        self,
        thinker: ThinkerSpec,
        opening: DuplexConfig,
        voice: NDArray[np.float32] | None,
        stage_requests: Sequence[StageRequest],
    ) -> None:
        """`voice` is at the thinker's rate, and the first of `stage_requests` is the thinker's."""
        self._processor, self._mel = thinker.processor, StreamingMel(thinker.config.audio_config.num_mel_bins)
        prefix = joined(*self._processor.duplex_prefix(opening.instructions or _INSTRUCTIONS, voice))
        length, window = len(prefix.token_ids), opening.window
        if window == "auto":
            window = min(max(_WINDOW, 2 * length), opening.context)
        if length > (most := (window or opening.context) // 2):
            cause = f"they and the voice take {length} tokens, and a call has room for {most}; shorten them"
            raise InvalidRequestError(cause, "instructions", "context_length_exceeded")
        terms = {"context": opening.context, "listens": opening.listens, "window": window}
        self.stage_requests = [
            replace(stage_requests[0], updates=[Append(prefix, {"call": terms})]),
            *stage_requests[1:],
        ]

    def unit(self, sound: AudioInput, pictures: Sequence[ImageInput]) -> Append:
        frames = [self._processor.frame(picture.pixels) for picture in pictures]
        heard = TokenInputs([Token.SLOT] * UNIT_ROWS, [MultiModalItem(self._mel.push(sound.samples), length=UNIT_ROWS)])
        return Append(joined([Token.UNIT], *frames, heard), {"interrupted": False})

    def interrupt(self) -> Append:
        return Append(payload={"interrupted": True}, interrupts=True)
