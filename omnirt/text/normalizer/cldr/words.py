"""Per-language data that CLDR lacks: how clock times and cents are read, and how ordinals are marked."""

from dataclasses import dataclass

from omnirt.text.normalizer.rules import parse_table


@dataclass(frozen=True, slots=True)
class Style:
    """How one language reads times, money and ordinals."""

    # {h} and {m} are numbers, {mm} has its leading zero, and {hours} and {minutes} come with their unit.
    on_the_hour: str = "{h}"
    time: str = "{h} {mm}"
    hour_form: str = "numbering"  # CLDR's rule set, less "spellout-"
    minute_form: str = "numbering"
    after_time: str = "h"  # a pattern
    with_cents: str = "{major} {minor}"
    cents: str = ""  # of a dollar or a euro, where they stand alone
    to: str = "–"  # in a range
    of: str = ""  # between "million" and a currency
    ordinal_suffix: str = ""  # a pattern
    feminine: str = ""  # currencies
    abbreviations: str = ""


_FEMININE = "cardinal-feminine"
_LATIN_ORDINAL = r"\.?(?:[ºª]s?|er\b)|°(?=\ [a-z]{3})"
STYLES = {
    "af": Style("{h} uur", ordinal_suffix="ste|de"),
    "ar": Style(time="{h} و {minutes}", with_cents="{major} و {minor}"),
    "bg": Style("{hours}", "{h} и {m}", after_time=r"ч\.?|часа", ordinal_suffix="-?[врмт][иао]"),
    "ca": Style(
        "{h} en punt", "{h} i {m}", _FEMININE, with_cents="{major} amb {minor}", cents="cèntims", of="de ",
        ordinal_suffix="[rntèa]", feminine="GBP INR",
    ),
    "cs": Style("{hours}", "{hours} {minutes}", _FEMININE, _FEMININE, r"hodin|hod\.?|h", feminine="CZK GBP"),
    "de": Style(
        "{h} Uhr", "{h} Uhr {m}", "cardinal-masculine", after_time="Uhr|h", cents="Cent", to="bis",
        abbreviations="""
            Dr.: Doktor, Prof.: Professor, Hr.: Herr, Nr.: Nummer, z.B. z._B.: zum Beispiel, d.h. d._h.: das heißt
            u.a. u._a.: unter anderem, bzw.: beziehungsweise, usw.: und so weiter, ca.: circa, ggf.: gegebenenfalls
            evtl.: eventuell, inkl.: inklusive, zzgl.: zuzüglich, vgl.: vergleiche, Str.: Straße, Abs.: Absatz
            Tel.: Telefon, Mio.: Millionen, Mrd.: Milliarden, v._Chr.: vor Christus, n._Chr.: nach Christus
        """,
    ),
    "el": Style("{h}", "{h} και {m}", _FEMININE, with_cents="{major} και {minor}", ordinal_suffix="ος|η|ο"),
    "es": Style(
        "{h} en punto", "{h} y {m}", _FEMININE, after_time=r"horas|hrs?\b\.?|hs|h", with_cents="{major} con {minor}",
        cents="céntimos", to="a", of="de ", ordinal_suffix=rf"{_LATIN_ORDINAL}|[rdtvmn][oa]", feminine="GBP INR",
        abbreviations="""
            Sr.: señor, Sra.: señora, Srta.: señorita, Dr.: doctor, Dra.: doctora, Ud.: usted, Uds.: ustedes
            Av. Avda.: avenida, pág.: página, núm. n.º: número, p._ej.: por ejemplo, EE._UU. EE.UU.: Estados Unidos
        """,
    ),
    "fa": Style(time="{h} و {minutes}", with_cents="{major} و {minor}"),
    "fr": Style(
        "{hours}", "{hours} {m}", _FEMININE, _FEMININE, "heures?|h", cents="centimes", to="à", of="de ",
        ordinal_suffix="(?:i?ème|eme|i?ère|er|re|e|ᵉʳ?)s?", feminine="GBP INR",
        abbreviations="""
            Mme Mme.: madame, Mlle Mlle.: mademoiselle, Dr Dr.: docteur, n° N° nº: numéro, p._ex.: par exemple
            av._J.-C.: avant Jésus-Christ, apr._J.-C.: après Jésus-Christ, env.: environ
        """,
    ),
    "he": Style(time="{h} ו{m}"),
    "hi": Style("{h} बजे", "{h} बजकर {m} मिनट", after_time="बजे", ordinal_suffix="वाँ|वां|वीं|वें"),
    "hu": Style("{h} óra", "{h} óra {m}", after_time="óra"),
    "id": Style(time="{h} lewat {m}"),
    "it": Style(
        "{h}", "{h} e {m}", _FEMININE, with_cents="{major} e {minor}", cents="centesimi", to="a", of="di ",
        ordinal_suffix=_LATIN_ORDINAL, feminine="GBP INR",
        abbreviations="Sig. sig.: signor, Sig.ra sig.ra: signora, Dott. dott.: dottor, Dott.ssa dott.ssa: dottoressa",
    ),
    "ja": Style("{h}時", "{h}時{m}分", with_cents="{major}{minor}セント"),
    "ko": Style("{h} 시", "{h} 시 {m} 분", "cardinal-native-attributive", "cardinal-sinokorean"),
    "lb": Style("{h} Auer", "{h} Auer {m}", _FEMININE, after_time="Auer"),
    "nl": Style("{h} uur", "{h} uur {m}", after_time="uur|u", cents="cent", to="tot", ordinal_suffix="ste|de|e"),
    "pl": Style(hour_form="ordinal-feminine"),
    "pt": Style(
        "{hours}", "{h} e {m}", _FEMININE, after_time="horas?|h", with_cents="{major} e {minor} centavos",
        cents="centavos", to="a", of="de ", ordinal_suffix=_LATIN_ORDINAL, feminine="GBP INR",
        abbreviations="Sr.: senhor, Sra.: senhora, Dr.: doutor, Dra.: doutora, Av.: avenida, n.º nº: número",
    ),
    "ro": Style("{h}", "{h} și {m}", with_cents="{major} și {minor}", of="de "),
    "ru": Style(
        "{hours}", "{hours} {minutes}", minute_form=_FEMININE, after_time=r"час(?:а|ов)?|ч\.?", feminine="UAH INR",
        ordinal_suffix="-(?:[ыои]?й|[ая]?я|[оыеь]?е|[ое]?го|[ое]?му|[оые]?м|у?ю|ы?х)",
        abbreviations="ул.: улица, т.е. т._е.: то есть, т.д. т._д.: так далее, т.к. т._к.: так как, №: номер",
    ),
    "sk": Style("{hours}", "{hours} {minutes}", _FEMININE, _FEMININE, r"hodín|hod\.?|h", feminine="CZK GBP"),
    "sv": Style(ordinal_suffix=":[ae]"),
    "sw": Style(time="{h} na dakika {m}"),
    "th": Style("{h} นาฬิกา", "{h} นาฬิกา {m} นาที", after_time=r"น\."),
    "uk": Style(
        "{h} година", hour_form="ordinal-feminine", minute_form=_FEMININE, after_time=r"год\.?", feminine="UAH INR",
        ordinal_suffix="-(?:[штмг]?[иі]?й|[штмг]?[ае]|т?[яє]|о?го|о?му)",
    ),
    "vi": Style("{h} giờ", "{h} giờ {m}", after_time="giờ|h"),
}  # fmt: skip

CURRENCIES = parse_table("""
    $ US$ USD: USD, € EUR: EUR, £ GBP: GBP, ¥ JPY: JPY, CNY: CNY, ₹ INR: INR, ₩ KRW: KRW, ₽ RUB руб. руб: RUB
    R$ BRL: BRL, CHF: CHF, ₺ TL: TRY, ₴ грн. грн: UAH, zł PLN: PLN, Kč CZK: CZK, Ft HUF: HUF, лв. лв: BGN
    ₪: ILS, ₫: VND, ฿: THB, CAD: CAD, AUD: AUD, MXN: MXN, SEK: SEK, NOK: NOK, DKK: DKK, RON lei: RON
""")
# A sign is read without a country. The word that two currencies' names share is the noun:
# "dollars" of "dollars des États-Unis".
NAMESAKES = parse_table("""
    USD: CAD, GBP: EGP, RUB: BYN, SEK DKK CZK ISK: NOK, NOK: SEK, MXN ARS: CLP, INR NPR: PKR, KRW: KPW
""")
COMPOUNDING = ("kk", "ku", "tr", "uz")  # Their noun has an ending that needs the country.
# For a language whose currency has no namesake: the index of the noun in the currency's name.
NOUNS = {
    ("pl", "PLN"): 0,
    ("pt", "BRL"): 0,
    ("ro", "RON"): 0,
    ("vi", "VND"): 0,
    ("hu", "HUF"): -1,
    ("uk", "UAH"): -1,
    ("bg", "BGN"): -1,
}
UNITS = parse_table("""
    km км: length-kilometer, m м: length-meter, cm см: length-centimeter, mm мм: length-millimeter
    kg кг: mass-kilogram, g: mass-gram, mg мг: mass-milligram, L л: volume-liter, ml mL мл: volume-milliliter
    km/h км/ч: speed-kilometer-per-hour, m/s м/с: speed-meter-per-second, m² м²: area-square-meter
    km² км²: area-square-kilometer, m³ м³: volume-cubic-meter, °C °_C ºC: temperature-celsius
    °F: temperature-fahrenheit, kW кВт: power-kilowatt, kWh: energy-kilowatt-hour
    MB: digital-megabyte, GB: digital-gigabyte, TB: digital-terabyte
""")
