"""The KV blocks of one stage, and the prefix cache over them. No tensor is touched here."""

from collections.abc import Iterable, Sequence


class BlockPool:
    """A block is held by one or more requests, or cached (unheld, but findable by its key), or blank."""

    def __init__(self, size: int, block_size: int, cached_share: float) -> None:
        self.size = size
        self.block_size = block_size
        self._most_cached = int(size * cached_share)
        self._holders = [0] * size
        # A stack, so that memory which was touched already is used again first.
        self._blank = list(reversed(range(size)))
        self._cached: dict[int, None] = {}  # least recently used first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._cached)

    @property
    def used(self) -> int:
        return self.size - len(self._blank) - len(self._cached)

    def blocks_for(self, rows: int) -> int:
        return -(-rows // self.block_size)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the longest known prefix."""
        found = []
        for key in keys:
            if key not in self._block_of:
                break
            found.append(self._block_of[key])
        return found

    def take(self, count: int, found: Iterable[int] = ()) -> list[int] | None:
        """Hold the `found` blocks and `count` fresh ones: all of them, or none."""
        blocks = list(found)
        revived = self._cached.keys() & blocks
        if count + len(revived) > self.available:
            return None
        for block in revived:
            del self._cached[block]
        for _ in range(count):
            blocks.append(self._blank.pop() if self._blank else self._evict())
        for block in blocks:
            self._holders[block] += 1
        return blocks

    def publish(self, block: int, key: bytes) -> None:
        """Make a full, computed block findable."""
        if key not in self._block_of and block not in self._key_of:
            self._block_of[key], self._key_of[block] = block, key

    def free(self, blocks: Sequence[int]) -> None:
        # Last first: the end of a prefix is useless once its start is evicted.
        for block in reversed(blocks):
            if not self._holders[block]:
                raise RuntimeError(f"KV block {block} was freed twice")
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._key_of:
                self._cached[block] = None
            else:
                self._blank.append(block)
        while len(self._cached) > self._most_cached:
            self._blank.append(self._evict())

    def discard(self, keys: Iterable[bytes]) -> None:
        """Make blank those of these blocks that nobody holds."""
        for key in keys:
            if (block := self._block_of.get(key)) in self._cached:
                self._blank.append(self._evict(block))

    def _evict(self, block: int | None = None) -> int:
        block = next(iter(self._cached)) if block is None else block
        del self._cached[block], self._block_of[self._key_of.pop(block)]
        return block
