"""Tokenizes prompts so that a caller's text never becomes a control token, whatever it spells."""

import re
import secrets
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from itertools import groupby

from tokenizers import AddedToken, Encoding, Tokenizer

Prompt = Sequence[str | int]
"""Plain text, and the ids of control tokens. Neighbouring strings are tokenized as one."""

_TAG = re.compile(r"<.+>|\[.+\]", re.DOTALL)
# Some vocabularies (Gemma's, for one) have HTML tags as added tokens that are ordinary text.
_HTML = re.compile(
    r"</?(?:[abisu]|blockquote|body|br|caption|code|div|em|footer|h[1-6]|html|iframe|img|li|span|strong|su[bp]"
    r"|table|tbody|t[dhr]|tfoot|thead|[ou]l)>"
)


class PromptTokenizer:
    """Encodes a `Prompt`. Unless its text contains a control token, the ids equal `tokenizer`'s for the whole."""

    def __init__(self, tokenizer: Tokenizer, template: str = "", allowed: Collection[str] = ()) -> None:
        """`template` is the chat template's source. `allowed` are tags that the model lets its users write."""
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer
        self._added: dict[int, AddedToken] = tokenizer.get_added_tokens_decoder()
        self._control_texts = {
            token_id: token.content
            for token_id, token in self._added.items()
            if token.content not in allowed and _is_control(token, template)
        }
        self.control_tokens = {text: token_id for token_id, text in self._control_texts.items()}
        self._control = re.compile(f"({trie_pattern(self.control_tokens)})")

    def parse(self, trusted: str) -> list[str | int]:
        """Split text from omnirt or a template into plain text and control tokens. Never pass a caller's text."""
        pieces = enumerate(self._control.split(trusted))
        return [self.control_tokens[piece] if index % 2 else piece for index, piece in pieces if piece]

    def format(self, trusted: str, text: str) -> list[str | int]:
        """Parse `trusted`, and put a caller's `text` in place of its `{}`."""
        before, after = trusted.split("{}")
        return [*self.parse(before), text, *self.parse(after)]

    def text(self, prompt: Prompt) -> str:
        return "".join(piece if isinstance(piece, str) else self._control_texts[piece] for piece in prompt)

    def encode(self, prompt: Prompt) -> list[int]:
        """Return the token ids, without the special tokens that the tokenizer's post-processor would add."""
        expected, at = {}, 0  # the prompt's control tokens, by character offset
        for piece in prompt:
            if isinstance(piece, int):
                expected[at] = piece
            at += len(piece if isinstance(piece, str) else self._control_texts[piece])
        encoding = _encode(self._tokenizer, self.text(prompt))
        token_ids: list[int] = encoding.ids
        # The result is checked, not the text, because a normalizer can make a control token of other characters.
        for index, token_id in enumerate(token_ids):
            if token_id in self._control_texts and token_id not in map(expected.get, range(*_span(encoding, index))):
                return self._strict.encode(prompt)
        return token_ids

    def count_plain_control_tokens(self, token_ids: Sequence[int]) -> Counter[str]:
        """Count the control tokens that an encoded prompt contains as plain text."""
        runs = [list(run) for is_control, run in groupby(token_ids, self._control_texts.__contains__) if not is_control]
        return Counter(token for run in runs for token in self._control.findall(self._tokenizer.decode(run)))

    @cached_property
    def _strict(self) -> "_StrictTokenizer":
        return _StrictTokenizer(self._tokenizer, self._added, self._control_texts)


class _StrictTokenizer:
    """The same vocabulary with a secret alias for each control token, so that no text can produce one."""

    def __init__(self, original: Tokenizer, added: dict[int, AddedToken], control_ids: Collection[int]) -> None:
        self._tokenizer = Tokenizer(original.model)  # shared, not copied
        self._tokenizer.normalizer, self._tokenizer.pre_tokenizer = original.normalizer, original.pre_tokenizer
        secret = secrets.token_hex(16)
        self._alias = {token_id: f"\0{secret}{token_id}\0" for token_id in control_ids}
        tokens = added | {
            token_id: AddedToken(alias, lstrip=added[token_id].lstrip, rstrip=added[token_id].rstrip, normalized=False)
            for token_id, alias in self._alias.items()
        }
        self._tokenizer.add_tokens(list(tokens.values()))
        self._original_id = {self._tokenizer.token_to_id(token.content): key for key, token in tokens.items()}
        self._added = added

    def encode(self, prompt: Prompt) -> list[int]:
        text = "".join(piece if isinstance(piece, str) else self._alias[piece] for piece in prompt)
        encoding, token_ids = _encode(self._tokenizer, text), []
        for index, token_id in enumerate(encoding.ids):
            if token_id in self._original_id:
                token_ids.append(self._original_id[token_id])
            elif token_id in self._alias:
                token_ids += self._encode_as_text(token_id, text[slice(*_span(encoding, index))])
            else:
                token_ids.append(token_id)
        return token_ids

    def _encode_as_text(self, token_id: int, source: str) -> list[int]:
        """Encode a control token by characters. A Unigram model has them as pieces, and matches them anyway."""
        normalizer, spelling = self._tokenizer.normalizer, self._added[token_id].content
        if spelling not in (normalizer.normalize_str(source) if normalizer else source):
            return [token_id]  # `<unk>`, for characters that the vocabulary lacks
        return [token.id for character in spelling for token in self._tokenizer.model.tokenize(character)]


def split_prompt(prompt: Prompt, separator: str | int) -> list[list[str | int]]:
    """Split a prompt at each occurrence of a text or of a control token."""
    parts: list[list[str | int]] = [[]]
    for piece in prompt:
        if isinstance(piece, str) and isinstance(separator, str):
            first, *rest = piece.split(separator)
            parts[-1].append(first)
            parts += [[text] for text in rest]
        elif piece == separator:
            parts.append([])
        else:
            parts[-1].append(piece)
    return parts


def trie_pattern(texts: Iterable[str]) -> str:
    """Return a regex for the longest match among `texts`. As a trie, it searches for thousands as fast as for one."""
    ordered = sorted(texts)
    branches = [
        re.escape(first) + trie_pattern(text[1:] for text in group)
        for first, group in groupby(filter(None, ordered), lambda text: text[0])
    ]
    if not branches:
        return "" if ordered else "(?!)"
    return f"(?:{'|'.join(branches)}){'' if ordered[0] else '?'}"


def _is_control(token: AddedToken, template: str) -> bool:
    """Whether a token shapes a prompt. Some, like `<tool_call>`, are not flagged special, so that they are decoded."""
    text: str = token.content.strip()
    if token.special:
        return bool(text)
    if text in template and any(map(str.isalpha, text)) and not text.isalnum():
        return True
    return bool(_TAG.fullmatch(text)) and not _HTML.fullmatch(text)


def _encode(tokenizer: Tokenizer, text: str) -> Encoding:
    # Unlike `encode`, the batch call lets other threads run meanwhile.
    return tokenizer.encode_batch([text], add_special_tokens=False)[0]


def _span(encoding: Encoding, index: int) -> tuple[int, int]:
    return encoding.token_to_chars(index) or (0, 0)
