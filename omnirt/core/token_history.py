"""A request's input rows, from which its KV can always be computed again."""

from array import array
from bisect import bisect_left, bisect_right
from hashlib import blake2b

from msgspec.structs import replace

from omnirt.protocol.stage import MultiModalItem, TokenInputs


class TokenHistory:
    __slots__ = ("_keys", "_media", "context", "has_media", "token_ids")

    def __init__(self) -> None:
        self.token_ids: list[int] = []
        self.context: MultiModalItem | None = None
        self.has_media = False  # or a context
        self._media: list[MultiModalItem] = []
        self._keys: list[bytes] = []

    def __len__(self) -> int:
        return len(self.token_ids)

    def extend(self, rows: TokenInputs) -> None:
        if rows.media or rows.context is not None:
            self._place(rows)
        self.token_ids += rows.token_ids

    def _place(self, rows: TokenInputs) -> None:
        start, self.has_media = len(self.token_ids), True
        if rows.context is not None:
            if start:
                raise ValueError("a context can only come with a prompt's first rows")
            self.context = rows.context
        end = 0
        for media in rows.media:
            if media.offset < end or not 0 < media.length <= len(rows.token_ids) - media.offset:
                raise ValueError(f"media at row {media.offset} overlaps the one before it or lies outside its rows")
            end = media.offset + media.length
            self._media.append(replace(media, offset=start + media.offset))

    def rows(self) -> TokenInputs:
        return TokenInputs(list(self.token_ids), list(self._media), self.context)

    def media_in(self, start: int, end: int) -> list[MultiModalItem]:
        """What rows `start` to `end` depend on besides their tokens, the context first."""
        found = [] if self.context is None else [self.context]
        if self._media:
            first = bisect_right(self._media, start, key=lambda media: media.offset + media.length)
            found += self._media[first : bisect_left(self._media, end, key=lambda media: media.offset)]
        return found

    def block_keys(self, rows: int, block_size: int) -> list[bytes]:
        """A key for each full block of the first `rows` rows. Each covers every token and media item up to its end."""
        while (end := (len(self._keys) + 1) * block_size) <= rows:
            digest = blake2b(self._keys[-1] if self._keys else b"", digest_size=20)
            digest.update(array("q", self.token_ids[end - block_size : end]))
            for media in self.media_in(end - block_size, end):
                if media.key is None:
                    return self._keys[:]
                digest.update(array("q", [media.offset, media.length, len(media.key)]).tobytes() + media.key)
            self._keys.append(digest.digest())
        return self._keys[: rows // block_size]
