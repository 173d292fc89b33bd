"""The KV block ids of one stage, with reference counts and the prefix cache."""

from collections.abc import Iterable, Sequence


class BlockPool:
    """Each block is in use by one or more requests, cached (unused, but findable by its hash), or free."""

    def __init__(self, num_blocks: int, block_size: int, cached_share: float) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self._max_cached = int(num_blocks * cached_share)
        self._ref_counts = [0] * num_blocks
        self._free = list(reversed(range(num_blocks)))  # a stack, so that memory already touched is reused first
        self._cached: dict[int, None] = {}  # least recently used first
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_used(self) -> int:
        return self.num_blocks - len(self._free) - len(self._cached)

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def find_cached_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """Return the blocks of the longest prefix that is already computed."""
        blocks = []
        for block_hash in hashes:
            if block_hash not in self._block_by_hash:
                break
            blocks.append(self._block_by_hash[block_hash])
        return blocks

    def allocate(self, num_new: int, prefix: Iterable[int] = ()) -> list[int] | None:
        """Reference the `prefix` blocks and `num_new` new ones. Return None, changing nothing, if they do not fit."""
        blocks = list(prefix)
        reused = self._cached.keys() & blocks
        if num_new + len(reused) > len(self._free) + len(self._cached):
            return None
        for block in reused:
            del self._cached[block]
        for _ in range(num_new):
            blocks.append(self._free.pop() if self._free else self._evict())
        for block in blocks:
            self._ref_counts[block] += 1
        return blocks

    def cache_block(self, block: int, block_hash: bytes) -> None:
        """Add a full, computed block to the prefix cache."""
        if block_hash not in self._block_by_hash and block not in self._hash_by_block:
            self._block_by_hash[block_hash] = block
            self._hash_by_block[block] = block_hash

    def free(self, blocks: Sequence[int]) -> None:
        """Drop one reference to each block. An unused block stays in the prefix cache if it has a hash."""
        for block in reversed(blocks):  # The end of a prefix is useless without its start, so it is evicted first.
            if not self._ref_counts[block]:
                raise RuntimeError(f"KV block {block} was freed twice")
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            if block in self._hash_by_block:
                self._cached[block] = None
            else:
                self._free.append(block)
        while len(self._cached) > self._max_cached:
            self._free.append(self._evict())

    def evict_unused(self, hashes: Iterable[bytes]) -> None:
        """Remove these blocks from the prefix cache, unless a request is using them."""
        for block_hash in hashes:
            if (block := self._block_by_hash.get(block_hash)) in self._cached:
                self._free.append(self._evict(block))

    def _evict(self, block: int | None = None) -> int:
        """Remove `block`, by default the least recently used, from the prefix cache."""
        block = next(iter(self._cached)) if block is None else block
        del self._cached[block], self._block_by_hash[self._hash_by_block.pop(block)]
        return block
