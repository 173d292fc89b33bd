"""The talker's decode policy for one turn: how many codes a condition may give, and what follows the last."""

import torch
from msgspec import Struct
from msgspec.structs import replace

from omnirt.models.minicpm_o.talker_sampling import Chooser
from omnirt.protocol.stage import Frames, SamplingParams, StageMetadata, TokenInputs
from omnirt.runner.interfaces import StepOutput

UNIT = 25  # codes in a second
# Speech takes about eight codes a token. These allow a turn 4 s, and 1.2 s for each token.
_SPARE_CODES, _CODES_PER_TOKEN = 100, 30
_LONGEST_GROUP, _LONGEST_ENDING = 500, 2048  # the makers' limits for a group and for a whole text


class Condition(Struct, frozen=True):
    """What comes with a condition's rows."""

    last: bool = False  # of its turn
    turn: int = 0
    duplex: bool = False
    rollover: bool = False


class Speech:
    def __init__(self, params: SamplingParams, eos: int) -> None:
        self.chooser = Chooser(params)
        self._eos = eos
        self._condition = Condition()
        self._tokens = self._codes = 0  # of the turn, so far
        self._least = self._most = 0  # what `_codes` may be when this condition ends
        self._rows = self._rows_before = 0  # of this condition with its codes, and of the one before
        self._given = 0  # rows of this condition, without its codes
        self._cut_short = self._over = False

    @property
    def filtered(self) -> bool:
        return not self._condition.duplex and self._codes > 0

    @property
    def barred(self) -> bool:
        return self._codes < self._least

    def begin(self, rows: TokenInputs, condition: Condition) -> StepOutput:
        if not rows.token_ids:
            return StepOutput([_turn_end(condition)], end="stop") if condition.last else StepOutput()
        if self._over:
            return StepOutput()
        self._condition = condition
        self._tokens += sum(media.length for media in rows.media)
        if condition.duplex:
            self.chooser.recent.clear()
        self._least, self._most = self._unit_bounds() if condition.duplex else self._group_bounds()
        self._given = len(rows.token_ids)
        self._rows_before, self._rows = self._rows, self._given
        return StepOutput(feed=rows)

    def advance(self, code: int) -> StepOutput:
        """Every code that is spoken is also fed, so the draw after a condition's last one is dropped."""
        condition, params = self._condition, self.chooser.params
        stopped = code == self._eos or (code in params.stop_token_ids and not self.barred)
        if not stopped and self._codes < self._most:
            self.chooser.accept(code)
            self._codes, self._rows = self._codes + 1, self._rows + 1
            return StepOutput([Frames(torch.tensor([code]))], generated=1, token=code)
        self.chooser.discard(code)
        if condition.duplex and not condition.last:
            return StepOutput(end="stop")
        self._cut_short |= not stopped
        self._over = condition.last or (not stopped and self._codes == params.max_tokens)
        if not self._over:
            return StepOutput()
        return StepOutput([_turn_end(condition)], end="length" if self._cut_short else "stop")

    def kept(self, history: TokenInputs) -> TokenInputs | None:
        """The previous condition and this one, each with its codes; or, if they fill the context, less of them."""
        if not self._condition.rollover:
            return None
        if len(history.token_ids) <= self._rows_before + self._rows:
            self._rows_before = 0
        start = max(0, len(history.token_ids) - self._rows_before - self._rows)
        media = [replace(item, offset=item.offset - start) for item in history.media if item.offset >= start]
        rows = history.token_ids[start:]
        if not start:  # This condition's own codes fill it, so the earlier half of them goes.
            del rows[self._given : (self._given + len(rows)) // 2]
            self._rows = len(rows)
        return TokenInputs(rows, media)

    def _unit_bounds(self) -> tuple[int, int]:
        if self._condition.last:
            return 0, self._runaway(_LONGEST_ENDING)
        most = self._codes + UNIT
        return (most if self._rows else 0), most

    def _group_bounds(self) -> tuple[int, int]:
        params, least, most = self.chooser.params, 0, self._runaway(_LONGEST_GROUP)
        if self._condition.last:
            most = (params.max_tokens or most) if params.ignore_eos else max(most, params.min_tokens)
            least = most + 1 if params.ignore_eos else params.min_tokens
        return least, min(most, params.max_tokens or most)

    def _runaway(self, longest: int) -> int:
        """The text that earlier conditions left unspoken counts too."""
        owed = max(0, _CODES_PER_TOKEN * self._tokens - self._codes)
        return self._codes + min(_SPARE_CODES + owed, longest)


def _turn_end(condition: Condition) -> StageMetadata:
    return StageMetadata({"turn_end": True, "turn": condition.turn})
