"""English rules for money and measurements."""

import re

from omnirt.text.normalizer.english import words
from omnirt.text.normalizer.english.base import (
    DASH,
    DETERMINER,
    END,
    FRACTION,
    NUMBER,
    PLURAL_NOUN,
    START,
    YEAR,
    RuleGroup,
    inflect,
)
from omnirt.text.normalizer.rules import Match, after, any_of, before

_CURRENCY = any_of(words.CURRENCIES)
_SCALE = rf"(?:{any_of(words.SCALES)}|\ {any_of(word for word in words.SCALES if len(word) > 1)})\b"
_UNIT = any_of(words.UNITS)
_PERIOD = "second|minute|hour|day|night|week|month|year|person|user|seat|share|unit|item|gallon|liter|litre|pound|mile"
_ARTICLE = re.compile(r"\b(?:an?|another|each|every|this) $", re.IGNORECASE)
_NO_NOUN = re.compile(
    r"(?! [a-z])| (?:of|per|an?|the|and|or|but|to|in|on|at|for|from|with|by|is|was|are|were|that|which|you|he|she|we"
    r"|they|it|will|would|can|has|had|each|back)\b"
)
_BEFORE_A_DECADE = re.compile(
    r"\b(?:the|my|your|his|her|our|their|early|mid|late|low|high|upper|\w+ties,?(?: and| or| to)?)[ -]$", re.I
)
_MEASURED = "cup|teaspoon|tablespoon|inch|mile|pound|ounce|hour|gallon|lit(?:er|re)|acre"


def _plural(number: str) -> str:
    return re.sub("y$", "ie", number) + "s"


def _modifies_a_noun(match: Match, determiner: re.Pattern[str]) -> bool:
    """Whether an amount modifies a noun, as in "a $5 bill", which makes its unit singular."""
    return bool(determiner.search(before(match))) and not _NO_NOUN.match(after(match))


class AmountRules(RuleGroup):
    def add_rules(self) -> None:
        per = rf"(?:\ ?/\ ?(?P<per>{_UNIT}|{_PERIOD})(?P<per_power>[²³])?(?!\w))?"
        self.add(rf"{START}(?<!\d\ )[1-9]\d{{0,2}}(?:\ \d{{3}})*\ 000{END}", lambda m: m[0].replace(" ", ","))
        self.add(r"\b(480|720|1080|1440|2160)p\b", lambda m: f"{self._numerals.pairs(m[1])} P")
        self.add(rf"{START}(\d+)h\ ?(\d\d?)m\b", r"\1 h \2 min")
        self.add(rf"{START}(\d+)m\ ?(\d\d?)s\b", r"\1 min \2 s")
        self.add(r"(\d\ ?ft\.?\ \d\d?)\ in\b", r"\1in")
        self.add(rf"{START}({NUMBER})\"", lambda m: None if m.string[: m.start()].count('"') % 2 else f"{m[1]}″")
        self.add(rf"{START}(\d{{2,3}})/(?=\d{{2,3}}\ ?mmHg)", r"\1 over ")
        self.add(rf"(?<![^\s(=:~])[-−–](?={_CURRENCY}?\.?\d)(?<!\d\ -)(?<!\d\ –)", "minus ")
        self.add(rf"({_CURRENCY})[-−](?=\d)", r"minus \1")
        self.add(rf"(?<![^\s(])\+(?={_CURRENCY}?\d)", "plus ")
        self.add(r"(?<=[\d%])\+(?=[\ .,]|$)", " plus")
        self.add(
            rf"""(?<![A-Za-z])(?P<currency>{_CURRENCY})\ ?(?P<low>{NUMBER})(?P<low_scale>{_SCALE})?
            (?:(?:[-–—]|{DASH}(?P=currency)|\ to\ (?P=currency)(?={NUMBER}{_SCALE}))
               (?P<high>{NUMBER})(?P<high_scale>{_SCALE})?)?
            (?:\ (?P<named>{any_of(filter(str.isalpha, words.CURRENCIES))}|dollars?|euros?|pounds?)\b)?{per}""",
            self._money,
        )
        self.add(
            rf"""{START}(?P<low>{NUMBER})(?P<low_scale>{_SCALE})?
            (?:{DASH}(?P<high>{NUMBER})(?P<high_scale>{_SCALE})?)?\ ?(?P<currency>{_CURRENCY})(?!\w){per}""",
            self._money,
        )
        self.add(
            rf"""{START}(\d)\ ?['′’]\ ?(1[01]|\d)(?:["″”]|'')?(?!\w)""",
            lambda m: f"{self._numerals.cardinal(m[1])} foot {self._numerals.cardinal(m[2])}",
        )
        self.add(rf"(?<!\w)['’]?({YEAR}|\d0)(?<=0)['’]?s\b", self._decade)
        self.add(rf"{START}({NUMBER})(?:x|\ x\ )(?<!\b0x)({NUMBER})", self._by)
        self.add(
            rf"""{START}(?P<low>{FRACTION}|{NUMBER})(?:%?{DASH}(?P<high>{FRACTION}|{NUMBER}))?
            (?P<scale>\ (?:thousand|[mb]illion))?(?P<joint>[\ -]?)(?P<area>sq\.?\ ?|cu\.?\ )?
            (?P<unit>{_UNIT}|(?:(?<=/\d\ )|(?<=/\d\d\ ))(?:{_MEASURED})|in(?=\.\ [a-z]|[²³])|(?<=\d)in|(?<=\d)″)
            (?P<power>[²³]|(?<=m)[23])?
            (?:(?<=[%°])|(?![\w'’&]|-[A-Za-z]|\.[A-Za-z]))(?P<stop>\.(?=\ [a-z\d(]|,))?{per}""",
            self._measure,
        )
        self.add(r"\b(?:km/h|m/s)\b", lambda m: "meters per second" if m[0] == "m/s" else "kilometers per hour")

    def _money(self, match: Match) -> str:
        name, _, cent = words.CURRENCIES.get(match.groupdict().get("named") or "", "").partition(";")
        if not name:
            name, _, cent = words.CURRENCIES[match["currency"]].partition(";")
        amounts = [(match[end], match[f"{end}_scale"]) for end in ("low", "high") if match[end]]
        singular = _modifies_a_noun(match, DETERMINER)
        if cent and all(not scale for _, scale in amounts) and any(re.search(r"\.\d\d?$", n) for n, _ in amounts):
            spoken = [self._with_cents(amount, name, cent, singular) for amount, _ in amounts]
            return self._join_range(match, spoken) + self._per(match)
        spoken = [f"{self._numerals.number(n)} {words.SCALES[s.strip()] if s else ''}".strip() for n, s in amounts]
        return f"{self._join_range(match, spoken)} {inflect(name, singular or spoken == ['one'])}{self._per(match)}"

    def _with_cents(self, amount: str, name: str, cent: str, singular: bool) -> str:
        whole, _, fraction = amount.partition(".")
        if len(fraction) > 2:
            return f"{self._numerals.number(amount)} {inflect(name, singular)}"
        units, cents = self._numerals.number(whole.lstrip("0") or "0"), int(fraction.ljust(2, "0"))
        major = f"{units} {inflect(name, singular or units == 'one')}"
        minor = f"{self._numerals.cardinal(cents)} {inflect(cent, singular or cents == 1)}"
        return major if not cents else minor if units == "zero" else f"{major} and {minor}"

    def _measure(self, match: Match) -> str | None:
        unit, joint = match["unit"], match["joint"]
        if (
            unit == "s"
            and not joint
            and re.fullmatch(r"10{2,}|7[0-8]7", match["low"])
            and re.match(" of|$", after(match))
        ):
            return _plural(self._numerals.pairs(match["low"]).removeprefix("one "))
        if (unit == "p" and joint) or (unit in ("W", "V", "L") and joint and re.match(r"\.? [A-Z]", after(match))):
            return None  # a page or an initial
        amounts = [self._quantity(amount) for amount in match.group("low", "high") if amount]
        name = "inch/inches" if unit in ("in", "″", "inch") else words.UNITS.get(unit, unit)
        if unit == "m" and not joint and PLURAL_NOUN.match(after(match)):
            name = "million/million"
        singular = joint == "-" or _modifies_a_noun(match, _ARTICLE) or (amounts == ["one"] and not match["scale"])
        if re.fullmatch(r"\d/\d+", match["low"]) and not match["high"] and unit != "%":
            article = "an" if re.match("[aeiou]|hour", name) else "a"
            amounts, singular = [f"half {article}" if match["low"] == "1/2" else f"{amounts[0]} of {article}"], True
        shape = {"s": "square ", "²": "square ", "2": "square "}.get((match["area"] or match["power"] or " ")[0])
        shape = shape or ("cubic " if match["area"] or match["power"] else "")
        stop = "." if match["stop"] and unit.split()[-1] not in ("in", *words.UNITS_WITH_A_STOP) else ""
        amount = self._join_range(match, amounts) + (match["scale"] or "")
        return f"{amount} {shape}{inflect(name, singular)}{stop}{self._per(match)}"

    def _per(self, match: Match) -> str:
        if not (unit := match["per"]):
            return ""
        name = inflect(words.UNITS.get(unit, unit), True)
        if match["per_power"]:
            name = "second squared" if unit == "s" else f"{'square' if match['per_power'] == '²' else 'cubic'} {name}"
        return f" per {name}"

    def _decade(self, match: Match) -> str | None:
        is_bare = match[0] == f"{match[1]}s" and len(match[1]) == 2
        if is_bare and not (
            _BEFORE_A_DECADE.search(before(match)) or re.match(r" (?:music|rock|pop|style|movie|fashion)", after(match))
        ):
            return None  # seconds
        return _plural(self._numerals.pairs(match[1]))

    def _by(self, match: Match) -> str:
        if re.match(r" ?(=|is |equals )", after(match)):
            return f"{match[1]} times {match[2]}"
        is_screen = all(re.fullmatch(r"\d{3,4}", side) for side in match.groups())
        return " by ".join(map(self._numerals.pairs, match.groups()) if is_screen else match.groups())
