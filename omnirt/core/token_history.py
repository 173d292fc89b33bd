"""A request's tokens and media, from which its KV can always be recomputed."""

from array import array
from bisect import bisect_left, bisect_right
from hashlib import blake2b

from msgspec.structs import replace

from omnirt.protocol.stage import MultiModalItem, TokenInputs


class TokenHistory:
    """The prompt and the generated tokens of one request, with the block hashes for the prefix cache."""

    __slots__ = ("_hashes", "_media", "context", "has_media", "token_ids")

    def __init__(self) -> None:
        self.token_ids: list[int] = []
        self.context: MultiModalItem | None = None
        self.has_media = False  # a context counts too
        self._media: list[MultiModalItem] = []
        self._hashes: list[bytes] = []

    def __len__(self) -> int:
        return len(self.token_ids)

    def extend(self, inputs: TokenInputs) -> None:
        if inputs.media or inputs.context is not None:
            self._add_media(inputs)
        self.token_ids += inputs.token_ids

    def to_inputs(self) -> TokenInputs:
        return TokenInputs(list(self.token_ids), list(self._media), self.context)

    def media_in(self, start: int, end: int) -> list[MultiModalItem]:
        """Return the context, if any, and then the media items that overlap positions `start` to `end`."""
        items = [] if self.context is None else [self.context]
        if self._media:
            first = bisect_right(self._media, start, key=lambda item: item.offset + item.length)
            items += self._media[first : bisect_left(self._media, end, key=lambda item: item.offset)]
        return items

    def block_hashes(self, num_tokens: int, block_size: int) -> list[bytes]:
        """Hash each full block of the first `num_tokens` tokens. A hash covers all tokens and media up to its end."""
        while (end := (len(self._hashes) + 1) * block_size) <= num_tokens:
            digest = blake2b(self._hashes[-1] if self._hashes else b"", digest_size=20)
            digest.update(array("q", self.token_ids[end - block_size : end]))
            for item in self.media_in(end - block_size, end):
                if item.key is None:
                    return self._hashes[:]
                digest.update(array("q", [item.offset, item.length, len(item.key)]).tobytes() + item.key)
            self._hashes.append(digest.digest())
        return self._hashes[: num_tokens // block_size]

    def _add_media(self, inputs: TokenInputs) -> None:
        self.has_media = True
        if inputs.context is not None:
            if self.token_ids:
                raise ValueError("a context can only come with a prompt's first tokens")
            self.context = inputs.context
        end = 0
        for item in inputs.media:
            if item.offset < end or not 0 < item.length <= len(inputs.token_ids) - item.offset:
                raise ValueError(f"media at position {item.offset} overlaps the previous item or is outside its tokens")
            end = item.offset + item.length
            self._media.append(replace(item, offset=len(self.token_ids) + item.offset))
