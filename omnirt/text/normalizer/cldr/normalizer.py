"""The normalizer for any language in Unicode's CLDR: money, times, dates, units and ordinals.

Plain numbers are left alone, since voices read them well.
"""

import datetime
import re
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal

from babel import Locale, UnknownLocaleError
from babel.core import get_global
from babel.dates import format_date, get_month_names
from babel.numbers import get_currency_name, get_currency_symbol, get_decimal_symbol, get_territory_currencies
from babel.units import format_unit
from unicode_rbnf import RbnfEngine
from unicode_rbnf.engine import RbnfError

from omnirt.text.abbreviations import AFTER_AN_ORDINAL
from omnirt.text.normalizer.cldr import words
from omnirt.text.normalizer.cldr.ordinals import german_ending, missing_ordinals
from omnirt.text.normalizer.rules import ROMAN, Match, Normalizer, after, any_of, before, parse_table, roman_value
from omnirt.text.segmenter import ORDINAL_STOP

_START, _END = r"(?<![A-Za-z\d])(?<!\d[.,:/])", r"(?![A-Za-z\d]|[.,:/]\d)"
_NUMBER = r"(?:[1-9]\d{0,2}(?:[\ .,'’]\d{3}(?!\d)){1,4}|\d{1,15})(?:[.,]\d{1,9})?(?!\d)"
_HOUR, _MINUTE = r"(?P<hour>2[0-4]|[01]?\d)", r"(?P<minute>[0-5]\d)"
_BEFORE_A_TIME = re.compile(r"\b(?:kl\.?|klo|klokk(?:en|an)|kell|ore|alle|pukul|jam|saat|godz\.?|godzinie) $", re.I)
_SCALES = (10**3, 10**6, 10**9, 10**12)
# The forms to prefer where nothing shows a gender or a case.
_PLAIN_ORDINALS = ("ordinal", "ordinal-masculine", "ordinal-common")


class CldrNormalizer(Normalizer):
    def __init__(self, language: str) -> None:
        super().__init__(language)
        self._base = base = language.partition("_")[0]
        self._style = style = words.STYLES.get(base, words.Style())
        if (locale := _locale(language)) is not None:
            self._locale, self._engine = locale, _engine(language)
            self._point = get_decimal_symbol(locale)
            self._months = any_of(get_month_names("wide", locale=locale).values())
            self._add_dates_and_times()
            self._add_amounts()
            self._add_ordinals()
        if short := parse_table(style.abbreviations):
            self.add(rf"(?<![\w.]){any_of(short)}(?![^\W\d])", lambda m: f"{short[m[0]]} ")
        self.drop_inner_stops()

    def _add_dates_and_times(self) -> None:
        self.add(rf"{_START}(?P<y>\d{{4}})-(?P<m>\d\d)-(?P<d>\d\d){_END}", self._date)
        self.add(rf"{_START}(?P<d>\d\d?)(\.\ ?|/)(?P<m>\d\d?)\2(?P<y>[12]\d{{3}}){_END}", self._date)
        self.add(rf"(\d[:.h]\d\d|\dh)\ ?[-–]\ ?(?={_HOUR}[:.h])", rf"\1 {self._style.to} ")
        unit = rf"(?P<unit>\ ?(?:{self._style.after_time})(?!\w))"
        self.add(rf"{_START}{_HOUR}(?P<sign>[:.]){_MINUTE}(?::00)?(?!\d|[.,:]\d){unit}?", self._time)
        if self._base in ("fr", "pt", "vi", "nl"):
            self.add(rf"{_START}{_HOUR}(?P<sign>\ ?[hu])(?:\ ?{_MINUTE}(?:min)?)?(?!\w|['’])(?P<unit>)", self._time)
        if self._base == "fr":
            self.add(r"(?<![\w.-])(?<![A-Z]\.\ )M\.(?=\ [A-ZÉ]\w)", "monsieur")
        if self._base == "de":
            self.add(rf"{_START}1(?=\ Uhr\b)", "ein")
            dated = rf"\b((?:[Jj]ahre?|[Ss]eit|[Vv]on|bis|{self._months})\ )"
            self.add(rf"{dated}(1[1-9])(\d\d)\b(?![.,]\d|\ [A-ZÄÖÜ€$]|\ {any_of(words.UNITS)}\b)", self._german_year)

    def _add_amounts(self) -> None:
        self._currencies = dict(words.CURRENCIES)
        likely = get_global("likely_subtags").get(self._base, "")
        for code in get_territory_currencies(self._locale.territory or likely.rpartition("_")[2])[:1]:
            sign = get_currency_symbol(code, self._locale)
            self._currencies |= {sign: code, sign.rstrip("."): code, code: code}
        self._scales = {
            written: scale
            for form in ("short", "long")
            for patterns in self._locale.compact_decimal_formats[form].values()
            for scale in _SCALES
            if (written := self._scale_word(patterns.get(str(scale)), scale))
        }
        currency = any_of(self._currencies)
        scale = rf"(?:\ ?(?P<scale>{any_of(self._scales) if self._scales else '(?!)'})(?!\w))?"
        amount = rf"(?P<amount>{_NUMBER})(?:[.,][-–]{{1,2}})?{scale}"
        measured = rf"{_NUMBER}\ ?(?:{currency}|{any_of(words.UNITS)})(?!\w)"
        self.add(rf"(?<=\d)\ ?[-–]\ ?(?={measured})", f" {self._style.to} ")
        if (minus := self._cardinal(-1).removesuffix(self._cardinal(1))).strip().isalpha():
            self.add(rf"(?<![^\s(])[-−](?={measured}|{currency}\d)", minus)
        # Between two numbers, the language's currency format decides which one a sign belongs to.
        forms = [
            rf"{_START}{amount}\ ?(?:de\ |di\ )?(?P<currency>{currency})(?![A-Za-zÀ-ӿ\d])",
            rf"(?<![A-Za-zÀ-ӿ])(?P<currency>{currency})\ ?{amount}",
        ]
        for form in reversed(forms) if self._locale.currency_formats["standard"].pattern.startswith("¤") else forms:
            self.add(form, self._money)
        self.add(rf"{_START}(?P<amount>\d{{1,6}}[.,]\d\d)\ (?P<currency>(?i:euros?))\b(?P<scale>)", self._money)
        self.add(rf"{_START}({_NUMBER})\ ?({any_of(words.UNITS)})(?![\w/'’])", self._measure)
        self.add(
            rf"{_START}(?<!\d\ )(?<!\+)[1-9]\d{{0,2}}(?:\ \d{{3}}){{1,4}}(?!\ ?\d)", lambda m: m[0].replace(" ", "")
        )

    def _add_ordinals(self) -> None:
        if suffix := self._style.ordinal_suffix:
            number = rf"\d{{1,4}}|(?![LDCM]e|Ve){ROMAN}(?=e|è|ᵉ)" if self._base == "fr" else r"\d{1,4}"
            self.add(rf"(?<!\w)(?<!\d[.,:])(?P<value>{number})(?P<suffix>{suffix})(?!\w)", self._with_suffix)
        if self._base in ("ru", "uk", "pl", "cs", "sk", "sl"):
            self.add(
                rf"{_START}(\d\d?)\.?(?=\ {self._months}a?\b)", lambda m: self._ordinal(m[1], "masculine-genitive")
            )
        if self._base == "ru":
            self.add(r"\b(\d{4})\s(года\b|году\b|г\.)", self._russian_year)
        if self._base == "de":
            self.add(rf"{_START}(\d\d?)\.(0?[1-9]|1[0-2])\.(?!\d)", self._german_day)
            self.add(r"\b([A-ZÄÖÜ][a-zäöüß]+)\ ([IVX]{2,6}|I(?=\.\ [a-z]))\.", self._german_ruler)
        if self._base in ORDINAL_STOP:
            self.add(rf"{_START}(?<!\d[-–])(\d{{1,3}}|[IVX]{{2,6}})\.(?!\d|\.)", self._with_stop)

    def _spell(self, value: int, *forms: str) -> str | None:
        """Spell `value` with the first of the rule sets `forms` that the language has."""
        for form in forms:
            if self._engine and f"spellout-{form}" in self._engine.rulesets:
                with suppress(RbnfError):
                    return self._engine.format_number(value, ruleset_names=[f"spellout-{form}"]).text
            elif form.startswith("ordinal") and (spelt := self._own_ordinals(value).get(form)):
                return spelt
        return None

    def _own_ordinals(self, value: int) -> dict[str, str]:
        return missing_ordinals(self._base, value, self._cardinal)

    def _cardinal(self, value: int, form: str = "numbering") -> str:
        return self._spell(value, form, "numbering") or str(value)

    def _ordinal(self, written: str, form: str = "") -> str | None:
        value = int(written) if written.isdecimal() else roman_value(written)
        return self._spell(value, f"ordinal-{form}", *_PLAIN_ORDINALS) if value else None

    def _value(self, written: str) -> Decimal:
        """Parse a number. A lone separator before other than three digits is a decimal point in any language."""
        parts = re.fullmatch(r"(.*)([.,])(\d+)", written)
        if parts and parts[2] not in parts[1] and (parts[2] == self._point or len(parts[3]) != 3):
            return Decimal(re.sub(r"\D", "", parts[1]) + f".{parts[3]}")
        return Decimal(re.sub(r"\D", "", written))

    def _amount(self, value: Decimal, form: str = "cardinal-masculine") -> str:
        return f"{value:f}".replace(".", self._point) if value % 1 else self._cardinal(int(value), form)

    def _date(self, match: Match) -> str | None:
        try:
            date = datetime.date(*map(int, match.group("y", "m", "d")))
        except ValueError:
            return None
        written = " ".join(format_date(date, "long", self._locale).split())
        return re.sub("^1 ", "1er ", written) if self._base == "fr" else written

    def _time(self, match: Match) -> str | None:
        if match["sign"] == "." and not (match["unit"] or _BEFORE_A_TIME.search(before(match))):
            return None
        style, hour, minute = self._style, int(match["hour"]), int(match["minute"] or 0)
        form = "cardinal-sinokorean" if self._base == "ko" and not 0 < hour <= 12 else style.hour_form
        if form == "ordinal-feminine" and re.search(r"(?i)\b(?:o|od|do|po|godzinie|об?) $", before(match)):
            form, style = "ordinal-feminine-locative", replace(style, on_the_hour="{h}")
        h, m = self._cardinal(hour, form), self._cardinal(minute, style.minute_form)
        return (style.time if minute else style.on_the_hour).format(
            h=h,
            m=m,
            mm=f"{self._cardinal(0)} {m}" if minute < 10 else m,
            hours=self._with_unit(Decimal(hour), "duration-hour", h),
            minutes=self._with_unit(Decimal(minute), "duration-minute", m),
        )

    def _with_unit(self, value: Decimal, unit: str, number: str) -> str:
        written = format_unit(value, unit, "long", "0.#########", self._locale)
        return " ".join(re.sub(r"\d+(?:\D\d+)?", number, written, count=1).split())

    def _measure(self, match: Match) -> str:
        value = self._value(match[1])
        return self._with_unit(value, words.UNITS[match[2]], self._amount(value))

    def _money(self, match: Match) -> str:
        value, sign, style = self._value(match["amount"]), match["currency"], self._style
        code = self._currencies.get(sign, "EUR")
        if match["scale"]:
            scale = self._scales[match["scale"]]
            patterns = self._locale.compact_decimal_formats["long"]
            pattern = patterns.get(self._locale.plural_form(value), patterns["other"]).get(str(scale))
            word, name = self._scale_word(pattern, scale) or match["scale"], self._name(sign, code, Decimal(100))
            gender = "feminine" if self._base == "de" or (self._base in ("ru", "uk") and scale < 10**6) else "masculine"
            return f"{self._amount(value, f'cardinal-{gender}')} {word} {self._of(name) if scale >= 10**6 else name}"
        whole, cents = divmod(value * 100, 100)
        form = "cardinal-feminine" if code in style.feminine else "cardinal-masculine"
        form = "cardinal-neuter" if self._base == "el" else form
        if not whole and cents > 1 and not cents % 1 and style.cents and code in ("USD", "EUR", "BRL"):
            return f"{self._cardinal(int(cents), form)} {style.cents}"
        if cents % 1 or (cents and not whole):
            return f"{self._amount(value)} {self._name(sign, code, value)}"
        name = self._name(sign, code, Decimal(int(whole)))
        major = f"{self._cardinal(int(whole), form)} {self._of(name) if whole and not whole % 10**6 else name}"
        return style.with_cents.format(major=major, minor=self._cardinal(int(cents))) if cents else major

    def _of(self, name: str) -> str:
        return ("d'" if self._base in ("fr", "ca") and name[0] in "aeiou" else self._style.of) + name

    def _name(self, sign: str, code: str, count: Decimal) -> str:
        name = get_currency_name(code, count, self._locale)
        if sign != code and code in words.NAMESAKES and self._base not in words.COMPOUNDING:
            other = re.split(r"[\s-]", get_currency_name(words.NAMESAKES[code], count, self._locale).casefold())
            shared = [word for word in re.split(r"[\s-]", name) if word.casefold() in other]
            return max(shared, key=len, default=name)
        return name if (noun := words.NOUNS.get((self._base, code))) is None else name.split()[noun]

    @staticmethod
    def _scale_word(pattern: object, scale: int) -> str:
        """Return the word of a pattern such as "0 Millionen", or "" if the language counts in other steps."""
        found = re.fullmatch(r"0\s?(\D+)", getattr(pattern, "pattern", "").replace("'", ""))
        return " ".join(found[1].split()) if found else ""

    def _with_suffix(self, match: Match) -> str | None:
        suffix = match["suffix"].lstrip(".:-").translate(str.maketrans("ºª°ᵉʳ", "oaoer")).rstrip("ँं")
        value = int(match["value"]) if match["value"].isdecimal() else roman_value(match["value"])
        if not value:
            return None
        if self._base == "ru" and suffix == "е" and re.match(rf" {self._months}", after(match)):
            suffix = "ое" if value % 10 != 3 else "ье"
        if self._base == "es" and suffix == "o" and re.match(r" (?!de\b|y\b|en\b)[a-z]", after(match)):
            return self._spell(value, "ordinal-masculine-adjective")
        known = [name.removeprefix("spellout-") for name in (self._engine.rulesets if self._engine else ())]
        forms = [*_PLAIN_ORDINALS, *(name for name in known if name.startswith("ordinal")), *self._own_ordinals(value)]
        spellings = (self._spell(value, form) for form in forms)
        return next((word for word in spellings if word and word.rstrip("ँं").endswith(suffix)), None)

    def _with_stop(self, match: Match) -> str | None:
        earlier, noun = before(match), re.match(r" ?(\w*)", after(match))
        assert noun is not None
        if self._base != "de":
            # Before a capital, a number more often ends a sentence than counts a name; in Turkish a verb ends it.
            is_ambiguous = noun[1][:1].isupper() and match[1].isdecimal() and self._base not in ("tr", "lb") and earlier
            if is_ambiguous or self.stop_ends_sentence(match.string, match.end()):
                return None
            return f"{match[1]}garren" if self._base == "eu" else self._ordinal(match[1])
        has_article = re.search(r"\b(?:[aiv]m|vom|zu[mr]|de[rmn]) $", earlier, re.IGNORECASE)
        if self.stop_ends_sentence(match.string, match.end()) and not has_article:
            return None
        if (ordinal := self._ordinal(match[1])) is None:
            return None
        if not earlier and noun[1] not in AFTER_AN_ORDINAL:
            return f"{ordinal}ns,"  # an item of a list
        return ordinal + german_ending(earlier, noun[1])

    def _german_day(self, match: Match) -> str | None:
        if not re.search(r"\b(?:am|vom|zum|de[rmn]|bis|ab|seit) $", before(match), re.IGNORECASE):
            return None
        ending = german_ending(before(match), "")
        return " ".join(f"{self._ordinal(part) or part}{ending}" for part in match.groups())

    def _german_year(self, match: Match) -> str:
        return f"{match[1]}{self._cardinal(int(match[2]))}hundert{self._cardinal(int(match[3])) * (match[3] != '00')}"

    def _german_ruler(self, match: Match) -> str | None:
        if match[1] in ("Der", "Die", "Das", "Den", "Dem", "Im", "Am", "Zum", "Vom"):
            return None
        if match[1] in ("Kapitel", "Teil", "Band", "Akt", "Artikel", "Phase", "Typ"):
            return f"{match[1]} {self._cardinal(roman_value(match[2]))}"
        article = "die" if match[1].endswith(("a", "beth")) else "der"
        return f"{match[1]} {article} {self._ordinal(match[2])}"

    def _russian_year(self, match: Match) -> str | None:
        is_located = match[2] == "году" or (match[2] == "г." and re.search(r"\b[Вв] $", before(match)))
        ordinal = self._ordinal(match[1], "masculine-locative" if is_located else "masculine-genitive")
        return ordinal and f"{ordinal} {'году' if is_located else 'года'}"


def _locale(language: str) -> Locale | None:
    for code in (language, language.partition("_")[0]):
        with suppress(UnknownLocaleError, ValueError):
            return Locale.parse(code)
    return None


def _engine(language: str) -> RbnfEngine | None:
    known = RbnfEngine.get_supported_languages()
    return next(
        (RbnfEngine.for_language(code) for code in (language, language.partition("_")[0]) if code in known), None
    )
