"""Custom pronunciations from the deployment's config."""

from collections.abc import Mapping

import regex

from omnirt.text.markup import without_markup

# Scripts without spaces have no word boundaries.
_LETTER = r"[\w--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]]"
_WORD_BOUNDARY = rf"(?:(?<!{_LETTER})|(?!{_LETTER}))"


class Pronunciations:
    """Replaces whole words or phrases with a deployment's own spellings for speech.

    The longest match wins. A lower-case entry matches in any case.
    """

    def __init__(self, table: Mapping[str, str]) -> None:
        self._table = {key: spoken for written, spoken in table.items() if (key := without_markup(written))}
        exact, any_case = ([key for key in self._table if key.islower() == lower] for lower in (False, True))
        self._patterns = [
            regex.compile(rf"{_WORD_BOUNDARY}\L<keys>{_WORD_BOUNDARY}", regex.VERSION1 | flags, keys=keys)
            for keys, flags in ((exact, 0), (any_case, regex.IGNORECASE))
            if keys
        ]
        self._folded = {key.casefold(): self._table[key] for key in any_case}
        self._phrase_prefixes = {word.casefold() for key in self._table for word in key.split()[:-1]}

    def apply(self, text: str) -> str:
        found = [match for pattern in self._patterns for match in pattern.finditer(text)]
        parts, done = [], 0
        for match in sorted(found, key=lambda match: (match.start(), -match.end())):
            if match.start() >= done:
                spoken = self._table.get(match[0]) or self._folded.get(match[0].casefold(), match[0])
                parts += [text[done : match.start()], spoken]
                done = match.end()
        return "".join(parts) + text[done:]

    def may_continue(self, text: str) -> bool:
        """Whether `text` may end in the middle of a phrase."""
        return bool(self._phrase_prefixes) and text.split()[-1].lstrip("\"'“‘(*_").casefold() in self._phrase_prefixes


NO_PRONUNCIATIONS = Pronunciations({})
