"""Who holds a stage's slots and KV blocks: admission, prefix hits and preemption."""

from array import array
from collections.abc import Collection
from itertools import takewhile
from operator import eq

from omnirt.core.block_pool import BlockPool
from omnirt.core.request import KVAllocation, Request
from omnirt.core.token_history import TokenHistory
from omnirt.protocol.stage import RequestClass

_BATCH_WAIT_S = 2.0  # Then, if batch work holds no slot, it gets the next one before interactive requests.
# A request that cannot fit beside the sessions' KV waits this long, and then takes that of sessions that are idle.
_SESSION_WAIT_S, _IDLE_S = 30.0, 2.0


class KVCacheManager:
    def __init__(self, pool: BlockPool, slots: int, session_slots: int, prefix_caching: bool, replayable: bool) -> None:
        """A request can be preempted only if it is `replayable`."""
        self.pool = pool
        self.slots_used = self.preemptions = 0
        self.blocked: set[str] = set()  # requests that cannot run before another lets something go
        self._slots, self._session_slots = slots, session_slots
        self._prefix_caching, self._replayable = prefix_caching, replayable
        self._live = 0  # of `slots_used`
        self._batch_went_last = False

    def assign(self, requests: Collection[Request], now: float) -> list[Request]:
        """Give out slots and blocks to `requests`, which come oldest first. Returns the holders that lack blocks."""
        self.blocked.clear()
        size = self.pool.block_size
        short = [
            r for r in requests if r.allocation is None or len(r.history.token_ids) > len(r.allocation.blocks) * size
        ]
        if not short:
            return []
        stalled = [request for request in short if request.allocation and not self._grow(request, requests, now)]
        waiting = [request for request in requests if not request.allocation and request.pending]
        # Whoever is stalled has the first claim on blocks within its class.
        first_stalled = min((request.scheduling.request_class for request in stalled), default=len(RequestClass))
        self._admit(
            [r for r in waiting if r.scheduling.request_class < first_stalled and not r.scheduling.paused],
            requests,
            now,
        )
        self.blocked.update(r.id for r in requests if r.pending and (not r.allocation or r in stalled))
        return stalled

    def take(self, request: Request, now: float) -> bool:
        """A slot, and blocks for its whole history; or nothing."""
        live = request.scheduling.live
        own_slots_used = min(self._live + live, self._session_slots)
        if self.slots_used - own_slots_used >= self._slots:
            return False
        history, found = request.history, []
        if self._prefix_caching and history:
            # The last row is always run, for its hidden state; so is every row that a later stage needs.
            owed = request.hidden_owed(0, len(history))
            reusable = owed[0][0] if owed else len(history) - 1
            found = self.pool.find(history.block_keys(reusable, self.pool.block_size))
        blocks = self.pool.take(self.pool.blocks_for(len(history)) - len(found), found)
        if blocks is None:
            return False
        request.allocation, request.computed = (
            KVAllocation(array("i", blocks), live=live),
            len(found) * self.pool.block_size,
        )
        request.count_pending()
        self.slots_used += 1
        self._live += live
        if not request.replayed:
            request.usage.cached_tokens += request.computed
        if request.admitted_at is None:
            request.admitted_at = now
        return True

    def release(self, request: Request) -> None:
        """The one way out for a lease. What a step in flight still uses is freed when that step returns."""
        allocation, request.allocation = request.allocation, None
        if allocation is not None and not allocation.in_flight:
            self.free(allocation)

    def free(self, allocation: KVAllocation) -> None:
        self.pool.free(allocation.blocks)
        allocation.encoded.clear()
        allocation.encoding = None
        self.slots_used -= 1
        self._live -= allocation.live
        self.blocked.clear()

    def supersede(self, old: TokenHistory, new: list[int]) -> None:
        """Nobody will ask again for what a new prompt has left behind; in a long call it would fill the cache."""
        shared = sum(1 for _ in takewhile(bool, map(eq, old.token_ids, new)))
        self.pool.discard(old.block_keys(len(old), self.pool.block_size)[shared // self.pool.block_size :])

    def _admit(self, waiting: list[Request], requests: Collection[Request], now: float) -> None:
        """In order, so that a large request is not starved by small ones behind it."""
        waiting.sort(key=lambda request: (request.scheduling.request_class, request.scheduling.priority(now)))
        holders = [request for request in requests if request.allocation]
        if not (self._batch_went_last or any(map(_is_batch, holders))):
            first = next(filter(_is_batch, waiting), None)
            if first and first.scheduling.unserved_s(now) > _BATCH_WAIT_S:
                # It preempts nobody, so it must not hold up interactive requests that could.
                can_preempt = any(other.scheduling.request_class is RequestClass.STANDARD for other in holders)
                last_ahead = RequestClass.INTERACTIVE if can_preempt else RequestClass.LIVE
                waiting.sort(key=lambda request: (request.scheduling.request_class > last_ahead, request is not first))
        for request in waiting:
            if (sessions := self._sessions_to_evict(request, holders, now)) is None:
                continue
            while not self.take(request, now):
                # A request that waits for input in the middle of an answer will have it soon, so it keeps its place.
                # Sessions that have run out of their own slots may not keep all the others.
                rivals = holders if self._live >= self._slots + self._session_slots else _rivals(request, holders)
                resting = [other for other in rivals if other.ended and not other.pending]
                victims = _of_later_classes(request, holders) + resting + sessions
                if not self._replayable or (victim := next((v for v in victims if v.allocation), None)) is None:
                    return
                self._preempt(victim)
            holders.append(request)
            if not request.scheduling.live:
                self._batch_went_last = _is_batch(request)

    def _grow(self, request: Request, requests: Collection[Request], now: float) -> bool:
        """Give a running request blocks for all its rows, at the cost of later classes, then parked or younger ones."""
        assert request.allocation is not None
        missing = self.pool.blocks_for(len(request.history)) - len(request.allocation.blocks)
        while (blocks := self.pool.take(missing)) is None:
            holders = [other for other in requests if other.allocation and not other.allocation.in_flight]
            if self._sessions_to_evict(request, holders, now) != []:  # It waits without blocks, so others can go on.
                self._preempt(request)
                return True
            own = request.scheduling.request_class
            later = [other for other in holders if other.scheduling.request_class > own]
            parked = [other for other in _rivals(request, holders) if not other.pending]
            younger = [
                other for other in holders[holders.index(request) + 1 :] if other.scheduling.request_class == own
            ]
            if not (victims := sorted(later, key=lambda other: other.scheduling.request_class) or parked or younger):
                return False
            self._preempt(victims[-1])
        request.allocation.blocks.extend(blocks)
        return True

    def _sessions_to_evict(self, request: Request, holders: list[Request], now: float) -> list[Request] | None:
        """Nobody, if the request fits beside the sessions' KV. None if it must wait for them."""
        if request.scheduling.live or not self._live:
            return []
        held = {other: other.allocation.blocks for other in holders if other.allocation and other.allocation.live}
        room = self.pool.size - self.pool.blocks_for(len(request.history))
        if len(set[int]().union(*held.values())) <= room:
            return []
        idle = [other for other in held if not other.pending and other.scheduling.unserved_s(now) > _IDLE_S]
        kept = set[int]().union(*(blocks for other, blocks in held.items() if other not in idle))
        return idle if len(kept) <= room and request.scheduling.unserved_s(now) > _SESSION_WAIT_S else None

    def _preempt(self, request: Request) -> None:
        self.release(request)
        request.replayed = True
        self.preemptions += 1


def _is_batch(request: Request) -> bool:
    return request.scheduling.request_class is RequestClass.BATCH


def _rivals(request: Request, holders: list[Request]) -> list[Request]:
    """Those whose place it may take while they have nothing to do. A session yields only to another."""
    return [other for other in holders if request.scheduling.live or not other.scheduling.live]


def _of_later_classes(request: Request, holders: list[Request]) -> list[Request]:
    """The last class and the youngest first. Only a session takes the last slot of batch work, so that it ends."""
    later = [
        other
        for other in holders
        if other.allocation and other.scheduling.request_class > request.scheduling.request_class
    ]
    later.sort(key=lambda other: (other.scheduling.request_class, other.arrived_at), reverse=True)
    oldest_batch = list(filter(_is_batch, later))[-1:]
    return later if request.scheduling.live else [other for other in later if other not in oldest_batch]
