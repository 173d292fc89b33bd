"""Guesses a text's language, for a voice that speaks several."""

import regex

_SCRIPTS = {"ja": r"[\p{Hiragana}\p{Katakana}]", "ko": r"\p{Hangul}", "zh": r"\p{Han}", "ru": r"\p{Cyrillic}"}
# English comes first, and wins a tie.
_COMMON_WORDS = {
    language: frozenset(words.split())
    for language, words in {
        "en": """the a an and or of to in on at for with from by is are was were be it this that you i we he she they
            my your not no have has do will can what costs about me so as""",
        "de": """der die das den dem des ein eine einen und oder ist sind war wir ich sie es er nicht mit von für auf um
            am im zu bis uhr kostet hat haben sich bitte ja nein guten danke heute in an so""",
        "fr": """le la les un une des du de et ou est sont il elle nous vous je ne pas pour avec dans sur au aux ce que
            qui à ça coûte c l d j qu en bonjour merci oui a on me se""",
        "es": """el la los las un una de del y o es son en que por para con no se su al a lo está cuesta hola gracias sí
            muy hay me mi hoy""",
        "it": """il lo la gli le un una di del della e è sono che per con non si al alle da costa ciao grazie sì ho ha
            ci a in i l mi oggi""",
    }.items()
}
_OWN_LETTERS = {"de": "äöüß", "fr": "çêâîôûœ", "es": "ñ¿¡áíóú", "it": "ìò"}
LANGUAGES = (*_COMMON_WORDS, *_SCRIPTS)


def guess_language(text: str, default: str = "en") -> str:
    """Return the likeliest of `LANGUAGES`, or `default` for a text with no evidence, such as a bare number."""
    for language, script in _SCRIPTS.items():
        if regex.search(script, text):
            return language
    words = regex.findall(r"[¿¡]|\b\p{L}+\b", text)
    # A capitalized word after the first is likely a name, which is no evidence: "Los Angeles", "Müller".
    words = [word.lower() for word in words[:1]] + [word for word in words[1:] if word.islower() or word in "¿¡I"]
    scores = {
        language: sum(
            word.lower() in common or not set(word).isdisjoint(_OWN_LETTERS.get(language, "")) for word in words
        )
        for language, common in _COMMON_WORDS.items()
    }
    best = max(scores, key=lambda language: (scores[language], language == default))
    return best if scores[best] else default
