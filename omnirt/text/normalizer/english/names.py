"""English rules for web and street addresses, titles, abbreviations and Roman numerals."""

import re

from omnirt.text.abbreviations import SENTENCE_STARTERS
from omnirt.text.normalizer.english import words
from omnirt.text.normalizer.english.base import BEFORE_A_YEAR, START, RuleGroup
from omnirt.text.normalizer.rules import ADDRESS, ROMAN, Match, after, any_of, before, roman_value

_NAME = r"(?:[A-Z][\w'’]*|\d{1,3}(?:st|nd|rd|th))"
_STREET = rf"(?:{any_of(words.STREETS)}\b\.?|{any_of([*words.STREETS.values(), 'Way', 'Broadway'])}\b)"
_SPELLED_IN_ADDRESSES = ("io", "ai", "uk", "us", "edu", "eu", "ca", "api")
_DIRECTION = any_of(words.DIRECTIONS)
_BEFORE_A_RULER = re.compile(r"\b(?:King|Queen|Pope|Emperor|Empress|Tsar|Czar|Kaiser|Prince|Sultan|Pharaoh) (?:\w+ )?$")
_AFTER_A_RULER = re.compile(r"[.,;:!?)]|$|['’]s\b| (?:of|and|ruled|reigned|died|became|was (?:king|queen|crowned))\b")
_AFTER_PART_ONE = re.compile(
    r"$|[.,;:!?)]|['’]s\b| (?:of|and|or|is|has|in|to|trials?|diabetes|[a-z]{3,}s|was \w+ed)\b| [-–—(]"
)


class NameRules(RuleGroup):
    def add_rules(self) -> None:
        self.add(ADDRESS, self._address)
        self.add(r"(?<=\w)[®™]", "")
        self.add(
            rf"""{START} (?P<house>\d{{1,5}})(?P<letter>[A-Z]?) \ (?:(?P<side>{_DIRECTION})\.?\ )?
            (?P<name>(?:{_NAME}\ ){{1,3}}?) (?P<kind>{_STREET}) (?:,?\ (?P<quarter>[NS][EW])\b)?""",
            self._street_address,
        )
        self.add(
            rf"(?P<town>\b[A-Z][a-z]+,?\ )?\b(?P<state>{any_of(words.STATES)})\b(?:\ (?P<zip>\d{{5}}(?:-\d{{4}})?)\b)?",
            self._state,
        )
        self.add(rf"\b(?P<name>{_NAME})\ (?P<kind>{any_of(words.STREETS)})\b\.?", self._street)
        self.add(rf"\b({any_of(words.TITLES)})\b(\.?)(?=\ (?:[A-Z]|and\ Mrs?\b|&))", self._title)
        self.add(rf"(?<![\w.]){any_of(words.ABBREVIATIONS)}(?!\w)", lambda m: words.ABBREVIATIONS[m[0]])
        self.add(
            rf"(?<![\w.])(?!(?<=\d\ )(?:p|c)\.)({any_of(words.BEFORE_A_NUMBER)})\ ?(?=\#?\d|[IVX]{{2,}}\b)\#?",
            lambda m: f"{words.BEFORE_A_NUMBER[m[1]]} ",
        )
        self.add(r"(?<=[a-z]\ )(?<!said\ )(?<!say\ )(?<!is\ )no\.\ ?(?=\d)|(?<![\w&])\#(?=\d+\b)", "number ")
        self.add(r"\b(?:WW|WW\ )(II?|[12])\b", r"World War \1")
        self.add(rf"\b(?P<word>[A-Za-z]+)\ (?P<numeral>{ROMAN})\b(?![-&/]|\.\w)", self._roman)
        self.add(rf"(?<![\w.-])({ROMAN})(?:th)?\b(?![-&/]|\.\w)", self._lone_roman)

    def _address(self, match: Match) -> str:
        address = re.sub(r"(?i)^https?://|/$", "", match[0])
        spoken = []
        for part in re.findall(r"[A-Za-z]+|\d+|.", address):
            if part.isdecimal():
                spoken.append(self._numerals.number(part) if len(part) <= 2 else self._numerals.digits(part))
            elif part.isalpha():
                spelt = not re.search("(?i)[aeiouy]", part) or part in _SPELLED_IN_ADDRESSES
                spoken.append("-".join(part.upper()) if spelt else part)
            else:
                spoken.append(words.ADDRESS_SIGNS.get(part, ""))
        return " ".join(spoken)

    def _street_address(self, match: Match) -> str | None:
        if self._is_title(match) or BEFORE_A_YEAR.search(before(match)):
            return None
        side, quarter = (words.DIRECTIONS.get(match[part], "") for part in ("side", "quarter"))
        house = f"{self._numerals.pairs(match['house'])}-{match['letter']}".rstrip("-")
        kind = words.STREETS.get(match["kind"].rstrip("."), match["kind"])
        return f"{house} {side} {match['name']}{kind} {quarter}".rstrip()

    def _street(self, match: Match) -> str | None:
        if self._is_title(match) or match["name"] in SENTENCE_STARTERS:
            return None
        return f"{match['name']} {words.STREETS[match['kind']]}"

    def _is_title(self, match: Match) -> bool:
        """Whether "St." or "Dr." belongs to the name after it."""
        following = match["name"] not in ("Wall", "Main") and re.match(r" ([A-Z]\w*)", after(match))
        if match["kind"].rstrip(".") not in ("St", "Dr") or not following or following[1] in SENTENCE_STARTERS:
            return False
        return following[1] not in ("Apt", "Suite", "Ste", "Unit") and "house" not in match.groupdict()

    def _title(self, match: Match) -> str | None:
        return words.TITLES[match[1]] if match[2] or match[1] in words.TITLES_WITHOUT_A_STOP else None

    def _state(self, match: Match) -> str | None:
        town, state = match["town"] or "", match["state"]
        if match["zip"] and town and (state not in words.AMBIGUOUS_STATES or "," in town):
            return f"{town}{words.STATES[state]} {', '.join(map(self._numerals.digits, match['zip'].split('-')))}"
        if "," not in town or match["zip"] or town.rstrip(", ") in SENTENCE_STARTERS:
            return None
        placed = re.search(rf"(?:\b(?:in|from|to|near)|{_STREET},?) (?:[A-Z]\w+ )?$", before(match))
        certain = state not in words.AMBIGUOUS_STATES and not re.match(r" [a-z]|-", after(match))
        return town + words.STATES[state] if certain or (placed and state != "OK") else None

    def _roman(self, match: Match) -> str | None:
        word, numeral, value = match["word"], match["numeral"], roman_value(match["numeral"])
        is_letter = len(numeral) == 1
        if word.lower() in words.NUMBERED and not (is_letter and value > 10):
            # "the part I like" and "This Book I Read" have the pronoun.
            is_pronoun = numeral == "I" and not (word == "War" or _AFTER_PART_ONE.match(after(match)))
            if numeral == "I" and word.islower() and re.match(r" (?:was|always|sometimes|guess|miss)", after(match)):
                is_pronoun = True
            is_word = numeral in ("CD", "DC", "MD", "CV", "MIX", "MC", "CLI", "DIV", "XL", "CI", "MM")
            if is_pronoun or (is_word and word != "Bowl") or (numeral == "X" and word.islower()):
                return None
            if word != "Mark" or not is_letter:
                return f"{word} {self._numerals.cardinal(value)}"
        if not word.istitle() or word in SENTENCE_STARTERS or not re.fullmatch("[IVX]+", numeral):
            return None
        has_royal_title = bool(_BEFORE_A_RULER.search(before(match)))
        if numeral == "I":
            is_ruler = has_royal_title and not re.match(r"['’](?!s\b)", after(match))
            is_ruler = is_ruler or (word in words.RULERS and bool(_AFTER_A_RULER.match(after(match))))
        else:
            is_ruler = has_royal_title or word in words.RULERS
        may_be_initial = is_letter and re.match(r"\. [A-Z]", after(match))
        if may_be_initial and not self._normalizer.stop_ends_sentence(match.string, match.end() + 1):
            return None  # a middle initial
        if is_ruler or (numeral in ("II", "III", "IV") and re.search(r"\b[A-Z][a-z]*\.? $", before(match))):
            return f"{word} the {self._numerals.ordinal(value).capitalize()}"
        return None if is_letter or numeral in ("IV", "XXX", "XX") else f"{word} {self._numerals.cardinal(value)}"

    def _lone_roman(self, match: Match) -> str | None:
        """Read a Roman numeral only if it can be nothing else: not "CD", "MIX" or "XL"."""
        numeral = match[1]
        if match[0] != numeral or (numeral != "I" and re.match(r"(?i) (?:century|dynasty|olympiad)\b", after(match))):
            return self._numerals.ordinal(roman_value(numeral)) if set(numeral) <= set("IVX") else None
        if numeral == "IV" and (re.search(r"\b(?:an|the|by|via) $", before(match)) or re.match(" [a-z]", after(match))):
            return "I-V"
        is_numeral = len(numeral) > 3 or (len(numeral) > 1 and set(numeral) <= set("IVX") and set(numeral) != {"X"})
        return self._numerals.pairs(str(roman_value(numeral))) if is_numeral else None
