"""Ordinals that CLDR lacks, and the ending that a German one takes."""

import re
from collections.abc import Callable

# The masculine, from first to nineteenth and then the tens.
_ORDINALS = {
    "cs": """první druhý třetí čtvrtý pátý šestý sedmý osmý devátý desátý jedenáctý dvanáctý třináctý čtrnáctý
        patnáctý šestnáctý sedmnáctý osmnáctý devatenáctý dvacátý třicátý čtyřicátý padesátý šedesátý sedmdesátý
        osmdesátý devadesátý""",
    "et": """esimene teine kolmas neljas viies kuues seitsmes kaheksas üheksas kümnes üheteistkümnes kaheteistkümnes
        kolmeteistkümnes neljateistkümnes viieteistkümnes kuueteistkümnes seitsmeteistkümnes kaheksateistkümnes
        üheksateistkümnes kahekümnes kolmekümnes neljakümnes viiekümnes kuuekümnes seitsmekümnes kaheksakümnes
        üheksakümnes""",
    "is": """fyrsti annar þriðji fjórði fimmti sjötti sjöundi áttundi níundi tíundi ellefti tólfti þrettándi fjórtándi
        fimmtándi sextándi sautjándi átjándi nítjándi tuttugasti þrítugasti fertugasti fimmtugasti sextugasti
        sjötugasti áttugasti nítugasti""",
    "pl": """pierwszy drugi trzeci czwarty piąty szósty siódmy ósmy dziewiąty dziesiąty jedenasty dwunasty trzynasty
        czternasty piętnasty szesnasty siedemnasty osiemnasty dziewiętnasty dwudziesty trzydziesty czterdziesty
        pięćdziesiąty sześćdziesiąty siedemdziesiąty osiemdziesiąty dziewięćdziesiąty""",
    "sk": """prvý druhý tretí štvrtý piaty šiesty siedmy ôsmy deviaty desiaty jedenásty dvanásty trinásty štrnásty
        pätnásty šestnásty sedemnásty osemnásty devätnásty dvadsiaty tridsiaty štyridsiaty päťdesiaty šesťdesiaty
        sedemdesiaty osemdesiaty deväťdesiaty""",
    "sl": """prvi drugi tretji četrti peti šesti sedmi osmi deveti deseti enajsti dvanajsti trinajsti štirinajsti
        petnajsti šestnajsti sedemnajsti osemnajsti devetnajsti dvajseti trideseti štirideseti petdeseti šestdeseti
        sedemdeseti osemdeseti devetdeseti""",
    "uk": """перший другий третій четвертий п'ятий шостий сьомий восьмий дев'ятий десятий одинадцятий дванадцятий
        тринадцятий чотирнадцятий п'ятнадцятий шістнадцятий сімнадцятий вісімнадцятий дев'ятнадцятий двадцятий
        тридцятий сороковий п'ятдесятий шістдесятий сімдесятий вісімдесятий дев'яностий""",
}
# By form, what replaces a masculine ending. The first match applies.
_ENDINGS = {
    "cs": {"feminine": "ý:á", "neuter": "ý:é", "masculine-genitive": "ý:ého í:ího"},
    "pl": {
        "feminine": "y:a gi:ga i:ia",
        "neuter": "y:e i:ie",
        "masculine-genitive": "y:ego i:iego",
        "feminine-locative": "y:ej i:iej",
    },
    "sk": {"feminine": "ý:á y:a í:ia", "neuter": "ý:é y:e í:ie", "masculine-genitive": "ý:ého y:eho í:ieho"},
    "sl": {"masculine-genitive": "i:ega"},
    "uk": {
        "feminine": "ий:а ій:я",
        "feminine-locative": "ий:ій",
        "neuter": "ий:е ій:є",
        "masculine-genitive": "ий:ого ій:ього",
        "masculine-dative": "ий:ому ій:ьому",
    },
}
_PREPOSITION = r"\b(?:in|an|auf|aus|bei|mit|nach|seit|von|vor|zu|ab|unter|während|wegen|anfang|ende)"
_POSSESSIVE = r"\b(?:[msdk]?ein|ihr|unser)"
_NEUTER = r"(?:mal|jahr|kind|buch|spiel|kapitel|quartal|jahrhundert|tor|stockwerk|geschoss|semester|album|reich|chen)$"


def missing_ordinals(language: str, value: int, cardinal: Callable[[int], str]) -> dict[str, str]:
    """Return the forms of an ordinal below 100, keyed by the names that CLDR's rule sets would have."""
    if language not in _ORDINALS or not 0 < value < 100:
        return {}
    words, (tens, ones) = _ORDINALS[language].split(), divmod(value, 10)
    parts = [words[value - 1]] if value < 20 else [words[17 + tens], *words[ones - 1 : ones]]
    if len(parts) > 1:
        parts = {
            "et": [parts[0].removesuffix("s"), parts[1]],
            "is": [parts[0], "og", parts[1]],
            "sl": [f"{cardinal(ones)}in{parts[0]}"],
            "uk": [cardinal(10 * tens), parts[1]],
        }.get(language, parts)
    return {
        f"ordinal-{form}": " ".join(_decline(part, endings) for part in parts)
        for form, endings in ({"masculine": ""} | _ENDINGS.get(language, {})).items()
    }


def _decline(word: str, endings: str) -> str:
    for old, new in (ending.split(":") for ending in endings.split()):
        if word.endswith(old):
            return word.removesuffix(old) + new
    return word


def german_ending(before: str, noun: str) -> str:
    """Return the ending after "dritte", from the preceding article or else from the noun's likely gender."""
    before, noun = before.lower(), noun.lower()
    if re.search(
        rf"(?:\b(?:[aiv]m|vom|zu[mr]|beim|de[mns]|jede[mn])|{_PREPOSITION} der|{_POSSESSIVE}e[mnrs]) $", before
    ):
        return "n"
    if re.search(r"\b(?:am|vom|zum|den|dem) \w+ten (?:bis|und|oder) $", before):
        return "n"
    if re.search(rf"(?:\b(?:der|die|das|ins|jede[rs]?)|{_POSSESSIVE}e) $", before):
        return ""
    if re.search(r"(?:e|ung|heit|keit|ion|liga|schaft|zeit)$", noun):
        return ""
    if re.search(r"\b(?:bis|für) $", before):
        return "n"
    return "m" if re.search(rf"{_PREPOSITION} $", before) else "s" if re.search(_NEUTER, noun) else "r"
