"""What the groups of English rules share: common patterns, and the ways to read digits."""

import re
from abc import ABC, abstractmethod

from unicode_rbnf import RbnfEngine

from omnirt.text.normalizer.rules import Match, Normalizer, before

START, END = r"(?<!\w)(?<!\d[.,:/])", r"(?!\w|[.,:/]\d)"
NUMBER = r"(?:(?:\d{1,3}(?:,\d\d)*(?:,\d{3})+(?!\d)|\d++)(?:\.\d++)?|(?<![\w.])\.\d++)"
FRACTION = r"(?:(?:\d{1,3}[\ -])?\d\d?/\d\d?(?!\d))"
DASH = r"(?:\ ?[-–—]\ ?)"
YEAR = r"(?:1[0-9]\d\d|20\d\d|2100)"
TH = r"(?i:st|nd|rd|th)"
DETERMINER = re.compile(r"\b(?:an?|another|each|every|this|the|my|your|his|her|our|their) $", re.IGNORECASE)
BEFORE_A_CODE = re.compile(
    r"\b(?:call|dial|text|(?:tele)?phone|fax|mobile|extension|code|pin|zip|otp|passcode|id|account|order|reference"
    r"|confirmation|tracking|serial|ticket)(?: number| us| me)?(?: is| at| on|:)? (?:number )?$",
    re.IGNORECASE,
)
BEFORE_A_YEAR = re.compile(r"\b(?:in|since|until|till|circa|year|during|early|late|mid|established|A D)[ -]$", re.I)
PLURAL_NOUN = re.compile(
    r" (?:people|men|women|children|feet|(?!(?:was|is|has|as|his|its|this|plus)\b)[a-z]+[^su\W]s)\b"
)
_MAX_CARDINAL_DIGITS = 15
_DENOMINATORS = [str(number) for number in (*range(2, 10), 12, 16, 32, 64)]


def inflect(name: str, singular: bool) -> str:
    """Return the singular or plural of an entry such as `foot/feet` or `meter`."""
    one, _, many = name.partition("/")
    return one if singular else many or f"{one}s"


class Numerals:
    """Reads a run of digits in each of the ways that English has."""

    def __init__(self, american: bool) -> None:
        self._engine = RbnfEngine.for_language("en")
        self._style = "" if american else "-verbose"  # "one hundred and five"
        self._digits = [self.cardinal(digit) for digit in range(10)]

    def cardinal(self, value: int | str) -> str:
        return self._spell(int(value), "cardinal")

    def ordinal(self, value: int | str) -> str:
        return self._spell(int(value), "ordinal")

    def digits(self, text: str) -> str:
        return " ".join(self._digits[int(digit)] for digit in text if digit.isdecimal())

    def number(self, text: str) -> str:
        """Read an integer or a decimal, with or without commas."""
        whole, point, fraction = text.replace(",", "").partition(".")
        is_code = len(whole) > _MAX_CARDINAL_DIGITS or (len(whole) > 1 and int(whole[0]) == 0)
        spoken = self.digits(whole) if is_code or not whole else self.cardinal(whole)
        return f"{spoken} point {self.digits(fraction)}".strip() if point else spoken

    def pairs(self, text: str) -> str:
        """Read digits like a year or a house number: "nineteen oh five", "two twenty-one"."""
        if len(text) not in (3, 4) or int(text[0]) == 0:
            return self.number(text) if len(text) < 3 else self.digits(text)
        head, tail = divmod(int(text), 100)
        if head % 10 == 0 and tail < 10:
            return self.cardinal(text)
        return f"{self.cardinal(head)} {self.two_digits(tail) or 'hundred'}"

    def two_digits(self, value: int) -> str:
        """Read a value like the minutes of a time: "oh five". Zero gives ""."""
        return f"oh {self._digits[value]}" if 0 < value < 10 else self.cardinal(value) if value else ""

    def fraction(self, numerator: int, denominator: int) -> str:
        part = {2: "half", 4: "quarter"}.get(denominator) or self.ordinal(denominator).removeprefix("one ")
        return f"{self.cardinal(numerator)} {part if numerator == 1 else re.sub('f$', 've', part) + 's'}"

    def _spell(self, value: int, kind: str) -> str:
        return self._engine.format_number(value, ruleset_names=[f"spellout-{kind}{self._style}"]).text.replace(",", "")


class RuleGroup(ABC):
    """A set of related rules that registers itself with the English normalizer."""

    def __init__(self, normalizer: Normalizer, numerals: Numerals, american: bool) -> None:
        self._normalizer, self._numerals, self._american = normalizer, numerals, american
        self.add = normalizer.add

    @abstractmethod
    def add_rules(self) -> None: ...

    def _join_range(self, match: Match, ends: list[str]) -> str:
        return (" and " if before(match).lower().endswith("between ") else " to ").join(ends)

    def _quantity(self, text: str) -> str:
        if "/" not in text:
            return self._numerals.number(text)
        *whole, above, below = re.split("[ /-]", text)
        is_small = all(part.isdecimal() and len(part) <= 3 for part in (above, below))
        is_usual = below in _DENOMINATORS or (above == "1" and below in ("10", "100"))
        if is_small and is_usual and 0 < int(above) < int(below):
            fraction = self._numerals.fraction(int(above), int(below))
            if not whole:
                return fraction
            return (
                f"{self._numerals.number(whole[0])} and {re.sub('^one (?=e)', 'an ', fraction).replace('one ', 'a ')}"
            )
        if re.fullmatch(YEAR, above) and below.isdecimal():
            return f"{self._numerals.pairs(above)} to {self._numerals.pairs(below)}"
        joint = " out of " if below in ("5", "10", "20", "100") else " " if above == below == "50" else " over "
        return " ".join([*map(self._numerals.number, whole), joint.join(map(self._numerals.number, (above, below)))])
