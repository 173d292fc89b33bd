"""Admits waiting requests to a stage, and preempts others to make room.

A running request holds a `KVAllocation`, and a waiting one does not. A preempted request loses its allocation and
recomputes its history when it is admitted again.
"""

from collections.abc import Collection

from omnirt.core.kv_cache_manager import KVCacheManager
from omnirt.core.request import Request
from omnirt.protocol.stage import RequestClass

_BATCH_WAIT_S = 2.0  # After this wait, batch work that holds no slot gets the next one before interactive requests.
_SESSION_WAIT_S = 30.0  # A request that does not fit beside the sessions' KV waits this long, then preempts idle ones.
_SESSION_IDLE_S = 2.0


class StageAdmission:
    """Decides which of a stage's requests hold slots and KV blocks."""

    def __init__(self, kv_cache_manager: KVCacheManager, can_preempt: bool) -> None:
        self.num_preemptions = 0
        self._kv_cache_manager = kv_cache_manager
        self._pool = kv_cache_manager.pool
        self._can_preempt = can_preempt
        self._last_admitted_was_batch = False

    def allocate(self, requests: Collection[Request], now: float) -> Collection[Request]:
        """Extend the running requests, then admit waiting ones. Return `requests` less those stalled for blocks."""
        blocked, block_size = self._kv_cache_manager.blocked, self._pool.block_size
        blocked.clear()
        need_blocks = [
            r
            for r in requests
            if r.allocation is None or len(r.history.token_ids) > len(r.allocation.blocks) * block_size
        ]
        if not need_blocks:
            return requests
        stalled = [r for r in need_blocks if r.allocation and not self._extend_running(r, requests, now)]
        # A stalled request has the first claim on blocks within its class.
        stalled_class = min(map(_class_of, stalled), default=len(RequestClass))
        waiting = [r for r in requests if not r.allocation and r.num_pending and not r.scheduling.paused]
        self._admit_waiting([r for r in waiting if _class_of(r) < stalled_class], requests, now)
        blocked.update(r.id for r in requests if r.num_pending and (not r.allocation or r in stalled))
        return [r for r in requests if r not in stalled] if stalled else requests

    def _extend_running(self, request: Request, requests: Collection[Request], now: float) -> bool:
        """Allocate blocks for a request's new tokens, preempting lower classes, then idle or younger requests."""
        assert request.allocation is not None
        while not self._kv_cache_manager.extend(request.allocation, len(request.history)):
            running = [r for r in requests if r.allocation and not r.allocation.in_flight]
            if self._sessions_to_preempt(request, running, now) != []:
                self._preempt(request)  # It waits for the sessions without blocks, so that others can run.
                return True
            lower = sorted((r for r in running if _class_of(r) > _class_of(request)), key=_class_of)
            idle = [r for r in _preemptible_when_idle(request, running) if not r.num_pending]
            younger = [r for r in running[running.index(request) + 1 :] if _class_of(r) == _class_of(request)]
            if not (victims := lower or idle or younger):
                return False
            self._preempt(victims[-1])
        return True

    def _admit_waiting(self, waiting: list[Request], requests: Collection[Request], now: float) -> None:
        """Admit in order, and stop at the first that does not fit, so that small requests cannot starve a large one."""
        running = [r for r in requests if r.allocation]
        self._sort_waiting(waiting, running, now)
        for request in waiting:
            if (idle_sessions := self._sessions_to_preempt(request, running, now)) is None:
                continue
            while not self._kv_cache_manager.allocate(request, now):
                if (victim := self._pick_victim(request, running, idle_sessions)) is None:
                    return
                self._preempt(victim)
            running.append(request)
            if not request.scheduling.live:
                self._last_admitted_was_batch = _is_batch(request)

    def _sort_waiting(self, waiting: list[Request], running: list[Request], now: float) -> None:
        """Sort by class and priority, but move one batch request forward if batch work is being starved."""
        waiting.sort(key=lambda r: (_class_of(r), r.scheduling.priority(now)))
        if self._last_admitted_was_batch or any(map(_is_batch, running)):
            return
        batch = next(filter(_is_batch, waiting), None)
        if batch and batch.scheduling.waited_s(now) > _BATCH_WAIT_S:
            # It preempts no other class, so it must not hold up interactive requests that could.
            has_victims = any(_class_of(r) is RequestClass.STANDARD for r in running)
            last_class_ahead = RequestClass.INTERACTIVE if has_victims else RequestClass.LIVE
            waiting.sort(key=lambda r: (_class_of(r) > last_class_ahead, r is not batch))

    def _pick_victim(self, request: Request, running: list[Request], idle_sessions: list[Request]) -> Request | None:
        """Choose what to preempt for `request`: a lower class, then a request between answers, then an idle session."""
        if not self._can_preempt:
            return None
        lower = [r for r in running if r.allocation and _class_of(r) > _class_of(request)]
        lower.sort(key=lambda r: (_class_of(r), r.arrived_at), reverse=True)  # lowest class, youngest first
        if not request.scheduling.live and (batch := list(filter(_is_batch, lower))):
            lower.remove(batch[-1])  # The oldest batch request keeps its slot, so that batch work finishes.
        locked_out = self._kv_cache_manager.sessions_hold_all_slots
        candidates = running if locked_out else _preemptible_when_idle(request, running)
        # A request that waits for input in the middle of an answer will have it soon, so it keeps its slot.
        between_answers = [r for r in candidates if r.end_reason and not r.num_pending]
        return next((r for r in lower + between_answers + idle_sessions if r.allocation), None)

    def _sessions_to_preempt(self, request: Request, running: list[Request], now: float) -> list[Request] | None:
        """Return [] if the request fits beside the sessions' KV, None if it must wait, or else the idle sessions."""
        if request.scheduling.live or not self._kv_cache_manager.live_slots_used:
            return []
        blocks = {r: r.allocation.blocks for r in running if r.allocation and r.allocation.live}
        spare = self._pool.num_blocks - self._pool.blocks_for(len(request.history))
        if len(set[int]().union(*blocks.values())) <= spare:
            return []
        idle = [r for r in blocks if not r.num_pending and r.scheduling.waited_s(now) > _SESSION_IDLE_S]
        busy_blocks = set[int]().union(*(blocks[r] for r in blocks if r not in idle))
        return idle if len(busy_blocks) <= spare and request.scheduling.waited_s(now) > _SESSION_WAIT_S else None

    def _preempt(self, request: Request) -> None:
        self._kv_cache_manager.free(request)
        request.recomputing = True
        self.num_preemptions += 1


def _class_of(request: Request) -> RequestClass:
    return request.scheduling.request_class


def _is_batch(request: Request) -> bool:
    return _class_of(request) is RequestClass.BATCH


def _preemptible_when_idle(request: Request, running: list[Request]) -> list[Request]:
    """Return the requests that `request` may preempt while they are idle. Only a session preempts a session."""
    return [r for r in running if request.scheduling.live or not r.scheduling.live]
