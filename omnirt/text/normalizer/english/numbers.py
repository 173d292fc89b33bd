"""English rules for codes, ordinals, fractions, ranges, sums, years and, last of all, any number."""

import re

from omnirt.text.normalizer.english import words
from omnirt.text.normalizer.english.base import (
    BEFORE_A_CODE,
    BEFORE_A_YEAR,
    DASH,
    DETERMINER,
    END,
    FRACTION,
    NUMBER,
    PLURAL_NOUN,
    START,
    TH,
    YEAR,
    RuleGroup,
)
from omnirt.text.normalizer.rules import Match, after, any_of, before

_IN_PAIRS = re.compile(r"\b(?:room|suite|apartment|flight|route|highway|box|boeing|rtx|gtx)(?: number)? $", re.I)


class CodeRules(RuleGroup):
    """Rules for phone numbers, versions and other digits that are not a quantity."""

    def add_rules(self) -> None:
        self.add(
            rf"{START}(\d{{1,3}}(?:\.\d{{1,3}}){{3}}):(\d+)", lambda m: f"{m[1]} port {self._numerals.digits(m[2])}"
        )
        self.add(
            rf"{START}(?:[vV](?=\d)(?P<v>\d+(?:\.\d+)*)|\d+(?:\.\d+){{2,}}){END}",
            self._dotted,
        )
        self.add(
            r"""(?<![\w.,$€£-])(?:
                \+\d{1,3}(?:[\ .-]?\(\d{1,4}\))?(?:[\ .-]?\d){6,12}
              | (?:1[\ -])?(?:\(\d{3}\)\ ?|\d{3}[\ -])\d{3}[\ -]\d{4}
              | (?:\(0\d{1,4}\)|0\d{1,4})(?:[\ -]\d{2,6}){1,4}(?<=[\d\ ()-]{9})
              | \d{4}(?:[\ -]\d{4}){3} | \d{3}-\d\d-\d{4} | \d++(?:-\d++){3,} | (?P<local>\d{3}-\d{4})
            )(?!\w|[.,]\d)(?:\ ?x(?P<extension>\d{1,5})\b)?""",
            self._phone,
        )
        self.add(r"\b1-(8\d\d)-(?=[A-Z])", lambda m: f"one, {self._numerals.pairs(m[1])}, ")

    def _dotted(self, match: Match) -> str:
        parts = (match["v"] or match[0]).split(".")
        if [len(part) for part in parts[-3:]] == [3, 3, 4]:
            return ", ".join(map(self._numerals.digits, parts))
        if len(parts) == 4 and not match["v"]:
            return " dot ".join(map(self._numerals.digits, parts))
        named = "version " if match["v"] and not before(match).lower().endswith("version ") else ""
        if match["v"] and len(parts) == 1:
            named = "V "
        return named + " point ".join(map(self._numerals.number, parts))

    def _phone(self, match: Match) -> str | None:
        groups = re.findall(r"\d+", match[0].partition("x")[0])
        is_round = all(int(group[-2:]) % 25 == 0 or int(group[-1]) == 0 for group in groups) and groups[-1][0] != "0"
        if match["local"] and is_round and not BEFORE_A_CODE.search(before(match)):
            return None  # a range
        if len(groups) == 4 and all(re.fullmatch(YEAR, group) for group in groups):
            return None
        spoken = [self._numerals.digits(group) for group in groups]
        if len(groups) > 2 and groups[-3] == "800":
            spoken[-3] = "eight hundred"
        if match["extension"]:
            spoken.append(f"extension {self._numerals.digits(match['extension'])}")
        return ("plus " if match[0][0] == "+" else "") + ", ".join(spoken)


class NumberRules(RuleGroup):
    def add_rules(self) -> None:
        self.add(rf"(\d{TH}){DASH}(?=\d+{TH}\b)", r"\1 to ")
        self.add(r"\b24/7\b", "twenty-four seven")
        self.add(r"(?<![\d/])(\d(?:\.\d)?)/5(?=\ stars)|(?<=[Rr]ated\ )(\d)/5\b", lambda m: f"{m[1] or m[2]} out of 5")
        self.add(r"\b9/11\b", "nine eleven")
        self.add(r"\b401\(?[kK]\b\)?", "four oh one K")
        self.add(rf"{START}(\d{{1,3}}(?:,\d{{3}}){{1,4}}|\d{{1,15}}){TH}\b", self._ordinal)
        self.add(r"(?<=\d)\ -\ (?=[\d.]+\ ?=)|(?<=\d)-(?=[\d.]+\ ?=)", " minus ")
        self.add(rf"{START}(?:{FRACTION}|{NUMBER}/{NUMBER}){END}", lambda m: self._quantity(m[0]))
        self.add(rf"{START}(?<!-)({NUMBER})({DASH}|:)({NUMBER})(?!-\d){END}", self._range)
        self.add(rf"{START}({NUMBER})[eE]([-+]?)(\d{{1,3}}){END}", self._exponent)
        self.add(rf"{START}({NUMBER})(k|K(?<=\d\dK)|M|bn|B(?<=\.\dB)|[x×])(?!\w)", self._scaled)
        self.add(r"(?<=\w)[²³]", lambda m: " squared" if m[0] == "²" else " cubed")
        self.add(r"(?<![\w~])~\ ?(?=\w)", "about ")
        operator = any_of(words.OPERATORS)
        self.add(
            rf"(?<=\d)\ ?{operator}(?![<>=+])|(?<![<>=+-]){operator}(?=\ ?\d)|(?<=\w\ ){operator}(?=\ \w)",
            lambda m: f" {words.OPERATORS[m[0].strip()]} ",
        )
        self.add(r"(?<=\d),(?=\d\d?\b)", ", ")
        self.add(NUMBER, self._number)
        self.add(r"(?<=[a-z])-A\ (?=\w)", " A-")  # Only a hyphen after it keeps the letter from being the article.

    def _ordinal(self, match: Match) -> str:
        return self._numerals.ordinal(match[1].replace(",", ""))

    def _range(self, match: Match) -> str | None:
        low, sign, high = match.groups()
        if sign == ":" and len(high) == 2 and high != "10" and int(high.isdecimal() and high) > 0 and len(low) <= 3:
            return f"{self._numerals.number(low)} {self._numerals.number(high)}"  # a verse, or minutes and seconds
        if re.fullmatch(YEAR, low) and re.fullmatch(rf"{YEAR}|\d\d", high) and not PLURAL_NOUN.match(after(match)):
            last = self._numerals.pairs(high) if len(high) == 4 else self._numerals.two_digits(int(high))
            return self._join_range(match, [self._numerals.pairs(low), last or "two thousand"])
        if low == high == "50":
            return "fifty fifty"
        if BEFORE_A_CODE.search(before(match)) and len(low) > 2:
            return f"{self._numerals.digits(low)}, {self._numerals.digits(high)}"
        return self._join_range(match, [self._numerals.number(low), self._numerals.number(high)])

    def _exponent(self, match: Match) -> str:
        sign = "minus " if match[2] == "-" else ""
        return f"{self._numerals.number(match[1])} times ten to the power of {sign}{self._numerals.cardinal(match[3])}"

    def _scaled(self, match: Match) -> str:
        return f"{self._numerals.number(match[1])} {words.SCALES.get(match[2], 'times')}"

    def _number(self, match: Match) -> str:
        text, earlier, later = match[0], before(match), after(match)
        in_a_word = earlier[-1:].isalpha() or later[:1].isalpha()
        is_ordered = len(text) <= 4 and text.endswith("0") and earlier.lower().endswith("order ")
        is_named_a_code = len(text) >= 3 and BEFORE_A_CODE.search(earlier) and not is_ordered
        is_too_long = len(text) > (4 if in_a_word else 9) and not text.endswith("000")
        if not text.isdecimal():
            is_version = re.search(r"(?i:\bversion|Python|iOS|Ubuntu|macOS) $", earlier) and "," not in text
            parts = text.split(".") if is_version else [text]
            spoken = " point ".join(map(self._numerals.number, parts))
        elif (is_named_a_code or is_too_long) and not PLURAL_NOUN.match(later):
            spoken = self._numerals.digits(text)
        elif in_a_word or _IN_PAIRS.search(earlier) or self._is_a_year(match):
            spoken = self._numerals.pairs(text)
        else:
            spoken = self._numerals.number(text)
        # With a space, the A of "A17" would be read as the article.
        return "-" * earlier[-1:].isalpha() + spoken + "-" * later[:1].isalpha()

    def _is_a_year(self, match: Match) -> bool:
        if re.match(r" (?:B\.?C|A\.?D)", after(match)):
            return True
        if not re.fullmatch(YEAR, match[0]):
            return False
        in_a_sum = re.search(r"\b(?:plus|minus|times|equals|than|about) +$", before(match))
        in_a_sum = in_a_sum or re.match(r" +(?:plus|minus|times|equals|divided)\b", after(match))
        is_counted = PLURAL_NOUN.match(after(match)) and not DETERMINER.search(before(match))
        return bool(BEFORE_A_YEAR.search(before(match))) or not (in_a_sum or is_counted or int(match[0]) < 1100)
