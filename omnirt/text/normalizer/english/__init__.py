"""The English normalizer. Each rule writes words, so later rules see only the digits that earlier ones left."""

import unicodedata

from omnirt.text.normalizer.english.amounts import AmountRules
from omnirt.text.normalizer.english.base import Numerals
from omnirt.text.normalizer.english.dates import DateRules
from omnirt.text.normalizer.english.names import NameRules
from omnirt.text.normalizer.english.numbers import CodeRules, NumberRules
from omnirt.text.normalizer.rules import Normalizer

_VULGAR = "¼½¾⅓⅔⅕⅖⅗⅘⅙⅚⅛⅜⅝⅞"


class EnglishNormalizer(Normalizer):
    def __init__(self, language: str) -> None:
        super().__init__(language)
        american = language in ("en", "en_US")
        numerals = Numerals(american)
        self.add(rf"(\d?)([{_VULGAR}])", lambda m: f"{m[1]} {unicodedata.normalize('NFKC', m[2])}".replace("⁄", "/"))
        for group in (NameRules, DateRules, CodeRules, AmountRules, NumberRules):
            group(self, numerals, american).add_rules()
        # The initial A needs a hyphen, or a voice takes it for the article.
        self.add(r"\bA\.\ (?=\w)", lambda m: None if self.stop_ends_sentence(m.string, m.end() - 1) else "A-")
        self.drop_inner_stops()
