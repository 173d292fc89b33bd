"""What the talker reads: its prompts, and text in pieces of the length that it was trained on."""

import re
import unicodedata
from collections.abc import Iterator

from tokenizers import Tokenizer

from omnirt.errors import InvalidRequestError
from omnirt.models.cosyvoice3.markers import ADDED, END_OF_PROMPT, TAGS
from omnirt.pipelines.speech_input import SentenceSplitter, SpeechInputProcessor
from omnirt.protocol.inputs import ReferenceAudio
from omnirt.protocol.stage import Payload, Snapshot, Update
from omnirt.text.language import LANGUAGES, guess_language
from omnirt.text.markup import without_markup
from omnirt.text.normalizer import load_normalizer
from omnirt.text.prompt_tokenizer import PromptTokenizer
from omnirt.text.pronunciations import NO_PRONUNCIATIONS, Pronunciations

PIECE, _SHORT_TAIL = 80, 20  # tokens; for Chinese, characters
LONGEST_PROMPT = 512  # tokens of a transcript or of instructions

_SYSTEM = "You are a helpful assistant."
_MARKER = re.compile("|".join(re.escape(token) for token in ADDED if token not in TAGS))
_TAG = re.compile(f"(?:{'|'.join(map(re.escape, TAGS))})(?!\\((?:https?:|[/#]))")  # but not the text of a link
# While markup is taken out, each tag hides as a character of a plane that is for private use.
_HIDDEN = {tag: chr(0x10F000 + index) for index, tag in enumerate(TAGS)}
_SHOWN = {ord(character): tag for tag, character in _HIDDEN.items()}
_HIDING = dict.fromkeys(_SHOWN, " ")  # In a caller's text they have no sound, and must not come back as tags.
_HAN = re.compile(r"[\u3400-\u9fff]")
# Ever finer ways to cut a sentence that is too long: after clauses, between words, between characters.
_PARTS = [re.compile(part) for part in (r".+?(?:[,;:](?= )|[，、；：]|$)", r" ?[^ ]+", f"{_TAG.pattern}|.")]


def load_normalizers() -> None:
    for language in LANGUAGES:
        load_normalizer(language)


def _hide_tags(text: str) -> str:
    return _TAG.sub(lambda tag: _HIDDEN[tag[0]], text)


class Script:
    def __init__(self, tokenizer: Tokenizer, pronunciations: Pronunciations = NO_PRONUNCIATIONS) -> None:
        self._pronunciations = pronunciations
        tokenizer.add_special_tokens(ADDED)
        self.vocab_size: int = 1 + max(tokenizer.get_added_tokens_decoder())
        self._tokenizer = PromptTokenizer(tokenizer, allowed=TAGS)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode([text])

    def spoken_form(self, text: str, language: str | None) -> str:
        """Without markup, with CosyVoice3's own tags, and normalised in `language` if there is one."""
        text = without_markup(_hide_tags(unicodedata.normalize("NFC", text).translate(_HIDING)))
        text = _hide_tags(self._pronunciations.apply(text))  # A pronunciation may be made of tags.
        return (load_normalizer(language)(text) if language else text).translate(_SHOWN)

    def prompt(self, reference: ReferenceAudio, instructions: str | None, normalize: bool = True) -> Payload:
        """The text before each piece, and whether the piece continues the recording."""
        given, param = reference.transcript or "", "ref_text"
        if instructed := _own_words(instructions or "", "instructions"):
            given, param = instructed, "instructions"
        given = unicodedata.normalize("NFC", _own_words(given, param))
        if normalize and not instructed and len(given) <= 16 * LONGEST_PROMPT:  # The recording says the words.
            given = load_normalizer(guess_language(given))(_hide_tags(given.translate(_HIDING))).translate(_SHOWN)
        if len(given) > 16 * LONGEST_PROMPT or len(self.encode(given)) > LONGEST_PROMPT:
            raise InvalidRequestError(f"it may have at most {LONGEST_PROMPT} tokens", param, "limit_exceeded")
        frame = f"{_SYSTEM} {{}}{END_OF_PROMPT}" if instructed else f"{_SYSTEM}{END_OF_PROMPT}{{}}"
        token_ids = self._tokenizer.encode(self._tokenizer.format(frame, given))
        return {"prompt": token_ids, "continues": bool(given) and not instructed}

    def whole(self, text: str, normalize: bool = True) -> list[str]:
        """The pieces of a caller's text."""
        language = guess_language(text)
        sentences = SentenceSplitter("sentence", language)
        written = [*sentences.write(_own_words(text, "input")), *sentences.end()]
        return self.pieces(
            [self.spoken_form(each, guess_language(each, language) if normalize else None) for each in written]
        )

    def pieces(self, sentences: list[str]) -> list[str]:
        """As many sentences in each as fit. A short last one joins the one before, since alone it is spoken badly."""
        pieces: list[str] = []
        size = 0
        for sentence in filter(_sayable, sentences):
            if sentence[-1].isalnum():
                sentence += "。" if _HAN.match(sentence[-1]) else "."
            gap = " " if pieces and not re.match(r"[。！？」』）]", pieces[-1][-1]) else ""
            for part, more in self._parts(gap + sentence, 0):
                if pieces and size + more <= PIECE:
                    pieces[-1], size = pieces[-1] + part, size + more
                else:
                    pieces.append(part)
                    size = more
        if len(pieces) > 1 and size < _SHORT_TAIL:
            pieces[-2:] = ["".join(pieces[-2:])]
        return [piece.strip() for piece in pieces if _sayable(piece)]

    def _parts(self, text: str, depth: int) -> Iterator[tuple[str, int]]:
        size = max(len(self.encode(text)), len(_HAN.findall(text)))
        if size <= PIECE or depth == len(_PARTS):
            yield text, size
        else:
            for part in _PARTS[depth].findall(text):
                yield from self._parts(part, depth + 1)


class SentenceEdge(SpeechInputProcessor):
    """A piece is spoken without knowing the others, so only a long sentence is cut: the tone would jump there."""

    def __init__(self, script: Script, options: Payload, pronunciations: Pronunciations) -> None:
        super().__init__({key: value for key, value in options.items() if key != "normalize"}, pronunciations)
        self._script, self._normalize = script, options["normalize"]
        self._spoken_in = "en"

    def sizes(self) -> tuple[int, int]:
        return 160, 280

    def clean(self, text: str) -> str:
        text = _MARKER.sub(" ", text)  # In a chat model's answer they are markup.
        self._spoken_in = guess_language(text, self._spoken_in)
        return self._script.spoken_form(text, self._spoken_in if self._normalize else None)

    def updates(self, text: str, text_end: int) -> list[Update]:
        pieces = self._script.pieces([text])
        return [
            Snapshot(self.options | {"text": piece, "text_end": text_end if number == len(pieces) else None})
            for number, piece in enumerate(pieces, 1)
        ]


def _sayable(text: str) -> bool:
    return any(character.isalnum() for character in text)


def _own_words(text: str, param: str) -> str:
    """Without the frame that the makers' examples write around them, which is added here."""
    text = text.removeprefix("\ufeff").strip()
    if param == "instructions":
        text = text.removeprefix(_SYSTEM).removesuffix(END_OF_PROMPT)
    else:
        text = text.removeprefix(_SYSTEM + END_OF_PROMPT)
    return text.strip()
