"""Cleans text up for speech: removes Markdown, HTML, SSML and emoji, and applies custom pronunciations."""

import re
from collections.abc import Mapping

import regex

from omnirt.errors import InvalidRequestError
from omnirt.protocol.sampling import THINK

# Unicode Technical Standard #51. Digits, # and * are emoji only as keycaps, and ©, ® and ™ only with a selector.
_EMOJI = regex.compile(
    r"""(?:
        [0-9\#*]\ufe0f?\u20e3
      | (?:[©®™]\ufe0f | [[\p{Emoji}\p{Extended_Pictographic}]--[0-9\#*©®™]])
        [\ufe0e\ufe0f\u200d\u20e3\U000e0020-\U000e007f]*
    )+""",
    regex.VERBOSE | regex.VERSION1,
)
_PUNCTUATION = str.maketrans({"‼": "!", "⁉": "?", "❓": "?", "❔": "?", "❗": "!", "❕": "!"})
# An element name that also occurs in HTML or prose counts as SSML only if it has an attribute.
_SSML = re.compile(
    r"""<(?:
        /?(?:speak|break|prosody|say-as|phoneme|emphasis|(?:amazon|mstts|google):[\w-]+)(?=[\s/>])
      | (?:voice|audio|mark|bookmark|sub|lang|lexicon|lookup|w|token|s)(?=\s+[\w:-]+\s*=)
      | /(?:voice|lang)(?=>) | \?xml\b
    )(?:\s*[\w:-]+\s*=\s*(?:"[^"<]*"|'[^'<]*'|[^\s<>"']+))*+\s*[/?]?>""",
    re.VERBOSE | re.IGNORECASE,
)
_HTML = rf"a|audio|b|br|code|div|em|h\d|i|li|mark|ol|p|s|span|strong|sub|u|ul|w|{THINK.strip('<>')}"
# An underscore in an address is spoken.
_UNDERSCORE = re.compile(r"(?<![\w.+-])[^\W_][\w.+-]*+@[\w-]+\.\w|(?:https?://|www\.)\S*[^\W_]|(_+)")
# Each pattern must run in linear time: a speech stream runs them on long texts.
_MARKUP = [
    (re.compile(pattern, re.MULTILINE), replacement)
    for pattern, replacement in (
        (r"^[^\S\n]*(```|~~~)[\w+-]*\s*$", ""),
        (r"^[^\S\n]*(#{1,6}\s|>+\s?|[-*+•]\s)+", ""),
        (r"\]\((?:(?!\]\()[^\s)])*\)|!?\[|\]|`+|~~", ""),
        (rf"</?(?:{_HTML})(?:\s+[\w-]+=[^<>]*+)?\s*/?>|\||[-=_]{{3,}}", " "),
        (r"(?<=\d)\*\*(?=\d)", " ^ "),
        (r"(?<=\d)\*(?=\d)|(?<=\S) \* (?=\S)", " × "),
        (r"\*+|(?<!\w)_+|(?<!_)_++(?!\w)", ""),
        # Control characters, of which espeak takes one for a command; and dingbats that are not emoji.
        (r"[\x00-\x1f\x7f\u2600-\u266c\u2670-\u27bf\ufe0f\U0001f000-\U0001faff]", " "),
        ("\ufeff", ""),
    )
]


def without_emoji(text: str) -> str:
    return _EMOJI.sub(_emoji_replacement, text)


def _emoji_replacement(emoji: regex.Match[str]) -> str:
    """Return the punctuation that an emoji stands for, a space if two words would otherwise meet, or nothing."""
    if (mark := emoji[0][0].translate(_PUNCTUATION)) in "!?":
        return mark
    before, after = emoji.string[emoji.start() - 1 : emoji.start()], emoji.string[emoji.end() : emoji.end() + 1]
    return " " if before.strip() and after.isalnum() else ""


def without_markup(text: str) -> str:
    text = _SSML.sub(" ", without_emoji(text))
    for pattern, replacement in _MARKUP:
        text = pattern.sub(replacement, text)
    return " ".join(_UNDERSCORE.sub(lambda found: " " if found[1] else found[0], text).split())


def has_ssml(text: str) -> bool:
    return _SSML.search(text) is not None


def refuse_ssml(text: str, param: str) -> None:
    if tag := _SSML.search(text):
        cause = f"{tag[0][:60]} is SSML, which this server does not support; send plain text"
        raise InvalidRequestError(cause, param, "unsupported")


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
