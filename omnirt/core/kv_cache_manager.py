"""Allocates and frees the slots and KV blocks of one stage. `admission.py` decides which requests get them."""

from array import array
from itertools import takewhile
from operator import eq

from omnirt.core.block_pool import BlockPool
from omnirt.core.request import KVAllocation, Request
from omnirt.core.token_history import TokenHistory


class KVCacheManager:
    """KV is allocated only by `allocate` and `extend`, and freed only by `free` and `free_allocation`."""

    def __init__(self, pool: BlockPool, slots: int, session_slots: int, prefix_caching: bool) -> None:
        self.pool = pool
        self.slots_used = 0
        self.live_slots_used = 0  # the part of `slots_used` that sessions hold
        self.blocked: set[str] = set()  # ids of the requests that cannot run until something is freed
        self._slots = slots
        self._session_slots = session_slots
        self._prefix_caching = prefix_caching

    @property
    def sessions_hold_all_slots(self) -> bool:
        return self.live_slots_used >= self._slots + self._session_slots

    def allocate(self, request: Request, now: float) -> bool:
        """Give a request a slot and blocks for its whole history, or return False and give it nothing."""
        live = request.scheduling.live
        session_slots_used = min(self.live_slots_used + live, self._session_slots)
        if self.slots_used - session_slots_used >= self._slots:
            return False
        prefix = self._find_cached_prefix(request)
        blocks = self.pool.allocate(self.pool.blocks_for(len(request.history)) - len(prefix), prefix)
        if blocks is None:
            return False
        self.slots_used += 1
        self.live_slots_used += live
        request.allocation = KVAllocation(array("i", blocks), live=live)
        request.num_computed = len(prefix) * self.pool.block_size
        request.update_num_pending()
        if not request.recomputing:
            request.usage.cached_tokens += request.num_computed
        if request.admitted_at is None:
            request.admitted_at = now
        return True

    def extend(self, allocation: KVAllocation, num_tokens: int) -> bool:
        """Add blocks until an allocation holds `num_tokens` tokens, or return False and add none."""
        blocks = self.pool.allocate(self.pool.blocks_for(num_tokens) - len(allocation.blocks))
        allocation.blocks.extend(blocks or ())
        return blocks is not None

    def free(self, request: Request) -> None:
        """Free a request's slot and KV when it finishes, is aborted or preempted, or its prompt is replaced.

        If a step in flight uses them, `Scheduler.update_from_output` frees them when that step returns.
        """
        allocation, request.allocation = request.allocation, None
        if allocation is not None and not allocation.in_flight:
            self.free_allocation(allocation)

    def free_allocation(self, allocation: KVAllocation) -> None:
        self.pool.free(allocation.blocks)
        allocation.encoder_outputs.clear()
        allocation.encoder_steps = None
        self.slots_used -= 1
        self.live_slots_used -= allocation.live
        self.blocked.clear()

    def cache_blocks(self, history: TokenHistory, allocation: KVAllocation, start: int, end: int) -> None:
        """Add the blocks that positions `start` to `end` have filled to the prefix cache."""
        if self._prefix_caching:
            hashes = history.block_hashes(end, self.pool.block_size)
            for index in range(start // self.pool.block_size, len(hashes)):
                self.pool.cache_block(allocation.blocks[index], hashes[index])

    def evict_replaced_prompt(self, old: TokenHistory, new_token_ids: list[int]) -> None:
        """Evict the blocks that a new prompt does not share with the old. A long session would fill the cache."""
        num_shared = sum(takewhile(bool, map(eq, old.token_ids, new_token_ids)))
        self.pool.evict_unused(old.block_hashes(len(old), self.pool.block_size)[num_shared // self.pool.block_size :])

    def _find_cached_prefix(self, request: Request) -> list[int]:
        history = request.history
        if not (self._prefix_caching and history):
            return []
        # The last position is always computed for its hidden state, and so is every one that a later stage needs.
        unsent = request.unsent_hidden_ranges(0, len(history))
        num_reusable = unsent[0][0] if unsent else len(history) - 1
        return self.pool.find_cached_prefix(history.block_hashes(num_reusable, self.pool.block_size))
