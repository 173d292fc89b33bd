"""The one scheduler: continuous batching, chunked prefill, prefix hits and preemption, for every kind of stage."""

import time
from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import eq

from omnirt.platforms.base import Platform
from omnirt.runtime.blocks import BlockPool
from omnirt.runtime.history import History
from omnirt.runtime.messages import Media
from omnirt.runtime.model import Decision
from omnirt.runtime.request import Lease, Request, Work

_LAST_STEPS = 4  # A prompt that needs no more than these is read to its end; longer ones take turns.
_UNDECIDED = Decision()


@dataclass(frozen=True, slots=True)
class Capacity:
    max_num_seqs: int
    max_num_batched_tokens: int
    max_model_len: int = 0
    kv_blocks: int = 0
    prefix_caching: bool = True
    graphs: bool = True


class Scheduler:
    def __init__(
        self, capacity: Capacity, platform: Platform, step_size: int, encode_batch: int, replayable: bool
    ) -> None:
        self.pool = BlockPool(capacity.kv_blocks, platform.block_size, platform.cached_share)
        self.slots_used = 0
        self.preemptions = 0
        self.blocked: set[str] = set()  # requests that cannot run before another lets something go
        self._replayable = replayable
        self._runs_ahead = replayable and platform.asynchronous
        self._rows_are_dear = not platform.asynchronous  # A step with a prompt in it takes as long as many decodes.
        self._capacity = capacity
        self._step_size = step_size
        self._encode_batch = encode_batch
        self._nearly_read: str | None = None
        if self.pool.blocks_for(capacity.max_model_len) > capacity.kv_blocks:
            raise ValueError(f"{capacity.kv_blocks} KV blocks cannot hold one request of {capacity.max_model_len} rows")

    def schedule(self, requests: Collection[Request]) -> list[Work]:
        """The next step for `requests`, which come oldest first."""
        size, stalled = self.pool.block_size, []
        self.blocked.clear()
        if short := [r for r in requests if r.lease is None or len(r.history.token_ids) > len(r.lease.blocks) * size]:
            stalled = [request for request in short if request.lease and not self._grow(request, requests)]
            if not stalled:
                self._admit(requests)
            self.blocked.update(request.id for request in self._waiting(requests) + stalled)
        decodes, prompts = self._ready([r for r in requests if r not in stalled] if stalled else requests)
        step = self._cut(decodes + prompts)  # Decodes first, so that a long prompt never holds up a stream.
        # With rows left over, the next step is a pass of its own, which the decodes may as well share.
        if (
            self._runs_ahead
            and len(step) == len(decodes) + len(prompts)
            and all(work.decides and self._make_room(work) for work in step)
        ):
            for work in step:
                work.runs_ahead = True
        return step

    def complete(self, step: Sequence[Work]) -> list[Work]:
        """Account for a step that has returned, and give the work of requests that have not gone or started again."""
        size, now, current = self.pool.block_size, time.monotonic(), []
        for work in step:
            request, lease, decision = work.request, work.lease, work.decision
            lease.in_flight = False
            if request.lease is not lease:
                self._free(lease)
                continue
            current.append(work)
            request.pace.served(now)
            if decision.failure:
                continue
            rows, usage = work.end - work.start, request.usage
            request.computed = work.end
            request.pending -= rows
            usage.computed_tokens += rows
            usage.generated_tokens += decision.generated
            if decision.taken:
                usage.prompt_tokens += decision.taken
                usage.computed_tokens += decision.taken
            if lease.encoded:
                for media in work.media:
                    if media.length and media.offset + media.length <= work.end:
                        lease.encoded.pop(media, None)
            if work.end % size < rows and self._capacity.prefix_caching:
                keys = request.history.block_keys(work.end, size)
                for index in range(work.start // size, len(keys)):
                    self.pool.publish(lease.blocks[index], keys[index])
        return current

    def release(self, request: Request) -> None:
        """The one way out for a lease. What a step in flight still uses is freed when that step returns."""
        lease, request.lease = request.lease, None
        if lease is not None and not lease.in_flight:
            self._free(lease)

    def supersede(self, old: History, new: list[int]) -> None:
        """Nobody will ask again for what a new prompt has left behind; in a long call it would fill the cache."""
        shared = sum(1 for _ in takewhile(bool, map(eq, old.token_ids, new)))
        self.pool.discard(old.block_keys(len(old), self.pool.block_size)[shared // self.pool.block_size :])

    def _free(self, lease: Lease) -> None:
        self.pool.free(lease.blocks)
        lease.encoded.clear()
        self.slots_used -= 1
        self.blocked.clear()

    def _preempt(self, request: Request) -> None:
        self.release(request)
        request.replayed = True
        self.preemptions += 1

    def _grow(self, request: Request, requests: Collection[Request]) -> bool:
        """Give a running request blocks for all its rows, at the cost of parked or younger ones."""
        assert request.lease is not None
        missing = self.pool.blocks_for(len(request.history)) - len(request.lease.blocks)
        while (blocks := self.pool.take(missing)) is None:
            holders = [other for other in requests if other.lease and not other.lease.in_flight]
            victims = [other for other in holders if not other.pending] or holders[holders.index(request) + 1 :]
            if not victims:
                return False
            self._preempt(victims[-1])
        request.lease.blocks.extend(blocks)
        return True

    def _make_room(self, work: Work) -> bool:
        """Whether there is a place for the row after `work`. A decode takes its next block a step early."""
        if work.end >= self._capacity.max_model_len:
            return False
        if work.end < len(work.lease.blocks) * self.pool.block_size:
            return True
        if len(work.token_ids) == 1 and (blocks := self.pool.take(1)):
            work.lease.blocks.extend(blocks)
            return True
        return False

    def _waiting(self, requests: Collection[Request]) -> list[Request]:
        return [request for request in requests if not request.lease and request.pending]

    def _ready(self, requests: Collection[Request]) -> tuple[list[Request], list[Request]]:
        """Those that have one row to run and those that have more, each in the order of service."""
        decodes: list[Request] = []
        prompts: list[Request] = []
        ahead: list[Request] = []
        now = time.monotonic()
        for request in requests:
            lease, pace = request.lease, request.pace
            if lease is None or lease.in_flight or pace.paused:
                continue
            if request.pending == 1:
                (ahead if pace.dry_at and pace.far_ahead(now, self._replayable) else decodes).append(request)
            elif request.pending:
                prompts.append(request)
        if not (decodes or prompts):
            decodes = ahead
        if len(decodes) > self._step_size or not self._replayable:  # Else they all run at once.
            decodes.sort(key=lambda request: request.pace.due(now))
        if prompts:
            if self._rows_are_dear and any(request.pace.running_dry(now) for request in decodes + prompts):
                prompts = [request for request in prompts if request.pace.running_dry(now)]
            prompts.sort(key=lambda r: (not r.pace.running_dry(now), r.id != self._nearly_read, r.pace.due(now)))
            if prompts and prompts[0].id == self._nearly_read:
                self._nearly_read = None
        return decodes, prompts

    def _admit(self, requests: Collection[Request]) -> None:
        waiting, now = self._waiting(requests), time.monotonic()
        for request in sorted((r for r in waiting if not r.pace.paused), key=lambda request: request.pace.due(now)):
            while not self._lease(request):
                # A request that waits for input in the middle of an answer will have it soon, so it keeps its place.
                resting = (other for other in requests if other.lease and other.ended and not other.pending)
                if not self._replayable or (victim := next(resting, None)) is None:
                    return
                self._preempt(victim)

    def _lease(self, request: Request) -> bool:
        if self.slots_used >= self._capacity.max_num_seqs:
            return False
        history, found = request.history, []
        if self._capacity.prefix_caching and history:
            # The last row is always run, for its hidden state; so is every row that a later stage needs.
            owed = request.hidden_owed(0, len(history))
            reusable = owed[0][0] if owed else len(history) - 1
            found = self.pool.find(history.block_keys(reusable, self.pool.block_size))
        blocks = self.pool.take(self.pool.blocks_for(len(history)) - len(found), found)
        if blocks is None:
            return False
        request.lease, request.computed = Lease(array("i", blocks)), len(found) * self.pool.block_size
        request.count_pending()
        self.slots_used += 1
        if not request.replayed:
            request.usage.cached_tokens += request.computed
        if request.admitted_at is None:
            request.admitted_at = time.monotonic()
        return True

    def _cut(self, requests: list[Request]) -> list[Work]:
        """As much of each request in turn as fits in a step's rows and runs of the encoder."""
        rows, encodes = self._step_size, self._encode_batch
        step: list[Work] = []
        for request in requests:
            lease, history = request.lease, request.history
            assert lease is not None
            start, length = request.computed, len(history.token_ids)
            end = length if request.pending <= rows else start + rows
            media: Sequence[Media] = ()
            if history.has_media:
                media = history.media_in(start, end)
                unencoded = lease.unencoded(media)
                if len(unencoded) > encodes:
                    first_left = unencoded[encodes]
                    end, media = first_left.offset, media[: media.index(first_left)]
                    if end <= start:
                        continue
                encodes = max(0, encodes - len(unencoded))
            if end < length:
                if self._rows_are_dear and any(len(other.token_ids) > 1 and other.decides for other in step):
                    break  # Part of a prompt would only delay the first token of a whole one.
                if length - end <= _LAST_STEPS * self._step_size:
                    self._nearly_read = request.id
            lease.in_flight, tokens = True, history.token_ids[start:end]
            work = Work(
                request, lease, request.state, request.input, start, end, tokens, media, end == length, _UNDECIDED
            )
            if lease.ahead:
                (work.hidden, work.last), lease.ahead = lease.ahead, None
            step.append(work)
            rows -= end - start or 1
            if not rows:
                break
        return step
