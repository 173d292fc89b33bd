"""Which tokens a grammar allows next, worked out on the host by llguidance."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from omnirt.errors import InvalidRequestError, first_line

if TYPE_CHECKING:
    from llguidance import LLMatcher

_KEPT = 8  # compiled grammars, beyond those that requests hold


@dataclass(frozen=True)
class GrammarMatcher:
    """One answer's place in its grammar. Only `accept` moves it, so a draw can be repeated."""

    matcher: "LLMatcher"
    end_tokens: list[int]
    vocab_size: int

    def copy(self) -> "GrammarMatcher":
        return GrammarMatcher(self.matcher.deep_copy(), self.end_tokens, self.vocab_size)

    def forbidden(self) -> Tensor:  # [vocab_size] bool
        mask = np.frombuffer(self.matcher.compute_logit_bias(), np.uint8, self.vocab_size) == 0
        self.check()
        mask[self.end_tokens] = not self.matcher.is_accepting()
        return torch.from_numpy(mask)

    def accept(self, token_id: int) -> None:
        """It never raises: if the matcher gives up, the next mask does."""
        self.matcher.consume_token(token_id)

    def check(self) -> None:
        if self.matcher.is_error():
            cause = first_line(self.matcher.get_error())[:300]
            raise InvalidRequestError(f"a schema cannot be met, or is too complex to follow: {cause}")


class GrammarCompiler:
    """Compiles grammars for one vocabulary."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Collection[int]) -> None:
        """llguidance holds the GIL while it indexes the vocabulary. On any thread, later, that would stop all steps."""
        self._vocab_size = vocab_size
        self._end_tokens = sorted(token for token in end_tokens if token < vocab_size)
        self._compiled: WeakValueDictionary[str, GrammarMatcher] = WeakValueDictionary()
        self._recent: deque[GrammarMatcher] = deque(maxlen=_KEPT)
        self._problem = ""
        try:
            from llguidance import LLTokenizer

            size = max(vocab_size, tokenizer.get_vocab_size())
            self._vocabulary = LLTokenizer(tokenizer.to_str(), size, min(self._end_tokens))
        except (ImportError, ValueError) as error:  # Plain answers need none of it.
            self._problem = first_line(error)

    def compiled(self, grammar: str) -> GrammarMatcher | None:
        return self._compiled.get(grammar)

    def compile(self, grammar: str) -> GrammarMatcher:
        """The guide to copy for each answer. Other threads run meanwhile."""
        if self._problem:
            cause = f"this model cannot be held to tools or a schema, as llguidance failed: {self._problem}"
            raise InvalidRequestError(cause)
        if (guide := self.compiled(grammar)) is None:
            from llguidance import LLMatcher

            guide = GrammarMatcher(
                LLMatcher(self._vocabulary, grammar, log_level=0), self._end_tokens, self._vocab_size
            )
            guide.check()
            self._compiled[grammar] = guide
            self._recent.append(guide)
        return guide
