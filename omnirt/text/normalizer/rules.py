"""The base class of all normalizers, an ordered list of regex rewrites, and their shared patterns."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import partial

from omnirt.text.segmenter import CONTEXT_CHARS, ends_sentence

Match = re.Match[str]
Rewrite = Callable[[Match], str | None]  # None leaves the match as it is

_DOMAINS = "com|org|net|edu|gov|mil|int|info|io|ai|app|dev|co|me|tv|us|uk|ca|au|nz|in|eu|de|fr|es|it|nl|ru|cn|jp|ly"
_PATH = r"(?:[/?\#][!#-'*-;=?-Z^-z~]*[A-Za-z0-9/]|/)?"
ADDRESS = rf"""(?a:(?<![\w.@+-])(?:
    [\w.+-]++@[\w-]++(?:\.[\w-]++)+
  | (?:(?i:https?|ftp)://|(?i:www)\.)[\w-]++(?:\.[\w-]++)*(?::\d+)?{_PATH}
  | (?:[A-Za-z0-9-]++\.)+(?:{_DOMAINS})\b(?::\d+)?{_PATH}
))"""
ROMAN = r"(?=[MDCLXVI])M{0,3}(?:CM|CD|D?C{0,3})(?:XC|XL|L?X{0,3})(?:IX|IV|V?I{0,3})(?<=[MDCLXVI])"
_ROMAN_VALUES = {"I": 1, "V": 5, "X": 10, "L": 50, "C": 100, "D": 500, "M": 1000}
_FULL_WIDTH = {code: code - 0xFEE0 for code in (*range(0xFF10, 0xFF1A), *map(ord, "＄％＋－．／＠"))}
_ROMAN_SIGNS = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0x2160, 0x216C)}
_PLAIN = _FULL_WIDTH | _ROMAN_SIGNS | str.maketrans({"℃": "°C", "℉": "°F", "￥": "¥", "‑": "-"})


class Normalizer:
    """Rewrites one line of text without markup. Text that matches no rule is unchanged."""

    def __init__(self, language: str) -> None:
        self.language = language
        self._rules: list[tuple[re.Pattern[str], Rewrite]] = []

    def add(self, pattern: str, rewrite: Rewrite | str) -> None:
        """Append a rule; rules run in order. `pattern` is a verbose regex, and a string `rewrite` is a template."""
        function = (lambda match: match.expand(rewrite)) if isinstance(rewrite, str) else rewrite
        self._rules.append((re.compile(pattern, re.VERBOSE), function))

    def __call__(self, text: str) -> str:
        text = unicodedata.normalize("NFC", text).translate(_PLAIN)
        for pattern, rewrite in self._rules:
            text = pattern.sub(partial(self._apply_rewrite, rewrite), text)
        return re.sub(r" +(?=[ ,.](?: |$))|(?<= ) +", "", text).strip()

    def stop_ends_sentence(self, text: str, end: int) -> bool:
        """Whether the full stop just before index `end` ends a sentence."""
        rest = text[end : end + CONTEXT_CHARS + 1]
        if not (after := rest.lstrip("\"'”’»)").strip()):
            return True
        if rest[0].isalnum() or rest[0] in ",;:!?-–/":
            return False
        return bool(ends_sentence(text[:end], f"{after} ", self.language))

    def drop_inner_stops(self) -> None:
        """Add a rule that removes full stops inside a sentence, at which a voice would pause."""
        self.add(
            r"(?<=[^\W\d]) \. (?=\ \w)",
            lambda stop: None if _is_lower(stop) or self.stop_ends_sentence(stop.string, stop.end()) else "",
        )

    def _apply_rewrite(self, rewrite: Rewrite, match: Match) -> str:
        if (spoken := rewrite(match)) is None:
            return match[0]
        # One full stop may close both an abbreviation and its sentence.
        if match[0].endswith(".") and spoken and self.stop_ends_sentence(match.string, match.end()):
            return spoken.rstrip(" .") + "."
        return spoken


def _is_lower(stop: Match) -> bool:
    return stop.string[stop.end() + 1].islower()


def before(match: Match) -> str:
    return match.string[max(0, match.start() - CONTEXT_CHARS) : match.start()]


def after(match: Match) -> str:
    return match.string[match.end() : match.end() + CONTEXT_CHARS]


def any_of(words: Iterable[str]) -> str:
    return f"(?:{'|'.join(map(re.escape, sorted(words, key=len, reverse=True)))})"


def parse_table(text: str) -> dict[str, str]:
    """Parse entries such as `km kms: kilometer`, separated by commas or lines. `_` in a key is a space."""
    entries = (entry.rpartition(": ") for entry in re.split(r",\s|\n", text) if entry.strip())
    return {key.replace("_", " "): value.strip() for keys, _, value in entries for key in keys.split()}


def roman_value(numeral: str) -> int:
    values = [_ROMAN_VALUES[letter] for letter in numeral]
    return sum(-value if value < later else value for value, later in zip(values, [*values[1:], 0], strict=True))
