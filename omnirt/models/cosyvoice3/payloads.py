"""The data that goes into CosyVoice3's stages and between them."""

from msgspec import Struct
from torch import Tensor

from omnirt.models.common.token2wav.voices import VoiceFeatures


class TalkerInput(Struct, frozen=True):
    """The talker's input: one piece of text, which it speaks independently of the others."""

    text: str = ""
    voice: str = ""  # the key of a recording that the request has prepared
    prompt: list[int] = []
    continues: bool = False  # the prompt ends with the recording's transcript, so its speech tokens come first
    text_end: int | None = None


class SentenceOptions(Struct, frozen=True):
    """The options of the input processor that feeds the talker from a chat model."""

    template: TalkerInput  # every piece, but for its text
    normalize: bool


class PieceStart(VoiceFeatures, frozen=True):
    """The talker's metadata before the speech tokens of each piece: the voice to say them in."""

    text_end: int | None = None


class TokenChunk(Struct, frozen=True):
    """The vocoder's input: a piece's speech tokens so far."""

    voice: VoiceFeatures | None = None
    tokens: Tensor | None = None  # [tokens] int64, from the start of the piece
    count: int = 0  # how many of them to speak. The rest are look-ahead; without any, the piece ends here.
    text_end: int | None = None
