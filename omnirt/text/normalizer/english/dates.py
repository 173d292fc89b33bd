"""English rules for dates, weekdays and clock times."""

import re

from omnirt.text.normalizer.english import words
from omnirt.text.normalizer.english.base import DASH, END, PLURAL_NOUN, START, TH, YEAR, RuleGroup, inflect
from omnirt.text.normalizer.rules import Match, after, any_of, before

_MONTH = rf"(?:{any_of(words.MONTHS)}|(?:Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec)\b\.?)"
_DAY = r"(?:3[01]|[12]\d|0?[1-9])"
_HALF_DAY = r"(?:(?i:[ap]\.m\b\.?|[ap]m\b))"
_CLOCK = rf"(?:(?:2[0-4]|[01]?\d)(?::[0-5]\d(?::[0-5]\d)?(?:\ ?{_HALF_DAY})?|(?:\.[0-5]\d)?\ ?{_HALF_DAY}))"
_BEFORE_A_DATE = re.compile(r"\b(?:on|due|until|since|dated|(?:mon|tues|wednes|thurs|fri|satur|sun)day,?) $", re.I)


def _month(written: str) -> str:
    return next(month for month in words.MONTHS if month.startswith(written[:3]))


def _the(match: Match) -> str:
    return "" if before(match).lower().endswith("the ") else "the "


class DateRules(RuleGroup):
    def add_rules(self) -> None:
        day, weekday = rf"(?P<day>{_DAY}){TH}?", rf"{any_of(words.WEEKDAYS)}\b"
        last, year = rf"(?:{DASH}(?P<last>{_DAY}){TH}?)?", rf"(?:,?\ (?P<year>{YEAR}){END})?"
        self.add(rf"\b({weekday}|[A-Z][a-z]+day)\.?{DASH}(?={weekday}|[A-Z][a-z]+day\b)", self._first_weekday)
        self.add(rf"\b({weekday})\.?", self._weekday)
        self.add(
            rf"{START}(?P<year>\d{{4}})([-/.])(?P<month>\d\d?)\2(?P<day>\d\d?)(?:(?P<time>T)(?=\d\d:)|(?!-\d){END})",
            self._numeric_date,
        )
        self.add(
            rf"{START}(?<!\d-)(?P<a>\d\d?)([-/.])(?P<b>\d\d?)\2(?P<year>{YEAR}|(?<=/)\d\d)(?!-\d){END}",
            self._numeric_date,
        )
        self.add(
            rf"{START}(?!24/7\b)(?P<a>\d\d?)/(?P<b>\d\d?){END}(?!\ of\b)",
            lambda m: self._numeric_date(m) if _BEFORE_A_DATE.search(before(m)) else None,
        )
        self.add(rf"(\d|\d{TH}){DASH}(?={_MONTH}\ \d)", r"\1 to ")
        self.add(rf"{START}{day}{last}\ (?:of\ )?(?P<month>{_MONTH})(?!\w|\ {_DAY}\b){year}", self._day_first)
        self.add(rf"\b(?P<month>{_MONTH})\ {day}{last}{END}(?!\ ?{_HALF_DAY}|%){year}", self._month_first)
        self.add(rf"\b({_MONTH}),?\ ({YEAR}){END}", lambda m: f"{_month(m[1])} {self._numerals.pairs(m[2])}")
        self.add(rf"\b((?i:in|of|by|since|until|from|to|last|next)\ )({_MONTH})(?<=\.)", lambda m: m[1] + _month(m[2]))
        self.add(rf"{START}({_CLOCK}|\d\d?(?={DASH}\d[\d:]*\ ?{_HALF_DAY})){DASH}(?={_CLOCK})", self._from_time)
        self.add(
            rf"{START}(?P<clock>{_CLOCK})(?P<utc>Z\b)?(?:(?<=\.)|{END})(?P<suffix>\ o['’]clock\b|\ ?(?:hrs|h)\b)?",
            self._time,
        )

    def _first_weekday(self, match: Match) -> str:
        return f"{words.WEEKDAYS.get(match[1], match[1])} to "

    def _weekday(self, match: Match) -> str | None:
        dated = re.match(rf",? (?:{_MONTH}|\d)", after(match)) or re.search(r"day (?:to|and|through) $", before(match))
        return words.WEEKDAYS[match[1]] if dated or match[1] not in ("Mon", "Wed", "Sat", "Sun", "Thu") else None

    def _numeric_date(self, match: Match) -> str | None:
        parts = match.groupdict()
        if "a" in parts:
            month, day = int(parts["a"]), int(parts["b"])
            if month > 12 or (day <= 12 and not (self._american and match[2] != ".")):
                month, day = day, month
        else:
            month, day = int(parts["month"]), int(parts["day"])
        if not (1 <= month <= 12 and 1 <= day <= 31):
            return None
        name, ordinal = words.MONTHS[month - 1], self._numerals.ordinal(day)
        spoken = f"{name} {ordinal}" if self._american else f"{_the(match)}{ordinal} of {name}"
        return spoken + self._year_of(match) + (" at " if parts.get("time") else "")

    def _day_first(self, match: Match) -> str:
        return f"{_the(match)}{self._days(match, 'to the')} of {_month(match['month'])}{self._year_of(match)}"

    def _month_first(self, match: Match) -> str | None:
        if before(match).lower().endswith("in ") and match[0][-1].isdecimal() and PLURAL_NOUN.match(after(match)):
            return None
        return f"{_month(match['month'])} {self._days(match, 'to')}{self._year_of(match)}"

    def _days(self, match: Match, to: str) -> str:
        return f" {to} ".join(self._numerals.ordinal(day) for day in match.group("day", "last") if day)

    def _year_of(self, match: Match) -> str:
        if not (year := match.groupdict().get("year")):
            return ""
        spoken = self._numerals.pairs(year) if len(year) == 4 else self._numerals.two_digits(int(year))
        return f", {spoken or 'two thousand'}"

    def _from_time(self, match: Match) -> str:
        return f"{match[1].rstrip('.')} {'and' if before(match).lower().endswith('between ') else 'to'} "

    def _time(self, match: Match) -> str:
        numerals = self._numerals
        hour, minute, second, *_ = *map(int, re.findall(r"\d+", match["clock"])), 0, 0
        half = re.search("(?i)[ap]", match["clock"])
        timed = half or match["utc"] or re.search(r"\b(?:at|is|until|by) $", before(match))
        if match["clock"].count(":") == 2 and not timed and hour < 10:
            parts = zip((hour, minute, second), ("hour", "minute", "second"), strict=True)
            return " ".join(f"{numerals.cardinal(n)} {inflect(unit, n == 1)}" for n, unit in parts if n) or "zero"
        if minute or half:
            clock_hour = 12 if hour == 0 and (half or timed) else hour
            spoken = f"{numerals.cardinal(clock_hour)} {numerals.two_digits(minute)}".strip()
        elif hour in (0, 24):
            spoken = "midnight"
        else:
            spoken = f"{numerals.cardinal(hour)} " + ("hundred" if hour > 12 else "o'clock")
        if second:
            spoken += f" and {numerals.cardinal(second)} {inflect('second', second == 1)}"
        return spoken + (f" {half[0].upper()}-M" if half else "") + (" U T C" if match["utc"] else "")
