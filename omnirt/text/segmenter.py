"""Finds the sentence and clause boundaries at which text may be cut for speech.

Text arrives in pieces, so a function returns None while its result depends on text still to come. True and False are
final.
"""

import re
from typing import Literal

import regex

from omnirt.text.abbreviations import (
    ABBREVIATIONS,
    AFTER_AN_ORDINAL,
    BEFORE_A_NUMBER,
    LABELS,
    NON_FINAL_ABBREVIATIONS,
    SENTENCE_STARTERS,
)
from omnirt.text.speech_cleanup import without_emoji

CONTEXT_CHARS = 40  # characters examined on each side of a gap
# A candidate boundary. It matches only once the text after it has started.
GAP = re.compile(r"(?<=\S)\s+(?=\S)|(?<=[。！？、；])(?=\w)|(?<=[，：])(?=\w)(?!(?<=\d.)\d)")
# Languages that write an ordinal as a number and a full stop.
ORDINAL_STOP = frozenset("bs cs da de et eu fi fo hr hu is lb lv nb nn no pl sk sl sr tr".split())  # noqa: SIM905

_CLOSERS = "\"'”’»“)]*_`」』）"
_TERMINAL = regex.compile(r"[\p{Sentence_Terminal}…]")
_CLAUSE_MARKS = ",;:—–，、；：،؛"
_LAST_WORD = regex.compile(r"(?r)(?<![\w'’])\w[\w'’]*(?:[.-]\w+)*$")
_NEXT_WORD = regex.compile(r"\W*+(\w++)(.)", regex.DOTALL)
_INITIALS = regex.compile(
    r"(?:\p{L}{1,2}\.)+\p{L}{1,2}|([A-HJ-UW])\1|(?![\p{Han}\p{Hangul}\p{Hiragana}\p{Katakana}])\p{L}\p{M}*"
)
_ONE_LETTER_WORDS = frozenset("a à é è я є है हैं था थी थे".split())  # noqa: SIM905
_NO_VOWEL = regex.compile(r"(?!H?[Mm]+$|Hm|Sh|Ps)[B-DF-HJ-NP-TV-XZ][b-df-hj-np-tv-xz]{1,3}")
_ORDINAL = regex.compile(r"\d{1,3}|\d\d?\.\d\d?|[IVX]{1,6}")
_GERMAN_ARTICLE = regex.compile(
    r"(?i)\b(?:[ai]m|vom|zu[mr]|beim|ins|de[rmns]|die|das|(?:[msdk]?ein|ihr|unser|jed)(?:e[rmns]?)?) \S+$(?<!I am \S+)"
)
_LETTER_OF_SUCH_A_LANGUAGE = regex.compile("[åøæčřšžěůőűğşıłąęśżðþāēī]")
_DATE_SO_FAR = regex.compile(r"\b(?:\p{Lu}\p{L}{2,8}\.? \d\d?(?:st|nd|rd|th)?|\d\d?(?:st|nd|rd|th)? \p{Lu}\p{L}+),$")
_WEEKDAY = regex.compile(r"\b(?:Mon|Tues?|Wed|Thu|Thurs?|Fri|Sat|Sun)\.?,$")
_PLAIN_WORDS = regex.compile(r"(?:^|\s)[^\s\d\p{Sc}]+\s+[^\s\d\p{Sc}]*[^\s\d\p{Sc}*+<>=#.-]$")
_OPEN_TAG = regex.compile(r"<[a-z?][\w:-]*(?:\s+[\w:-]+\s*=[^<>]*)?$")


def ends_sentence(before: str, after: str, language: str | None = None) -> bool | None:
    """Whether the gap between the two texts ends a sentence. `language` is a code such as `de` or `de_DE`."""
    before = without_emoji(before[-CONTEXT_CHARS:]).rstrip().rstrip(_CLOSERS)
    if not _TERMINAL.match(before[-1:]) or after[0].islower():
        return False
    if before[-1] != "." or not (last := _LAST_WORD.search(before[:-1])):
        return True
    word, earlier = last[0], before[: last.start()]
    numbers_an_item = word.isdecimal() and len(word) <= 2 and not any(map(str.isalnum, earlier))
    if numbers_an_item or word in NON_FINAL_ABBREVIATIONS or (word in BEFORE_A_NUMBER and after[0].isdecimal()):
        return False
    base = (language or "").partition("_")[0]
    certain = _is_abbreviation(word, earlier) or _is_ordinal(word, before, base)
    if not certain and word != "I" and not (base in ("", "de") and _ORDINAL.fullmatch(word)):
        return True
    if not (following := _NEXT_WORD.match(after[:CONTEXT_CHARS])):
        return None if len(after) < CONTEXT_CHARS else True
    if len(following[1]) <= 2 and following[2] == ".":  # another initial, or the month of a date
        return False
    return following[1] in SENTENCE_STARTERS if certain else following[1] not in AFTER_AN_ORDINAL


def _is_abbreviation(word: str, earlier: str) -> bool:
    previous = earlier.split()[-1:] or [""]
    if word in ABBREVIATIONS or word.rpartition("-")[2] in NON_FINAL_ABBREVIATIONS or word.endswith("str"):
        return True
    if previous[0] in LABELS or (previous[0] == "is" and word in ("A", "B", "C", "D")):
        return False
    if word == "I":  # the pronoun, unless it follows a name
        return previous[0].istitle() and len(earlier.split()) > 1
    if word in _ONE_LETTER_WORDS:
        return previous[0].endswith(".")
    if previous[0][-1:].isdecimal() and "." not in word and word.isascii() and word not in "NSEW":  # a unit
        return False
    return bool(_INITIALS.fullmatch(word) or _NO_VOWEL.fullmatch(word)) and not earlier.endswith(("°", "/"))


def _is_ordinal(word: str, before: str, language: str) -> bool:
    if not _ORDINAL.fullmatch(word) or before.removesuffix(f"{word}.")[-1:] in (":", ","):
        return False
    if language == "de":  # German capitalizes all nouns, so a capital after the stop says nothing.
        return word.isalpha() or bool(_GERMAN_ARTICLE.search(before))
    if not language:
        return bool(_GERMAN_ARTICLE.search(before) or _LETTER_OF_SUCH_A_LANGUAGE.search(before))
    return language in ORDINAL_STOP


def is_boundary(before: str, gap: str, after: str, language: str | None, clauses: bool) -> bool | None:
    """Whether `gap` ends a line or a sentence, or with `clauses` a clause."""
    plain = before[-1].isalnum()
    if "\n" in gap:
        return not ((plain and after[0].islower()) or _OPEN_TAG.search(before[-4 * CONTEXT_CHARS :]))
    if plain:
        return False
    if (is_sentence_end := ends_sentence(before, after, language)) is not False:
        return is_sentence_end
    before = before[-CONTEXT_CHARS:]
    if not clauses or not before.rstrip(_CLOSERS).endswith(tuple(_CLAUSE_MARKS)) or _WEEKDAY.search(before):
        return False
    if after[0].isdecimal():  # "May 5, 2024", or a range
        return not (_DATE_SO_FAR.search(before) or before[-1] in "—–")
    if after[0].isupper() and before.split()[-1].istitle():  # "Austin, TX"
        return None if len(after) < 2 else not after[1].isupper()
    return True


def is_between_plain_words(before: str, after: str) -> bool:
    """Whether a cut in mid-clause is sure not to split an amount, date, number, name, sum or tag."""
    begins_a_name = after[0].isupper() and not before[-CONTEXT_CHARS:].isupper()
    if not after[0].isalpha() or begins_a_name or _OPEN_TAG.search(before):
        return False
    return bool(_PLAIN_WORDS.search(before[-2 * CONTEXT_CHARS :]))


MIN_CLAUSE_BYTES = 10
Granularity = Literal["none", "sentence", "clause"]


class SentenceSplitter:
    """Splits streaming text into whole sentences or clauses, and leaves their text unchanged."""

    def __init__(self, granularity: Granularity, language: str | None = None) -> None:
        self._granularity, self._language = granularity, language
        self.buffer = ""
        self._search_from = 0

    def write(self, text: str) -> list[str]:
        """Add text, and return the pieces that it completes."""
        self.buffer = text = (self.buffer + text).lstrip()
        if self._granularity == "none":
            return []
        pieces = []
        start, search_from = 0, len(text.rstrip())
        for gap in GAP.finditer(text, self._search_from):
            before = text[max(start, gap.start() - CONTEXT_CHARS) : gap.start()]
            after = text[gap.end() : gap.end() + CONTEXT_CHARS]
            allow_clause = self._granularity == "clause" and len(before.encode()) >= MIN_CLAUSE_BYTES
            ends_here = is_boundary(before, gap[0], after, self._language, allow_clause)
            if ends_here is None:  # More text is needed to tell.
                search_from = gap.start()
                break
            if ends_here:
                pieces.append(text[start : gap.start()])
                start = gap.end()
        self.buffer, self._search_from = text[start:], search_from - start
        return pieces

    def end(self) -> list[str]:
        """Flush the remaining text."""
        pieces = [*self.write(" "), self.buffer.strip()]  # The space completes the last word.
        self.buffer, self._search_from = "", 0
        return [piece for piece in pieces if piece]
