"""Text normalization for speech: writes out amounts, times and dates as a person would say them.

Start with `load_normalizer` below, and then `rules.Normalizer`, which each language extends.
"""

from collections.abc import Callable
from functools import cache

from omnirt.text.normalizer.rules import Normalizer

_WARM_UP = "Dr. A, 1.5 km, $2.50, 3 €, 4%, 9:30, 2020-01-05, 2nd."


@cache
def load_normalizer(language: str) -> Callable[[str], str]:
    """Return the normalizer for a code such as `de` or `en_GB`. The first call is slow, so make it at start-up."""
    normalizer: Normalizer
    match language.partition("_")[0]:
        case "en":
            from omnirt.text.normalizer.english import EnglishNormalizer

            normalizer = EnglishNormalizer(language)
        case "zh":
            from omnirt.text.normalizer.chinese import ChineseNormalizer

            normalizer = ChineseNormalizer(language)
        case _:
            from omnirt.text.normalizer.cldr.normalizer import CldrNormalizer

            normalizer = CldrNormalizer(language)
    normalizer(_WARM_UP)
    return normalizer
