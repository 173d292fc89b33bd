"""Maps positions in normalized text back to the written text."""

from difflib import SequenceMatcher
from itertools import accumulate

import regex

_WORD = regex.compile(r"\p{Han}\s*|[^\s\p{Han}]+\s*")  # a word, or a character of Chinese


def align(written: str, spoken: str) -> list[tuple[float, float]]:
    """Return the boundaries of the rewritten spans, in order, as (fraction of `spoken`, fraction of `written`)."""
    spoken_words, written_words = _WORD.findall(spoken), _WORD.findall(written)
    if spoken_words == written_words or not (spoken_words and written_words):
        return [(0.0, 0.0), (1.0, 1.0)]
    spoken_at, written_at = ([0, *accumulate(map(len, words))] for words in (spoken_words, written_words))
    spans = SequenceMatcher(None, spoken_words, written_words, autojunk=False).get_opcodes()
    return [(0.0, 0.0), *((spoken_at[i] / spoken_at[-1], written_at[j] / written_at[-1]) for _, _, i, _, j in spans)]
