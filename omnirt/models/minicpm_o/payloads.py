"""The data that goes into MiniCPM-o's stages and between them, in the order in which it flows."""

from msgspec import Struct
from torch import Tensor

from omnirt.errors import EngineError


class DuplexLimits(Struct, frozen=True):
    """The settings of a duplex session that the thinker needs."""

    context: int
    listens: int = 0  # how many units at the start the model must listen to
    window: int | None = None  # the sliding window, in tokens


class ThinkerInput(Struct, frozen=True):
    """What comes with the thinker's tokens."""

    speaks: bool = False
    forced_tokens: list[int] = []  # an answer to read aloud: it is fed, not sampled, to get its hidden states
    session: DuplexLimits | None = None  # These tokens are a session's prefix, and each later update is one unit.
    interrupted: bool = False


class ThinkerTokens(Struct, frozen=True):
    """The thinker's metadata for the talker: tokens to speak, with their hidden states."""

    tokens: list[int]
    states: Tensor  # [tokens, width]
    turn: int = 0
    turn_end: bool = False
    interruptions: int | None = None  # how many of the session's the thinker had seen when it wrote these

    def __post_init__(self) -> None:
        if len(self.tokens) != len(self.states):
            raise EngineError(f"the thinker gave {len(self.states)} states for {len(self.tokens)} tokens")


class TalkerOptions(Struct, frozen=True):
    duplex: bool = False
    rollover: bool = False  # a duplex turn may outlast the talker's context, as an answer in turn mode always may


class TalkerCondition(Struct, frozen=True):
    """What comes with each condition: a group of the thinker's tokens that the talker follows with codes."""

    last: bool = False  # of its turn
    turn: int = 0
    duplex: bool = False
    rollover: bool = False


class TalkerTurnEnd(Struct, frozen=True):
    """The talker's metadata after the last code of a turn."""

    turn: int


class Code2WavOptions(Struct, frozen=True):
    voice: str  # the key of a recording that the request has prepared
    duplex: bool


class CodeWindow(Struct, frozen=True):
    """Code2wav's input: the next codes of a turn. Without any, there is nothing to say."""

    codes: list[int] = []
    voice: str = ""
    epoch: int | None = None  # one for each turn that has audio
    sequence: int = 0  # within the epoch
    last: bool = False
    fills_unit: bool = False  # pad its audio in front with silence, to the second that the next window takes to come
